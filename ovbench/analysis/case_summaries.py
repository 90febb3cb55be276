"""The row that stands for each case, and its speed-up over the baseline."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.catalogue import headlines, metric_of
from ovbench.analysis.comparison import Comparison, compare_rows
from ovbench.analysis.matching import Side, matches_within
from ovbench.analysis.row_names import case_namer, conditions, in_mode, marked, prompt_in_words
from ovbench.analysis.rows import SpeedRow, group_rows
from ovbench.analysis.same_work import lengths, same_work, without_uneven_answers
from ovbench.analysis.statistics import CONFIDENCE, widened_confidence
from ovbench.schema.errors import InputError
from ovbench.schema.model import Kind
from ovbench.schema.text import excerpt

Work = tuple[str, str, int]


@dataclass
class CaseSummary:
    """One case on one host."""

    name: str
    short_name: str
    """Without a label that every case has."""
    side: Side
    """Holds only the rows of the shared work, if it did that."""
    ranked: bool
    """Whether those rows are the work that the cases share. If not, its figures compare with no other's."""
    leads: dict[str, SpeedRow]
    """For each headline figure, the row that gives it: the first that the cases share, fixed mode first."""
    baseline: "CaseSummary | None" = None
    is_baseline: bool = False
    """Of some other case. One that --baseline chose but no case met is neither this, nor has one."""
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    """Compares each headline figure with the baseline's, by the figure's key."""

    @property
    def first(self) -> SpeedRow:
        return self.side.first

    @property
    def kind(self) -> Kind:
        return self.side.rows[0].model_kind

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(code for row in self.side.rows for code in row["warnings"]))

    @property
    def lead(self) -> SpeedRow:
        return next(iter(self.leads.values()), self.side.rows[0])

    def at_its_most(self, key: str) -> SpeedRow:
        return max(self.side.rows, key=lambda row: row[key] or 0)

    def figure(self, key: str) -> float | None:
        return self.leads[key][key] if key in self.leads else None

    def is_estimated(self, key: str) -> bool:
        return key in self.leads and key in self.leads[key]["estimates"]


def summarize_cases(analysed: Analysed, baseline: str | None = None) -> list[CaseSummary]:
    measured = [row for row in analysed.rows if row.readings]
    groups = [_measured_alike(own) for own in group_rows(measured, "host", "case")]
    shared = _shared_work(groups)
    namers = [case_namer(measured, short=short) for short in (False, len(groups) > 1)]
    summaries = {}
    for own in groups:
        rows = [row for row in own if _work(row) in shared]
        ranked, first = len(rows) >= len(shared), own[0]
        side = Side(first["case"], rows if ranked else own)
        name, short_name = (marked(namer(first), conditions(first)) for namer in namers)
        summaries[first.place] = CaseSummary(name, short_name, side, ranked, {})
    keys = headlines(analysed.record.kind)
    for key in keys:
        _choose_leads(list(summaries.values()), key)
    if len(summaries) > 1:
        rows = [row for summary in summaries.values() for row in summary.side.rows]
        matches = matches_within(replace(analysed, rows=rows), baseline)
        confidence = widened_confidence(len(matches))
        for match in matches:
            base, variant = summaries[match.a.first.place], summaries[match.b.first.place]
            variant.baseline, base.is_baseline = base, True
            for key in keys:
                if comparison := compare_summaries(base, variant, key, confidence):
                    variant.comparisons[key] = comparison
    elif baseline is not None and not any(baseline in (row["label"], row["case"]) for row in measured):
        raise InputError(
            f'no case with timings is called "{excerpt(baseline)}".',
            "Leave out --baseline: speed-ups need two cases that were timed.",
        )
    return list(summaries.values())


def compare_summaries(
    a: CaseSummary, b: CaseSummary, key: str, confidence: float = CONFIDENCE
) -> Comparison | None:
    """Compare the rows that stand for two cases, unless those are of unlike work."""
    if key not in a.leads or key not in b.leads:
        return None
    pairs = same_work([a.leads[key]], [b.leads[key]])
    return compare_rows(pairs, key, confidence) if pairs else None


def ranked_by(summaries: Sequence[CaseSummary], key: str) -> list[CaseSummary]:
    """Sort the cases that have this figure, the best first."""
    known = [summary for summary in summaries if key in summary.leads]
    highest_first = metric_of(key).better == "higher"
    return sorted(known, key=lambda summary: summary.leads[key][key], reverse=highest_first)


def _work(row: SpeedRow) -> Work:
    # Another tool's prompts are unknown, so their names do not show that two are the same.
    return (
        row["workload"],
        f"{row['source']} {lengths(row)}" if row.is_imported else row["mode"],
        row["turn"],
    )


def _measured_alike(rows: Sequence[SpeedRow]) -> list[SpeedRow]:
    """The later turns of a conversation are warm, and are not pooled with the first."""
    first = conditions(rows[0])
    return [row for row in rows if conditions(row) == first]


def _shared_work(groups: Sequence[Sequence[SpeedRow]]) -> set[Work]:
    """All that is common to the cases which did the most widely done workload."""
    done = Counter(_work(row) for own in groups for row in own)
    if not done:
        return set()
    widest = done.most_common(1)[0][0]
    cases = [rows for own in groups if widest in (rows := {_work(row): row for row in own})]
    common = [[own[work] for own in cases] for work in cases[0] if all(work in own for own in cases)]
    return {_work(rows[0]) for rows in without_uneven_answers(common)}


def _choose_leads(summaries: Sequence[CaseSummary], key: str) -> None:
    known = [{_work(row): row for row in summary.side.rows if row[key]} for summary in summaries]
    ranked = [rows for one, rows in zip(summaries, known, strict=True) if one.ranked and rows]
    shared = [row for work, row in ranked[0].items() if all(work in own for own in ranked)] if ranked else []
    for summary, rows in zip(summaries, known, strict=True):
        choices = shared if summary.ranked and rows else list(rows.values())
        if choices:
            summary.leads[key] = rows[_work(min(choices, key=lambda row: row["mode"] != "fixed"))]


def lead_in_words(summaries: Sequence[CaseSummary]) -> str:
    row = next((one for one in summaries if one.ranked), summaries[0]).lead
    return f'"{prompt_in_words(row)}"{in_mode(row["mode"])}'
