"""The tables of a profile: the groups of each step, how they changed, and the single operators."""

from collections.abc import Iterator, Mapping, Sequence

from ovbench.features.profile.analysis import SHARES, STEP_KINDS, Profile, Share, Step, TimedOperator
from ovbench.features.profile.changes import LEAST_CHANGE, Compared, compared_profiles
from ovbench.features.profile.conclusion import Namer, interval_in_words, profile_namer, show_ms
from ovbench.features.profile.single_operators import alike_operators, rates, role
from ovbench.report.part import Section
from ovbench.report.tables import Table
from ovbench.schema.operators import StepKind
from ovbench.schema.text import counted

_Alike = Mapping[StepKind, Sequence[TimedOperator]]
# Operators with less of both steps are only on the page.
_LEAST_SHOWN = 0.02
# With longer names, a table of changes would not fit in 80 columns.
_LONGEST_HEADING = 10
_WHOLE_STEP = "whole step"
_PIPELINE = "real pipeline"


def sections(profiles: Sequence[Profile]) -> Iterator[Section]:
    name = profile_namer(profiles)
    legend = _group_legend(profiles)
    if len(profiles) == 2 and max(len(name(profile)) for profile in profiles) > _LONGEST_HEADING:
        a, b = profiles
        legend = f"A is {name(a)}, and B is {name(b)}. {legend}"
        name = _letter_namer(a)

    tables = []
    for compared in compared_profiles(profiles):
        tables += [_change_table(compared, kind, name) for kind in STEP_KINDS]
    yield Section("Groups", tables or [_group_table(profiles[0])], legend, leads=True)

    large_tables = []
    small_tables = []
    for profile in profiles:
        by_share = sorted(alike_operators(profile), key=lambda alike: -_largest_share(profile, alike))
        large = [alike for alike in by_share if _largest_share(profile, alike) >= _LEAST_SHOWN]
        heading = name(profile) if len(profiles) > 1 else "operator"
        large_tables.append(_operator_table(profile, large, heading))
        small_tables.append(_operator_table(profile, by_share[len(large) :], heading))
    legend = "A line adds up the n operators that differ only in their layer. --json has each by itself."
    yield Section("Operators", large_tables, legend, leads=True)
    yield Section("Smaller operators", small_tables, f"Each is under {_LEAST_SHOWN:.0%}.", is_detail=True)


def _letter_namer(first: Profile) -> Namer:
    return lambda profile: "A" if profile is first else "B"


def _group_legend(profiles: Sequence[Profile]) -> str:
    tokens = sum(profile.tokens for profile in profiles)
    same_tokens = sum(profile.same_tokens for profile in profiles)
    sentences = [
        "Projections are the matrix products around attention.",
        "Outside operators is OpenVINO's time between them, and GenAI's to schedule and sample.",
        f"{same_tokens} of the {tokens} profiled tokens were the real pipeline's.",
    ]
    if len(profiles) > 1:
        rounds = counted(max(len(profile.steps["decode"].by_round) for profile in profiles), "round")
        sentences.append(
            f"From {rounds} of fresh processes. A change is clear if its interval excludes zero "
            f"and it is {LEAST_CHANGE:.0%} of the step or more."
        )
    return " ".join(sentences)


def _share_cells(step: Step, share: Share) -> list[str]:
    return [show_ms(step.ms(share)), f"{step.ms(share) / step.total_ms:.0%}"]


def _pipeline_cells(profile: Profile, kind: StepKind) -> list[str]:
    ms = profile.pipeline_ms(kind)
    return ["-" if ms is None else show_ms(ms), ""]


def _table(headings: list[str], lines: list[list[str]], text_columns: int = 1) -> Table:
    is_numeric = [column >= text_columns for column in range(len(headings))]
    return Table(headings, is_numeric, lines)


def _group_table(profile: Profile) -> Table:
    prefill, decode = profile.steps.values()
    lines = []
    for share in SHARES:
        if prefill.ms(share) or decode.ms(share):
            lines.append([share, *_share_cells(prefill, share), *_share_cells(decode, share)])
    lines.append([_WHOLE_STEP, show_ms(prefill.total_ms), "", show_ms(decode.total_ms), ""])
    lines.append([_PIPELINE, *_pipeline_cells(profile, "prefill"), *_pipeline_cells(profile, "decode")])
    return _table(["group", "prefill ms", "prefill share", "decode ms", "decode share"], lines)


def _change_table(compared: Compared, kind: StepKind, name: Namer) -> Table:
    """Make the table of one kind of step, with the largest change first."""
    a = compared.a.steps[kind]
    b = compared.b.steps[kind]
    lines = []
    for change in compared.changes(kind):
        times = [*_share_cells(a, change.share), *_share_cells(b, change.share)]
        lines.append([change.share, *times, show_ms(change.ms, "+"), interval_in_words(change)])
    whole_change = show_ms(b.total_ms - a.total_ms, "+")
    lines.append([_WHOLE_STEP, show_ms(a.total_ms), "", show_ms(b.total_ms), "", whole_change, ""])
    lines.append([_PIPELINE, *_pipeline_cells(compared.a, kind), *_pipeline_cells(compared.b, kind), "", ""])
    headings = [kind, f"{name(compared.a)} ms", "share", f"{name(compared.b)} ms", "share"]
    return _table([*headings, "change ms", "95% interval"], lines)


def _ms(operators: Sequence[TimedOperator]) -> float:
    return max(sum(timed.ms for timed in operators), 0)


def _largest_share(profile: Profile, alike: _Alike) -> float:
    return max(_ms(alike[kind]) / step.total_ms for kind, step in profile.steps.items())


def _operator_table(profile: Profile, all_alike: Sequence[_Alike], heading: str) -> Table:
    lines = [_operator_line(profile, alike) for alike in all_alike]
    headings = [heading, "weights", "kernel", "n", "prefill ms", "GFLOP/s", "decode ms", "GB/s"]
    return _table(headings, lines, text_columns=3)


def _operator_line(profile: Profile, alike: _Alike) -> list[str]:
    prefill = alike["prefill"]
    decode = alike["decode"]
    operator = decode[0].operator
    weight = operator.weight
    kernels = dict.fromkeys(timed.kernel for timed in (*prefill, *decode))
    return [
        role(operator) if weight else f"{role(operator)} in {operator.group}",
        f"{weight.type} {'x'.join(map(str, weight.shape))}" if weight else "",
        ", ".join(kernels),
        str(len({timed.operator.name for timed in decode})),
        show_ms(_ms(prefill)),
        _rate_cell(rates(profile, "prefill", prefill).gflop_per_s),
        show_ms(_ms(decode)),
        _rate_cell(rates(profile, "decode", decode).gb_per_s),
    ]


def _rate_cell(rate: float | None) -> str:
    return "" if rate is None else f"{rate:,.1f}"
