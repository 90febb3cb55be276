"""What the stored trials say of each candidate: how fast it seemed, and whether it may win."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.metrics import Figures
from ovbench.analysis.rows import SpeedRow
from ovbench.analysis.speed_rows import build_rows
from ovbench.features.quality.metrics import text_figures
from ovbench.pipelines.text.broken import broken_output
from ovbench.schema.axes import RECIPE_KEYS, Traits, case_traits
from ovbench.schema.case import Case, Scalar
from ovbench.schema.quality import Score, TextScore, Unavailable
from ovbench.schema.record import Stored
from ovbench.schema.trial import Failure

Changes = frozenset[tuple[str, Scalar]]
"""The settings in which a candidate differs from the defaults."""
PromptTurn = tuple[str, int]
"""A workload's id and a turn."""
LOOKUP = ("prompt_lookup", True)
_MORE_REPEATS = 0.25
_MOSTLY_REPEATS = 0.5
# No other setting wins back a loss of so many times the limit.
_HOPELESS_LOSS = 2
_SAME_PROBABILITIES = {"threads", "pinning", "core_type", "ENABLE_HYPER_THREADING", "prompt_lookup"}


@dataclass(frozen=True)
class Rejection:
    kind: Literal["failed", "degenerate", "quality", "unscored"]
    reason: str
    inherited: bool = False
    """It holds for every candidate that has these changes and more."""

    @property
    def is_by_score(self) -> bool:
        return self.kind in ("quality", "unscored")


@dataclass(frozen=True)
class Candidate:
    changes: Changes
    gains: tuple[float, ...] = ()
    """For each round, the logarithm of its speed over the defaults' usual one."""
    perplexity_change: float | None = None
    perplexity_change_stderr: float | None = None
    rejection: Rejection | None = None

    @property
    def passed_quality(self) -> bool:
        return not self.rejection and self.perplexity_change is not None


def changes_of(case: Case, defaults: Case) -> Changes:
    usual = _traits(defaults)
    return frozenset(
        (key, value)
        for key, value in _traits(case).items()
        if value is not None and value != usual.get(key) and key not in ("assistant_tokens", *RECIPE_KEYS)
    )


def as_settings(changes: Changes) -> dict[str, Scalar]:
    """By the keys of a plan."""
    settings = dict(sorted(changes))
    if "weights" in settings:
        settings |= zip(("weights", "compression"), str(settings["weights"]).split(), strict=False)
    return settings


def _traits(case: Case) -> Traits:
    """A fitted int4 is a format of its own: that plain int4 loses too much says nothing of it."""
    traits = case_traits(case)
    method = traits["compression"]
    return traits if method in (None, "plain") else traits | {"weights": f"{traits['weights']} {method}"}


def arithmetic(changes: Changes) -> Changes:
    """Those that can move a probability. Candidates that agree in them share one score."""
    return frozenset(change for change in changes if change[0] not in _SAME_PROBABILITIES)


def prompt_turn(row: SpeedRow) -> PromptTurn:
    return row.workload_id, row["turn"]


class Baseline:
    """The defaults' speed and text on each prompt, by which every candidate is judged."""

    def __init__(self, rows: Iterable[SpeedRow], key: str) -> None:
        self._key = key
        self._rows = {prompt_turn(row): row for row in rows if row.samples}
        timed = {turn: row for turn, row in self._rows.items() if row[key]}
        # A loop is all that prompt lookup needs to look fast.
        sound = {turn: row for turn, row in timed.items() if not _loops(row)}
        self.counted = sound or timed
        """The turns that a gain rests on."""
        self.looping = [row for turn, row in timed.items() if turn not in sound]
        self.can_judge_lookup = bool(sound)

    def gain(self, turn: PromptTurn, figures: Figures) -> float | None:
        """The logarithm of the speed-up over the defaults."""
        if turn not in self.counted or not (value := figures[self._key]):
            return None
        log = math.log(value / self.counted[turn][self._key])
        return log if metric_of(self._key).better == "higher" else -log

    def fault(self, rows: Sequence[SpeedRow]) -> Rejection | None:
        if failures := [failure for row in rows for failure in row.failures]:
            return Rejection("failed", failures[0].message, inherited=True)
        for row in rows:
            if (usual := self._rows.get(prompt_turn(row))) and (fault := _degeneration(row, usual)):
                return fault
        return None


def assess(stored: Stored) -> tuple[Baseline, dict[str, Candidate]]:
    """Of the search alone. The candidates are by case id."""
    record, tuning = stored.record, stored.record.tuning
    assert tuning
    finalists = (tuning.final.defaults_id, tuning.final.tuned_id) if tuning.final else ()
    changes = {
        key: changes_of(case, record.cases[tuning.defaults_id])
        for key, case in record.cases.items()
        if key not in finalists
    }
    rows: dict[str, list[SpeedRow]] = defaultdict(list)
    for row in build_rows(stored):
        rows[row.case_id].append(row)
    scores = {
        arithmetic(changes[trial.case_id]): _text_score(trial.payload)
        for trial in stored.trials
        if trial.workload_id in record.exams
    }
    baseline, candidates = Baseline(rows[tuning.defaults_id], tuning.aim.key), {}
    for key, own in changes.items():
        change, error, loss = _loss(arithmetic(own), scores, tuning.aim.max_quality_loss)
        fault, gains = baseline.fault(rows[key]), _gains(rows[key], baseline)
        if not own and fault and fault.kind == "degenerate":
            fault = None
        elif own and not gains and not fault and baseline.counted.keys() <= set(map(prompt_turn, rows[key])):
            fault = Rejection("degenerate", "its answers are too short to time")
        candidates[key] = Candidate(own, gains, change, error, loss or fault)
    return baseline, candidates


def _gains(rows: Sequence[SpeedRow], baseline: Baseline) -> tuple[float, ...]:
    by_round: dict[int, list[float]] = defaultdict(list)
    for row in rows:
        for sample in row.samples:
            if (gain := baseline.gain(prompt_turn(row), sample.figures)) is not None:
                by_round[sample.trial.round].append(gain)
    return tuple(map(statistics.fmean, by_round.values()))


def _loops(row: SpeedRow) -> bool:
    return any(
        sample.figures["answer_loop_period"] or (sample.figures["answer_repeat_4gram"] or 0) > _MOSTLY_REPEATS
        for sample in row.samples
    )


def _degeneration(row: SpeedRow, usual: SpeedRow) -> Rejection | None:
    """What the defaults do too is no fault of a candidate."""
    where = f'its answer to "{row["workload"]}"'
    if broken_output(usual.samples[0].generation.outputs[0]):
        return None
    for sample in row.samples:
        if broken := broken_output(sample.generation.outputs[0]):
            return Rejection("degenerate", f"{where} is {broken}", inherited=True)
        if _loops(usual):
            continue
        if sample.figures["answer_loop_period"]:
            return Rejection("degenerate", f"{where} loops")
        repeats, before = (figures["answer_repeat_4gram"] or 0 for figures in (sample.figures, usual.values))
        if repeats > before + _MORE_REPEATS:
            return Rejection("degenerate", f"{where} is {repeats:.0%} repeats, against {before:.0%}")
    return None


def _text_score(payload: object) -> TextScore | str:
    """The score, or why there is none."""
    match payload:
        case Score(result=TextScore() as score):
            return score
        case Score(result=Unavailable(reason=reason)) | Failure(message=reason):
            return reason
    return "it was scored on something else."


def _loss(
    own: Changes, scores: Mapping[Changes, TextScore | str], limit: float
) -> tuple[float | None, float | None, Rejection | None]:
    """The change in perplexity, its standard error, and what follows from it."""
    ours, theirs = scores.get(own), scores.get(frozenset())
    if not own:
        return 0.0, None, None
    if isinstance(theirs, str):
        return None, None, Rejection("unscored", f"the defaults have no score: {theirs}", inherited=True)
    if isinstance(ours, str):
        return None, None, Rejection("unscored", ours, inherited=True)
    if ours is None or theirs is None:
        return None, None, None
    if ours.tokens_hash != theirs.tokens_hash:
        return None, None, Rejection("unscored", "its tokens are not the defaults'.", inherited=True)
    figures = text_figures(ours.model_copy(update={"reference_log_probs": theirs.log_probs}))
    change = figures["perplexity_change"] or 0.0
    too_much = Rejection("quality", f"its perplexity is {change:.1%} higher", change > _HOPELESS_LOSS * limit)
    return change, figures["perplexity_change_stderr"], too_much if change > limit else None
