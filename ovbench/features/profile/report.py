"""Add a profile to a report: its sentences, its tables, its one chart and its keys of --json."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ovbench.analysis.metrics import Metric
from ovbench.features.profile import conclusion, tables
from ovbench.features.profile.analysis import SHARES, STEP_KINDS, Profile, profile_findings, profiles_of
from ovbench.features.profile.changes import compared_profiles
from ovbench.features.profile.single_operators import rates
from ovbench.report.conditions import caption
from ovbench.report.part import Part, Section
from ovbench.report.statements import Rank, Statement
from ovbench.report.subject import Subject

if TYPE_CHECKING:
    from ovbench.report.charts.style import Chart

_MOST_IN_A_CHART = 4
_STEP_METRICS = {
    "prefill": Metric("prefill", "Prefill", "ms", better="lower", digits=2),
    "decode": Metric("decode", "Decode step", "ms", better="lower", digits=2),
}


def _profiles(subject: Subject) -> list[Profile]:
    """Return the profiles to show. Merged with other results, a profile counts only with its speeds."""
    results = subject.analysed.results.values()
    if not all("operators" in result.stored.contents for result in results):
        return []
    profiles = profiles_of(subject.analysed.rows)
    if subject.baseline_chosen:
        # The others are compared with the first.
        baselines = {summary.baseline.first.place for summary in subject.summaries if summary.baseline}
        profiles.sort(key=lambda profile: profile.row.place not in baselines)
    return profiles


def _statements(subject: Subject) -> Iterator[Statement]:
    if profiles := _profiles(subject):
        yield from conclusion.statements(profiles)
    elif profiles_of(subject.analysed.rows):
        text = "Beside other results, a profile shows only its speeds. Report it alone to see its groups."
        yield Statement(Rank.LEFT_OUT, text, is_caveat=True)


def _sections(subject: Subject) -> Iterator[Section]:
    if profiles := _profiles(subject):
        yield from tables.sections(profiles)


def _charts(subject: Subject) -> Iterator[tuple[str, "Chart"]]:
    """Yield a chart with a bar for each group and profile, in a panel for each kind of step."""
    from ovbench.report.charts.bars import Bar, Panel, bar_chart, swatch
    from ovbench.report.charts.style import COLOURS, first_few_note

    profiles = _profiles(subject)
    if not profiles:
        return
    shown = profiles[:_MOST_IN_A_CHART]
    shares = [share for share in SHARES if any(profile.steps["prefill"].ms(share) for profile in shown)]
    shares.sort(key=shown[0].steps["decode"].ms, reverse=True)
    panels = []
    for kind in STEP_KINDS:
        groups = []
        for share in shares:
            times_ms = [profile.steps[kind].ms(share) for profile in shown]
            groups.append(
                [Bar(ms, COLOURS[number], text=conclusion.show_ms(ms)) for number, ms in enumerate(times_ms)]
            )
        panels.append(Panel(_STEP_METRICS[kind], groups))

    name = conclusion.profile_namer(profiles)
    legend = [swatch(COLOURS[number], name(profile)) for number, profile in enumerate(shown)]
    title = next(conclusion.statements(profiles)).title
    captions = [
        caption(subject.analysed, [profile.row for profile in shown]),
        first_few_note(len(shown), len(profiles), "cases"),
    ]
    yield "profile", bar_chart(title, captions, shares, panels, legend if len(shown) > 1 else [])


def _json(subject: Subject) -> dict[str, Any]:
    profiles = _profiles(subject)
    if not profiles:
        return {}
    groups: list[dict[str, Any]] = []
    single_operators: list[dict[str, Any]] = []
    for profile in profiles:
        groups += _group_records(profile)
        single_operators += _operator_records(profile)
    return {"operators": groups, "changes": _change_records(profiles), "single_operators": single_operators}


def _identity(profile: Profile) -> dict[str, Any]:
    row = profile.row
    return {"case": row["case"], "row": row.id, "input_tokens": row["input_tokens"], "batch": row["batch"]}


def _group_records(profile: Profile) -> Iterator[dict[str, Any]]:
    for kind, step in profile.steps.items():
        for share in SHARES:
            ms = step.ms(share)
            yield {**_identity(profile), "phase": kind, "group": share, "ms": ms, "share": ms / step.total_ms}


def _operator_records(profile: Profile) -> Iterator[dict[str, Any]]:
    for kind, step in profile.steps.items():
        for timed in step.operators:
            operator = timed.operator
            weight = operator.weight
            yield {
                **_identity(profile),
                "phase": kind,
                "group": operator.group,
                "name": operator.name,
                "type": operator.type,
                "kernel": timed.kernel,
                "weight_type": weight.type if weight else None,
                "shape": list(weight.shape) if weight else None,
                "ms": max(timed.ms, 0),
                **vars(rates(profile, kind, [timed])),
            }


def _change_records(profiles: Sequence[Profile]) -> list[dict[str, Any]]:
    records = []
    for compared in compared_profiles(profiles):
        a = compared.a.row
        b = compared.b.row
        for kind in STEP_KINDS:
            for change in compared.changes(kind):
                records.append(
                    {
                        "a": a["case"],
                        "b": b["case"],
                        "a_row": a.id,
                        "b_row": b.id,
                        "phase": kind,
                        "group": change.share,
                        "change_ms": change.ms,
                        "change_ms_low": change.low_ms,
                        "change_ms_high": change.high_ms,
                        "clear": change.is_clear,
                    }
                )
    return records


PART = Part(
    findings=profile_findings,
    statements=_statements,
    sections=_sections,
    charts=_charts,
    json=_json,
    stands_alone=lambda subject: bool(_profiles(subject)),
)
