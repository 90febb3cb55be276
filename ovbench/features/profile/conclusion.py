"""Put profiles into sentences: where the time goes, or which groups make the difference."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.row_names import case_namer, prompt_in_words
from ovbench.analysis.rows import varies
from ovbench.features.profile.analysis import OUTSIDE, SHARES, Profile, Share
from ovbench.features.profile.changes import (
    Change,
    Compared,
    changed_kernels,
    compared_profiles,
    weight_types,
)
from ovbench.report.statements import Rank, Statement, joined_names
from ovbench.report.subject import MOST_NAMED
from ovbench.schema.operators import StepKind

Namer = Callable[[Profile], str]
# Of nine shares, the largest is always above this.
_LEAST_NAMED_SHARE = 0.1
_MOST_OF_A_DIFFERENCE = 0.5
_STEP_NAMES: dict[StepKind, str] = {"decode": "A decode step", "prefill": "The prefill"}
_SHARE_WORDS: dict[Share, str] = {
    "mlp": "the MLP",
    "projections": "attention's projections",
    "experts": "the experts",
    "output head": "the output head",
    "embedding": "the embedding",
    "other": "other operators",
    OUTSIDE: "the time outside operators",
}
_TYPE_WORDS = {"u8": "int8", "i8": "int8", "u4": "int4", "i4": "int4", "f16": "fp16", "f32": "fp32"}


def profile_namer(profiles: Sequence[Profile]) -> Namer:
    """Make a function that names a profile by what sets it apart from the others."""
    rows = [profile.row for profile in profiles]
    case_name = case_namer(rows, short=True)
    has_several_cases = len({row.place for row in rows}) > 1

    def name(profile: Profile) -> str:
        if not varies(rows, "workload"):
            return case_name(profile.row) if has_several_cases else profile.row["case"]
        if not has_several_cases:
            return prompt_in_words(profile.row)
        return f"{case_name(profile.row)}, {prompt_in_words(profile.row)}"

    return name


def show_ms(ms: float, sign: str = "") -> str:
    """Format a time to three digits, and to a hundredth of a millisecond at most."""
    decimals = min(2, max(0, metric_of("tpot_ms").decimals(abs(ms))))
    return f"{ms:{sign}z,.{decimals}f}"


def interval_in_words(change: Change) -> str:
    if change.low_ms is None or change.high_ms is None:
        return "-"
    return f"{show_ms(change.low_ms, '+')} to {show_ms(change.high_ms, '+')}"


def statements(profiles: Sequence[Profile]) -> Iterator[Statement]:
    pairs = compared_profiles(profiles)
    if not pairs:
        yield _where_the_time_goes(profiles[0])
    name = profile_namer(profiles)
    for compared in pairs[:MOST_NAMED]:
        yield _what_makes_the_difference(compared, name)
    if len(pairs) > MOST_NAMED:
        yield Statement(Rank.VERDICT, "The tables have the other cases.")


def _in_words(share: Share) -> str:
    return _SHARE_WORDS.get(share, share)


def _where_the_time_goes(profile: Profile) -> Statement:
    sentences = []
    for kind, step_name in _STEP_NAMES.items():
        step = profile.steps[kind]
        largest = sorted(SHARES, key=step.ms, reverse=True)[:MOST_NAMED]
        largest = [share for share in largest if step.ms(share) >= _LEAST_NAMED_SHARE * step.total_ms]
        shares = [f"{_in_words(share)} ({step.ms(share) / step.total_ms:.0%})" for share in largest]
        sentences.append(f"{step_name} takes {show_ms(step.total_ms)} ms, mostly in {joined_names(shares)}.")
    decode = profile.steps["decode"]
    first = max(SHARES, key=decode.ms)
    title = f"{decode.ms(first) / decode.total_ms:.0%} of a decode step goes to {_in_words(first)}"
    return Statement(Rank.VERDICT, " ".join(sentences), title=title, question="Where does the time go?")


def _what_makes_the_difference(compared: Compared, name: Namer) -> Statement:
    sentences = []
    for kind, step_name in _STEP_NAMES.items():
        a_ms = show_ms(compared.a.steps[kind].total_ms)
        b_ms = show_ms(compared.b.steps[kind].total_ms)
        times = f"{step_name} takes {a_ms} ms with {name(compared.a)} and {b_ms} ms with {name(compared.b)}"
        sentences.append(f"{times}{_reason(compared.changes(kind))}.")
    sentences += _changed_weights(compared)
    sentences += _changed_kernels(compared)
    title = _title(compared, name)
    return Statement(Rank.VERDICT, " ".join(sentences), title=title, question="What makes the difference?")


def _reason(changes: Sequence[Change]) -> str:
    """End a sentence on two steps with the groups that differ. `changes` has the largest first."""
    largest = changes[0]
    if largest.half_width_ms is None:
        where = f"{_in_words(largest.share)} ({show_ms(largest.ms, '+')} ms)"
        return f": the largest change is in {where}, but one round cannot confirm it"
    clear = [change for change in changes if change.is_clear][:MOST_NAMED]
    if not clear:
        return ", and no group differs clearly"

    whole_ms = sum(change.ms for change in changes)
    explaining = [change for change in clear if change.ms * whole_ms > 0]
    opposing = [change for change in clear if change not in explaining]
    reason = ", and no group clearly explains that"
    if explaining:
        explained_share = sum(change.ms for change in explaining) / whole_ms
        subject = "the difference" if explained_share >= _MOST_OF_A_DIFFERENCE else "part of the difference"
        reason = f": {subject} is in {joined_names(map(_change_in_words, explaining))}"
        if not largest.is_clear and largest.ms * whole_ms > 0:
            reason += f", and perhaps more in {_change_in_words(largest)}"
    if opposing:
        reason += f", while {joined_names(map(_change_in_words, opposing))} went the other way"
    return reason


def _change_in_words(change: Change) -> str:
    interval = interval_in_words(change)
    return f"{_in_words(change.share)} ({show_ms(change.ms, '+')} ms, 95% interval {interval})"


def _title(compared: Compared, name: Namer) -> str:
    """Name the clear change that is the largest share of its step."""
    changes = [change for kind in _STEP_NAMES for change in compared.changes(kind) if change.is_clear]
    if not changes:
        return f"No group differs clearly between {name(compared.a)} and {name(compared.b)}"
    largest = max(changes, key=lambda change: abs(change.ms) / change.step_ms)
    amount = f"{show_ms(abs(largest.ms))} ms {'more' if largest.ms > 0 else 'less'}"
    step_name = _STEP_NAMES[largest.kind].lower()
    return f"With {name(compared.b)}, {step_name} spends {amount} in {_in_words(largest.share)}"


def _changed_weights(compared: Compared) -> Iterator[str]:
    """Say which groups have weights of another type, and which have kept the type that those left."""
    groups_by_types: dict[tuple[str, str], list[str]] = defaultdict(list)
    for share in SHARES:
        a_types = weight_types(compared.a, share)
        b_types = weight_types(compared.b, share)
        if a_types and b_types:
            groups_by_types[_types_in_words(a_types, b_types)].append(_in_words(share))
    for (before, after), groups in groups_by_types.items():
        if before == after:
            continue
        sentence = f"The weights went from {before} to {after} in {joined_names(groups, most=None)}"
        if unchanged := groups_by_types.get((before, before)):
            sentence += f", but are still {before} in {joined_names(unchanged, most=None)}"
        yield f"{sentence}."


def _types_in_words(a_types: Sequence[str], b_types: Sequence[str]) -> tuple[str, str]:
    """Name two sets of types as --weights does, unless only OpenVINO's own names tell them apart."""

    def in_words(types: Sequence[str]) -> str:
        return " and ".join(sorted({_TYPE_WORDS.get(name, name) for name in types}))

    if in_words(a_types) == in_words(b_types) and set(a_types) != set(b_types):
        return " and ".join(a_types), " and ".join(b_types)
    return in_words(a_types), in_words(b_types)


def _changed_kernels(compared: Compared) -> Iterator[str]:
    """Name the kernels that took the place of others, in the groups whose time changed."""
    kinds_by_swap: dict[tuple[Share, str, str], list[str]] = defaultdict(list)
    for kind in _STEP_NAMES:
        for change in compared.changes(kind):
            of_a, of_b = changed_kernels(compared.a.steps[kind], compared.b.steps[kind], change.share)
            if change.is_large and of_a and of_b:
                kinds_by_swap[change.share, joined_names(of_a), joined_names(of_b)].append(kind)

    groups_by_swap: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for (share, before, after), kinds in kinds_by_swap.items():
        groups_by_swap[joined_names(kinds), before, after].append(_in_words(share))
    for (steps, before, after), groups in groups_by_swap.items():
        yield f"In {steps}, the kernels went from {before} to {after} in {joined_names(groups, most=None)}."
