"""Upper limits on what is accepted from a user, a model or a server: see docs/reference/limits.md."""

from collections.abc import Iterator

# The user's files.
MAX_FILE_BYTES = 32 * 2**20
MAX_PLAN_BYTES = 2**20
MAX_MEDIA_BYTES = 512 * 2**20
MAX_PICTURE_PIXELS = 250_000_000
MAX_RECORDING_HOURS = 2
MAX_LINES = 1_000_000
MAX_COLUMNS = 16_384
MAX_TITLE_LINES = 20
MAX_NESTING = 100
MAX_JSON_VALUES = 5_000_000
MAX_RECORDS = 100_000
MAX_STREAMED_RECORD_CHARS = 4_000_000
MAX_TURNS = 10_000
MAX_ID_CHARS = 200

# Plans and options.
MAX_TOKENS = 10_000_000
MAX_SEQUENCES = 4096
MAX_REPEATS = 100_000
MAX_CASES = 20_000
MAX_WORKLOADS = 200_000
MAX_WORKLOAD_CHARS = 500_000_000
MAX_TRIALS = 1_000_000
MAX_REQUESTS = 100_000
MAX_DAYS = 30

# The files that describe a model. Its weights may have any size.
MAX_DESCRIPTION_BYTES = 256 * 2**20
MAX_GGUF_ENTRIES = 100_000
MAX_GGUF_ITEMS = 5_000_000

# What a server sends.
MAX_REPLY_BYTES = 64 * 2**20
MAX_STREAM_BYTES = 16 * 2**20
MAX_STREAM_BYTES_PER_TOKEN = 4 * 2**10
MAX_ERROR_BYTES = 64 * 2**10
MAX_QUESTION_S = 30
"""The longest wait for an answer that needs no model, such as the list of models."""

# Words for the error messages.
TOO_MANY_VALUES = f"has more than {MAX_JSON_VALUES:,} commas and opening brackets"
TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"


def has_too_many_values(json_text: str) -> bool:
    """Tell whether a JSON text may hold too many values, by counting its commas and opening brackets.

    Ask this before parsing: as a Python object, a value takes up to thirty times the room of its text.
    """
    # A text this short cannot hold too many, which saves counting.
    if len(json_text) <= MAX_JSON_VALUES:
        return False
    value_count = sum(json_text.count(mark) for mark in ",[{")
    return value_count > MAX_JSON_VALUES


def is_too_deep(value: object) -> bool:
    """Tell whether parsed JSON or TOML has more than MAX_NESTING levels of dicts and lists."""
    return any(depth > MAX_NESTING for depth, _ in enumerate(levels_of(value)))


def levels_of(value: object) -> Iterator[list[object]]:
    """Yield a list with the value, then one with all that it holds, and so on down, without recursion."""
    level = [value]
    while True:
        yield level
        containers = [item for item in level if isinstance(item, (dict, list))]
        if not containers:
            return
        level = []
        for container in containers:
            if isinstance(container, dict):
                level.extend(container.values())
            else:
                level.extend(container)
