"""The most that is taken from a user, a model's files or a server. docs/limits.md states each."""

from collections.abc import Iterator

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

MAX_TOKENS = 10_000_000
MAX_SEQUENCES = 4096
MAX_REPEATS = 100_000
MAX_CASES = 20_000
MAX_WORKLOADS = 200_000
MAX_WORKLOAD_CHARS = 500_000_000
MAX_TRIALS = 1_000_000
MAX_REQUESTS = 100_000
MAX_DAYS = 30

MAX_DESCRIPTION_BYTES = 256 * 2**20
MAX_GGUF_ENTRIES = 100_000
MAX_GGUF_ITEMS = 5_000_000

MAX_REPLY_BYTES = 64 * 2**20
MAX_STREAM_BYTES = 16 * 2**20
MAX_STREAM_BYTES_PER_TOKEN = 4 * 2**10
MAX_ERROR_BYTES = 64 * 2**10
MAX_QUESTION_S = 30

TOO_MANY_VALUES = f"has more than {MAX_JSON_VALUES:,} commas and opening brackets"
TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"


def has_too_many_values(json_text: str) -> bool:
    """To ask before parsing: as an object, a value takes up to thirty times the room of its text."""
    return len(json_text) > MAX_JSON_VALUES and sum(map(json_text.count, ",[{")) > MAX_JSON_VALUES


def is_too_deep(value: object) -> bool:
    return any(depth > MAX_NESTING for depth, _ in enumerate(levels_of(value)))


def levels_of(value: object) -> Iterator[list[object]]:
    """The value, then what it holds, and so on, without recursion."""
    level = [value]
    yield level
    while nested := [item for item in level if isinstance(item, (dict, list))]:
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
        yield level
