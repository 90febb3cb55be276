"""Which process a row of a joined CSV came from does not depend on where the row stands."""

import random

import pytest

from ovbench.schema.errors import InputError
from tests.features.llm_bench.reports import HEADER, csv_text, imported, json_text, line

KEYS = ("label", "prompt_id", "turn", "processes", "trials", "load_s", "tpot_ms_low", "tpot_ms_high")


def process(minute, step_ms, **cells):
    """Two prompts, or two turns of a chat, which have one start."""
    return [
        line(number, step_ms=step_ms + number / 8, inputs=1, prompt_idx=prompt, **cells)
        | {"start": f"2026-01-02T03:{minute:02}:{number}{0 if 'chat_idx' in cells else prompt}.500000"}
        for number in range(4)
        for prompt in range(2)
    ]


def figures(folder, text):
    return [[row[key] for key in KEYS] for row in imported(folder, text).rows]


def undated(lines):
    return [one | {"start": "1/2/2026 3:04"} for one in lines]


def by(column):
    return lambda lines: sorted(lines, key=lambda one: one[column])


RUNS = [process(1, 10.0), process(2, 10.2), process(3, 10.1), process(4, 50.0, model="auk-1b")]
ORDERS = [by("iteration"), by("latency(ms)"), by("model"), lambda lines: lines[::-1]]


@pytest.mark.parametrize("order", [*ORDERS, lambda lines: random.Random(0).sample(lines, len(lines))])
@pytest.mark.parametrize(
    "runs",
    [RUNS, [run[2:] for run in RUNS], [process(n, 10.0 + n, chat_idx=0) for n in range(3)]],
    ids=["whole", "without warm-ups", "chats"],
)
def test_sorted_rows_give_the_same_processes_and_the_same_first_case(tmp_path, runs, order):
    expected = figures(tmp_path, "".join(map(csv_text, runs)))
    assert (expected[0][0], expected[0][3:5]) == ("wren-1b (llm_bench)", [3, 9])
    assert figures(tmp_path, csv_text(order([one for run in runs for one in run]))) == expected


@pytest.mark.parametrize("column", [0, 1])
def test_the_header_may_be_sorted_among_the_rows(tmp_path, column):
    text = "".join(map(csv_text, RUNS))
    rows = sorted(text.splitlines(), key=lambda row: row.split(",")[column])
    assert figures(tmp_path, "\n".join(rows)) == figures(tmp_path, text)


def test_without_usable_times_the_order_as_written_tells(tmp_path):
    expected = figures(tmp_path, "".join(map(csv_text, RUNS)))
    assert figures(tmp_path, csv_text(undated(one for run in RUNS for one in run))) == expected
    at_once = [process(1, step_ms) for step_ms in (10.0, 10.2, 10.1)]
    assert figures(tmp_path, "".join(map(csv_text, at_once))) == expected[:2]


@pytest.mark.parametrize("order", [*ORDERS[:2], ORDERS[3], by("prompt_idx")])
@pytest.mark.parametrize("header", [HEADER, HEADER[:-2], [name for name in HEADER if "pretrain" not in name]])
def test_sorted_rows_without_usable_times_are_refused(tmp_path, order, header):
    text = csv_text(order(undated(one for run in RUNS for one in run)), header)
    with pytest.raises(InputError, match="several runs of wren-1b, and which row belongs to which"):
        imported(tmp_path, text)


@pytest.mark.parametrize("write", [csv_text, json_text])
def test_rows_that_stand_twice_count_once(tmp_path, write):
    doubled = [row for row in RUNS[0] for _ in range(2)]
    assert figures(tmp_path, write(doubled)) == figures(tmp_path, write(RUNS[0]))
    assert figures(tmp_path, 2 * write(RUNS[0])) == figures(tmp_path, write(RUNS[0]))


@pytest.mark.parametrize("write", [csv_text, json_text])
def test_the_rows_of_runs_at_the_same_time_are_not_pooled_as_one_process(tmp_path, write):
    mixed = [row for pair in zip(process(1, 10.0), process(1, 20.0), strict=True) for row in pair]
    with pytest.raises(InputError, match="several runs of wren-1b, and which row belongs to which"):
        imported(tmp_path, write(mixed))
