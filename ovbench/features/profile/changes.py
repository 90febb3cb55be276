"""Find which groups of operators make the difference between two profiles, A and B.

A round is one pass of a run, in which each case gets a fresh process. For an interval, each is one sample.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ovbench.analysis.comparison import MARGIN, ran_side_by_side
from ovbench.analysis.statistics import CONFIDENCE, difference_half_width
from ovbench.features.profile.analysis import SHARES, STEP_KINDS, Profile, Share, Step
from ovbench.schema.operators import StepKind

# Of many groups, one has an interval without zero by chance. So a change also has to be this share of a step.
LEAST_CHANGE = 0.02
# A kernel or a type of weights with less than this share of its group does not stand for it.
_LEAST_SHARE_OF_GROUP = 0.1


@dataclass(frozen=True)
class Change:
    """B's time less A's, for one share of a step."""

    kind: StepKind
    share: Share
    ms: float
    half_width_ms: float | None
    """Half the width of its interval. None where a side has only one round."""
    step_ms: float
    """The time of A's whole step."""

    @property
    def low_ms(self) -> float | None:
        return None if self.half_width_ms is None else self.ms - self.half_width_ms

    @property
    def high_ms(self) -> float | None:
        return None if self.half_width_ms is None else self.ms + self.half_width_ms

    @property
    def is_large(self) -> bool:
        return abs(self.ms) >= LEAST_CHANGE * self.step_ms

    @property
    def is_clear(self) -> bool:
        return self.is_large and self.half_width_ms is not None and abs(self.ms) > self.half_width_ms

    @property
    def is_surely_small(self) -> bool:
        return self.half_width_ms is not None and abs(self.ms) + self.half_width_ms <= MARGIN * self.step_ms


@dataclass(frozen=True)
class Compared:
    a: Profile
    b: Profile

    def changes(self, kind: StepKind) -> list[Change]:
        """Return the change of each share that either side has, the largest first."""
        changes = []
        for share in SHARES:
            if self.a.steps[kind].ms(share) or self.b.steps[kind].ms(share):
                changes.append(self._change(kind, share))
        return sorted(changes, key=lambda change: -abs(change.ms))

    def _change(self, kind: StepKind, share: Share) -> Change:
        a = self.a.steps[kind]
        b = self.b.steps[kind]
        # The statistics are made for numbers near 1, so the times go in as shares of the longer step.
        unit_ms = max(a.total_ms, b.total_ms)
        a_series = {number: shares[share] / unit_ms for number, shares in a.by_round.items()}
        b_series = {number: shares[share] / unit_ms for number, shares in b.by_round.items()}
        paired = ran_side_by_side(self.a.row, self.b.row)
        half_width = difference_half_width([a_series], [b_series], CONFIDENCE, paired=paired)
        half_width_ms = None if half_width is None else half_width * unit_ms
        return Change(kind, share, b.ms(share) - a.ms(share), half_width_ms, a.total_ms)

    @property
    def is_decided(self) -> bool:
        """Whether the largest change of each step is clear, or surely small."""
        for kind in STEP_KINDS:
            largest = self.changes(kind)[0]
            if not (largest.is_clear or largest.is_surely_small):
                return False
        return True


def compared_profiles(profiles: Sequence[Profile]) -> list[Compared]:
    """Compare each profile with the first of the same work, or with the very first if no work is shared."""
    first_by_work: dict[tuple[str, int], Profile] = {}
    pairs = []
    for profile in profiles:
        first = first_by_work.setdefault(profile.row.work, profile)
        if first is not profile:
            pairs.append(Compared(first, profile))
    return pairs or [Compared(profiles[0], other) for other in profiles[1:]]


def weight_types(profile: Profile, share: Share) -> list[str]:
    """Return the types that hold most of a group's weights, the commonest first."""
    values_by_type: dict[str, float] = defaultdict(float)
    for timed in profile.steps["decode"].operators:
        weight = timed.operator.weight
        if weight and timed.operator.group == share:
            values_by_type[weight.type] += weight.values
    return _main_keys(values_by_type)


def changed_kernels(a: Step, b: Step, share: Share) -> tuple[list[str], list[str]]:
    """Return a group's main kernels in A and in B, if either has one that the other does not use at all."""
    a_times = _ms_by_kernel(a, share)
    b_times = _ms_by_kernel(b, share)
    a_main = _main_keys(a_times)
    b_main = _main_keys(b_times)
    if b_times.keys() >= set(a_main) and a_times.keys() >= set(b_main):
        return [], []
    return a_main, b_main


def _ms_by_kernel(step: Step, share: Share) -> dict[str, float]:
    """Add up a group's time by kernel. A kernel's name says little without the type of its operator."""
    ms_by_kernel: dict[str, float] = defaultdict(float)
    for timed in step.operators:
        if timed.operator.group == share:
            ms_by_kernel[f"{timed.operator.type} {timed.kernel}"] += timed.ms
    return ms_by_kernel


def _main_keys(amounts: dict[str, float]) -> list[str]:
    least = _LEAST_SHARE_OF_GROUP * sum(amounts.values())
    largest_first = sorted(amounts, key=lambda key: -amounts[key])
    return [key for key in largest_first if amounts[key] >= least]
