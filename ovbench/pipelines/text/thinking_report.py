"""Put the wait for a reasoning model's answer into words, for the start of the conclusion.

A row sums up one workload on one case. Only eos mode lets a model think for as long as it needs, so its rows
are preferred here.
"""

from collections.abc import Iterator, Sequence

from ovbench.analysis.row_names import case_namer, prompt_in_words
from ovbench.analysis.rows import SpeedRow, answering_rows, any_has, group_rows
from ovbench.pipelines.text.analysis import range_in_words
from ovbench.report.statements import Rank, Statement
from ovbench.report.subject import MOST_NAMED, Subject


def answer_statements(subject: Subject) -> Iterator[Statement]:
    """Say how long the wait for the answer is, if a model thought. Cases are held to the same prompt."""
    sound_rows = [row for row in subject.analysed.rows if row.place not in subject.places_with_errors]
    rows = answering_rows(row for row in sound_rows if row.samples)
    # That no answer came at all is told by a finding.
    if not any_has(rows, "thinking_tokens") or not any_has(rows, "first_answer_ms"):
        return
    cases = group_rows(rows, "host", "case")
    if len(cases) == 1:
        yield Statement(Rank.ANSWER, _one_case_in_words(rows), question="How soon does it answer?")
    else:
        yield Statement(Rank.ANSWER, _cases_in_words(rows))


def _one_case_in_words(rows: Sequence[SpeedRow]) -> str:
    groups = group_rows(rows, "thinking")
    groups.sort(key=lambda group: group[0]["thinking"] is False)
    first_group, *other_groups = groups
    sentence = f"{case_namer(rows)(rows[0])} {_wait_in_words(first_group)}"
    for group in other_groups:
        sentence += f"; with thinking off, it {_wait_in_words(group)}"
    return sentence + "."


def _cases_in_words(rows: Sequence[SpeedRow]) -> str:
    """Give the waits of the cases on one workload, the shortest first. They are not claimed to differ."""
    workloads = [group for group in group_rows(rows, "workload") if any_has(group, "thinking_tokens")]
    workload_rows = max(workloads, key=_answer_count)
    workload_rows.sort(key=lambda row: (row["first_answer_ms"] is None, row["first_answer_ms"]))
    name_case = case_namer(rows, short=True)
    clauses = [f"{name_case(row)} {_wait_in_words([row])}" for row in workload_rows[:MOST_NAMED]]
    if len(workload_rows) > MOST_NAMED:
        clauses.append("the overview has the other cases")
    return f'For "{prompt_in_words(workload_rows[0])}", {"; ".join(clauses)}.'


def _answer_count(rows: Sequence[SpeedRow]) -> int:
    return len([row for row in rows if row["first_answer_ms"]])


def _wait_in_words(rows: Sequence[SpeedRow]) -> str:
    """Return words such as "starts its answer after 9,100 ms and 180 tokens of thought"."""
    answered = [row for row in rows if row["first_answer_ms"]]
    if not answered:
        has_only_thought = any(row.shown.outputs[0].is_only_thought for row in rows)
        return "came to no answer" if has_only_thought else "has no timing of its answer"
    words = f"starts its answer after {range_in_words('first_answer_ms', answered)}"
    if any_has(answered, "thinking_tokens"):
        words += f" and {_thought_in_words(answered)} of thought"
    if len(answered) < len(rows):
        words += f" (in the {len(answered)} of {len(rows)} workloads that it answered)"
    return words


def _thought_in_words(rows: Sequence[SpeedRow]) -> str:
    words = range_in_words("thinking_tokens", rows)
    return "1 token" if words == "1 tokens" else words
