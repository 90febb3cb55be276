import re

from ovbench.schema import input_limits
from tests.commands import ROOT

UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20, "s": 1, "hours": 1, "days": 1}
ROW_STARTS = {
    "MAX_FILE_BYTES": "File size |",
    "MAX_PLAN_BYTES": "File size of a plan",
    "MAX_LINES": "Lines",
    "MAX_COLUMNS": "Columns",
    "MAX_TITLE_LINES": "Title lines",
    "MAX_NESTING": "Levels of nesting",
    "MAX_JSON_VALUES": "Commas",
    "MAX_RECORDS": "Prompts, questions",
    "MAX_STREAMED_RECORD_CHARS": "Characters in one record",
    "MAX_TURNS": "Turns",
    "MAX_ID_CHARS": "Characters in a prompt's id",
    "MAX_TOKENS": "Any number of tokens",
    "MAX_SEQUENCES": "Sequences",
    "MAX_REPEATS": "`--repeats`",
    "MAX_CASES": "Cases, before",
    "MAX_WORKLOADS": "Workloads",
    "MAX_WORKLOAD_CHARS": "Characters of text",
    "MAX_TRIALS": "Cases times",
    "MAX_REQUESTS": "Requests",
    "MAX_DAYS": "Any duration",
    "MAX_DESCRIPTION_BYTES": "A model's XML",
    "MAX_GGUF_ENTRIES": "Keys and tensors",
    "MAX_GGUF_ITEMS": "Items",
    "MAX_MEDIA_BYTES": "A picture",
    "MAX_PICTURE_PIXELS": "Pixels of a picture",
    "MAX_RECORDING_HOURS": "Length of a recording",
    "MAX_REPLY_BYTES": "A reply",
    "MAX_STREAM_BYTES": "A stream",
    "MAX_STREAM_BYTES_PER_TOKEN": "What a stream",
    "MAX_ERROR_BYTES": "What is read of an error",
    "MAX_QUESTION_S": "The wait",
}


def test_the_page_states_every_limit_and_no_other():
    page = (ROOT / "docs/reference/limits.md").read_text(encoding="utf-8")
    stated = {}
    for what, number, unit in re.findall(r"^\| (.+ \|) ([\d,]+) ?(\w*) \|$", page, re.MULTILINE):
        (name,) = [name for name, start in ROW_STARTS.items() if what.startswith(start)]
        stated[name] = int(number.replace(",", "")) * UNITS[unit]
    assert stated == {name: value for name, value in vars(input_limits).items() if name.startswith("MAX_")}
