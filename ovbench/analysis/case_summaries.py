"""Sum up each case by its headline figures and its speed-up over the baseline, so that cases can be ranked.

A case has a row for each workload. The headline figures, such as decode speed and TTFT, are each taken from
one of those rows, which is called the "lead". As far as possible, all cases lead with the same work.
In "fixed" mode every answer is forced to the same length, so those rows are preferred.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.catalogue import headlines, metric_of
from ovbench.analysis.comparison import Comparison, compare_rows
from ovbench.analysis.matching import Side, matches_within
from ovbench.analysis.row_names import case_namer, condition_marks, in_mode, prompt_in_words, with_marks
from ovbench.analysis.rows import SpeedRow, first_preferring_fixed, group_rows
from ovbench.analysis.same_work import in_fair_modes, same_work
from ovbench.analysis.statistics import CONFIDENCE, widened_confidence
from ovbench.schema.errors import InputError
from ovbench.schema.model import Kind
from ovbench.schema.text import excerpt

_Work = SpeedRow
"""A piece of work, for which the first row that did it stands."""
_RowsByWork = dict[_Work, list[SpeedRow]]
"""The rows of one case. A work has two only where another tool tests prefill and decoding apart."""


@dataclass(eq=False)
class CaseSummary:
    """One case on one host."""

    name: str
    short_name: str
    """The name without a label that every case has."""
    side: Side
    """Its rows, as `side.rows`. If it is `ranked`, these are only the rows of the work that cases share."""
    ranked: bool
    """Whether it did all the work that the cases share. If not, it is left out of the ranking."""
    rows_by_work: _RowsByWork
    """The same rows, under keys that are equal in all cases that did the same work."""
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

    def rows_with_figure(self, key: str) -> dict[_Work, SpeedRow]:
        """Return the row that has this figure, for each work that has one."""
        row_by_work = {}
        for work, rows in self.rows_by_work.items():
            for row in rows:
                if row[key]:
                    row_by_work[work] = row
        return row_by_work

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
    work_of_cases = _group_by_work(cases)
    shared_work = _shared_work(work_of_cases)
    full_name = case_namer(measured)
    short_name = case_namer(measured, short=len(cases) > 1)
    summaries = []
    for case_rows, rows_by_work in zip(cases, work_of_cases, strict=True):
        first = case_rows[0]
        is_ranked = all(work in rows_by_work for work in shared_work)
        kept = {work: rows_by_work[work] for work in shared_work} if is_ranked else rows_by_work
        kept_rows = set(chain.from_iterable(kept.values()))
        marks = condition_marks(first)
        summary = CaseSummary(
            name=with_marks(full_name(first), marks),
            short_name=with_marks(short_name(first), marks),
            side=Side(first["case"], [row for row in case_rows if row in kept_rows]),
            ranked=is_ranked,
            rows_by_work=kept,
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


def _group_by_work(cases: Sequence[Sequence[SpeedRow]]) -> list[_RowsByWork]:
    """Key the rows of each case by their work. `same_work` decides what is the same, as it does in `compare`.

    Each case is held against the work that earlier cases brought in, and brings in what is left of its own.
    """
    # An imported row fits any prompt of its length. If it came first, two such prompts would count as one.
    own_first = sorted(range(len(cases)), key=lambda index: cases[index][0].is_imported)
    work_of_cases: list[_RowsByWork] = [{} for _ in cases]
    known_work: list[list[_Work]] = []
    for index in own_first:
        works_by_row = defaultdict(list)
        for works in known_work:
            for work, row in same_work(works, cases[index]):
                works_by_row[row].append(work)
        if new_work := [row for row in cases[index] if row not in works_by_row]:
            known_work.append(new_work)
        for row in cases[index]:
            for work in works_by_row.get(row, [row]):
                work_of_cases[index].setdefault(work, []).append(row)
    return work_of_cases


def _common_work(cases: Sequence[Mapping[_Work, object]]) -> list[_Work]:
    """Return the work that every one of these cases did, in the order of the first."""
    if not cases:
        return []
    common = set(cases[0]).intersection(*cases)
    return [work for work in cases[0] if work in common]


def _shared_work(cases: Sequence[_RowsByWork]) -> list[_Work]:
    """Return the work on which cases are ranked.

    The cases that did the most frequent work compete, so that one odd or failed case does not empty the set.
    The result is what all of them did, in the modes that compare them fairly.
    """
    frequencies = Counter(chain.from_iterable(cases))
    if not frequencies:
        return []
    most_frequent, _ = frequencies.most_common(1)[0]
    competing = [rows_by_work for rows_by_work in cases if most_frequent in rows_by_work]
    rows_of_each_work = {}
    for work in _common_work(competing):
        rows_of_each_work[work] = tuple(rows_by_work[work][0] for rows_by_work in competing)
    fair = set(in_fair_modes(list(rows_of_each_work.values())))
    return [work for work, rows in rows_of_each_work.items() if rows in fair]


def _choose_leads(summaries: Sequence[CaseSummary], key: str) -> None:
    """Set each case's lead for one figure: its first row that has the figure, fixed mode before others.

    The ranked cases that have the figure all take it from the same work. If there is no work for which they
    all have it, none of them gets a lead.
    """
    ranked_summaries = []
    ranked_rows = []
    for summary in summaries:
        row_by_work = summary.rows_with_figure(key)
        if not row_by_work:
            continue
        if summary.ranked:
            ranked_summaries.append(summary)
            ranked_rows.append(row_by_work)
        else:
            summary.leads[key] = first_preferring_fixed(row_by_work.values())
    common_work = _common_work(ranked_rows)
    if not common_work:
        return
    lead_work = first_preferring_fixed(common_work)
    for summary, row_by_work in zip(ranked_summaries, ranked_rows, strict=True):
        summary.leads[key] = row_by_work[lead_work]


def _compare_with_baselines(
    analysed: Analysed, summaries: Sequence[CaseSummary], baseline: str | None
) -> None:
    """Fill in each summary's `baseline`, `is_baseline` and `comparisons`."""
    summaries_by_place = {summary.first.place: summary for summary in summaries}
    ranked = [summary for summary in summaries if summary.ranked]
    # A case that ran other work would leave the ranked ones without a speed-up, so it is no default baseline.
    eligible = ranked if len(ranked) > 1 else summaries
    eligible_ids = {(summary.first.trials[0].host_id, summary.first.case_id) for summary in eligible}
    rows = []
    for summary in sorted(summaries, key=lambda summary: summary not in eligible):
        rows += summary.side.rows
    narrowed = replace(analysed, rows=rows, usual_baselines=analysed.usual_baselines & eligible_ids)
    matches = matches_within(narrowed, baseline)
    confidence = widened_confidence(len(matches))
    for match in matches:
        base = summaries_by_place[match.a.first.place]
        variant = summaries_by_place[match.b.first.place]
        base.is_baseline = True
        variant.baseline = base
        for key in headlines(analysed.record.kind):
            if comparison := compare_summaries(base, variant, key, confidence):
                variant.comparisons[key] = comparison
