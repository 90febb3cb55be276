"""Sum up each case by its headline figures and its speed-up over the baseline, so that cases can be ranked.

A case has a row for each workload. The headline figures, such as decode speed and TTFT, are each taken from
one of those rows, which is called the "lead". As far as possible, all cases lead with the same work.
In "fixed" mode every answer is forced to the same length, so those rows are preferred.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.catalogue import headlines, metric_of
from ovbench.analysis.comparison import Comparison, compare_rows
from ovbench.analysis.matching import Side, matches_within
from ovbench.analysis.row_names import case_namer, condition_marks, in_mode, prompt_in_words, with_marks
from ovbench.analysis.rows import SpeedRow, first_preferring_fixed, group_rows
from ovbench.analysis.same_work import in_fair_modes, lengths_in_words, same_work
from ovbench.analysis.statistics import CONFIDENCE, widened_confidence
from ovbench.schema.errors import InputError
from ovbench.schema.model import Kind
from ovbench.schema.text import excerpt


class _WorkKey(NamedTuple):
    """What is equal in two cases' rows if they did the same work."""

    workload: str
    mode_or_source: str
    """The mode of our own row, or the tool and the lengths of an imported one."""
    turn: int


@dataclass
class CaseSummary:
    """One case on one host."""

    name: str
    short_name: str
    """The name without a label that every case has."""
    side: Side
    """Its rows, as `side.rows`. If it is `ranked`, these are only the rows of the work that cases share."""
    ranked: bool
    """Whether it did all the work that the cases share. If not, it is left out of the ranking."""
    leads: dict[str, SpeedRow]
    """The row that gives each headline figure, by the figure's key."""
    baseline: "CaseSummary | None" = None
    """The case that this one is compared with."""
    is_baseline: bool = False
    """Whether another case is compared with it. That may be false even for a case that --baseline chose."""
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    """The comparison of each headline figure with the baseline's, by the figure's key."""

    @property
    def first(self) -> SpeedRow:
        """Its first row, from which the settings of the case can be read."""
        return self.side.first

    @property
    def kind(self) -> Kind:
        return self.first.model_kind

    @property
    def warnings(self) -> list[str]:
        """The codes of its rows' warnings, each once."""
        codes = []
        for row in self.side.rows:
            codes += row["warnings"]
        return list(dict.fromkeys(codes))

    @property
    def lead(self) -> SpeedRow:
        """The row that gives its first headline figure, or its first row if it has no such figure."""
        return next(iter(self.leads.values()), self.first)

    def row_with_highest(self, key: str) -> SpeedRow:
        """Return the row in which this figure is highest."""
        return max(self.side.rows, key=lambda row: row[key] or 0)

    def figure(self, key: str) -> float | None:
        """Return a headline figure, or None if the case lacks it."""
        return self.leads[key][key] if key in self.leads else None

    def is_estimated(self, key: str) -> bool:
        """Tell whether a headline figure is only an estimate, as a server's can be."""
        return key in self.leads and key in self.leads[key]["estimates"]


def summarize_cases(analysed: Analysed, baseline: str | None = None) -> list[CaseSummary]:
    """Return a summary of each case that has timings, compared with its baseline if there are several.

    `baseline` is the name that the user gave with --baseline. Raise an InputError if it fits no such case.
    """
    measured = [row for row in analysed.rows if row.readings]
    summaries = _new_summaries(measured)
    for key in headlines(analysed.record.kind):
        _choose_leads(summaries, key)
    if len(summaries) > 1:
        _compare_with_baselines(analysed, summaries, baseline)
    elif baseline is not None and not _has_case_called(baseline, measured):
        raise InputError(
            f'no case with timings is called "{excerpt(baseline)}".',
            "Leave out --baseline: speed-ups need two cases that were timed.",
        )
    return summaries


def compare_summaries(
    a: CaseSummary, b: CaseSummary, key: str, confidence: float = CONFIDENCE
) -> Comparison | None:
    """Compare a headline figure of two cases. Return None if one lacks it, or has it for other work."""
    if key not in a.leads or key not in b.leads:
        return None
    pairs = same_work([a.leads[key]], [b.leads[key]])
    if not pairs:
        return None
    return compare_rows(pairs, key, confidence)


def ranked_by(summaries: Sequence[CaseSummary], key: str) -> list[CaseSummary]:
    """Sort the cases that have this figure, the best first."""
    with_figure = [summary for summary in summaries if key in summary.leads]
    highest_first = metric_of(key).better == "higher"
    return sorted(with_figure, key=lambda summary: summary.leads[key][key], reverse=highest_first)


def lead_in_words(summaries: Sequence[CaseSummary]) -> str:
    """Name the prompt and the mode on which the cases are ranked, as in: "p1" in fixed mode."""
    ranked = [summary for summary in summaries if summary.ranked]
    row = (ranked or summaries)[0].lead
    return f'"{prompt_in_words(row)}"{in_mode(row["mode"])}'


def _has_case_called(name: str, rows: Sequence[SpeedRow]) -> bool:
    return any(name in (row["label"], row["case"]) for row in rows)


def _new_summaries(measured: Sequence[SpeedRow]) -> list[CaseSummary]:
    """Make a summary for each host and case, as yet without leads or comparisons."""
    cases = [_measured_like_first(case_rows) for case_rows in group_rows(measured, "host", "case")]
    shared_work = _shared_work(cases)
    full_name = case_namer(measured)
    short_name = case_namer(measured, short=len(cases) > 1)
    summaries = []
    for case_rows in cases:
        first = case_rows[0]
        shared_rows = [row for row in case_rows if _work_key(row) in shared_work]
        is_ranked = len(shared_rows) >= len(shared_work)
        rows = shared_rows if is_ranked else case_rows
        marks = condition_marks(first)
        summary = CaseSummary(
            name=with_marks(full_name(first), marks),
            short_name=with_marks(short_name(first), marks),
            side=Side(first["case"], rows),
            ranked=is_ranked,
            leads={},
        )
        summaries.append(summary)
    return summaries


def _measured_like_first(rows: Sequence[SpeedRow]) -> list[SpeedRow]:
    """Return the rows that were measured under the same conditions as the first.

    This leaves out the later turns of a conversation, which come from a warm cache.
    """
    first_conditions = condition_marks(rows[0])
    return [row for row in rows if condition_marks(row) == first_conditions]


def _work_key(row: SpeedRow) -> _WorkKey:
    if row.is_imported:
        # Another tool's prompts are unknown, so their names do not show that two are the same.
        return _WorkKey(row["workload"], f"{row['source']} {lengths_in_words(row)}", row["turn"])
    return _WorkKey(row["workload"], row["mode"], row["turn"])


def _by_work(rows: Iterable[SpeedRow]) -> dict[_WorkKey, SpeedRow]:
    return {_work_key(row): row for row in rows}


def _common_work(cases: Sequence[Mapping[_WorkKey, SpeedRow]]) -> list[_WorkKey]:
    """Return the work that every one of these cases did, in the order of the first."""
    if not cases:
        return []
    common = set(cases[0]).intersection(*cases)
    return [work for work in cases[0] if work in common]


def _shared_work(cases: Sequence[Sequence[SpeedRow]]) -> set[_WorkKey]:
    """Return the work on which cases are ranked.

    The cases that did the most frequent work compete, so that one odd or failed case does not empty the set.
    The result is what all of them did, in the modes that compare them fairly.
    """
    frequencies = Counter(map(_work_key, chain.from_iterable(cases)))
    if not frequencies:
        return set()
    most_frequent, _ = frequencies.most_common(1)[0]
    all_cases = [_by_work(case_rows) for case_rows in cases]
    competing = [rows_by_work for rows_by_work in all_cases if most_frequent in rows_by_work]
    rows_of_each_work = []
    for work in _common_work(competing):
        rows_of_each_work.append([rows_by_work[work] for rows_by_work in competing])
    return {_work_key(rows[0]) for rows in in_fair_modes(rows_of_each_work)}


def _choose_leads(summaries: Sequence[CaseSummary], key: str) -> None:
    """Set each case's lead for one figure: its first row that has the figure, fixed mode before others.

    The ranked cases that have the figure all take it from the same work. If there is no work for which they
    all have it, none of them gets a lead.
    """
    ranked_summaries = []
    ranked_rows = []
    for summary in summaries:
        rows_by_work = _by_work(row for row in summary.side.rows if row[key])
        if not rows_by_work:
            continue
        if summary.ranked:
            ranked_summaries.append(summary)
            ranked_rows.append(rows_by_work)
        else:
            summary.leads[key] = first_preferring_fixed(rows_by_work.values())
    common_work = _common_work(ranked_rows)
    if not common_work:
        return
    lead = first_preferring_fixed(ranked_rows[0][work] for work in common_work)
    for summary, rows_by_work in zip(ranked_summaries, ranked_rows, strict=True):
        summary.leads[key] = rows_by_work[_work_key(lead)]


def _compare_with_baselines(
    analysed: Analysed, summaries: Sequence[CaseSummary], baseline: str | None
) -> None:
    """Fill in each summary's `baseline`, `is_baseline` and `comparisons`."""
    summaries_by_place = {summary.first.place: summary for summary in summaries}
    rows = []
    for summary in summaries:
        rows += summary.side.rows
    matches = matches_within(replace(analysed, rows=rows), baseline)
    confidence = widened_confidence(len(matches))
    for match in matches:
        base = summaries_by_place[match.a.first.place]
        variant = summaries_by_place[match.b.first.place]
        base.is_baseline = True
        variant.baseline = base
        for key in headlines(analysed.record.kind):
            if comparison := compare_summaries(base, variant, key, confidence):
                variant.comparisons[key] = comparison
