"""Judge each candidate of a tuning run by its stored trials: how fast it seemed, and whether it may win.

A candidate is a set of changes to the default settings. It is timed on the prompts, and scored by its
perplexity on a text. A gain is the logarithm of a speed-up over the defaults.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ovbench.analysis.catalogue import metric_of
from ovbench.analysis.metrics import Figures
from ovbench.analysis.rows import SpeedRow
from ovbench.analysis.speed_rows import build_rows
from ovbench.features.quality.metrics import text_figures
from ovbench.pipelines.text.broken import broken_output
from ovbench.schema.axes import RECIPE_KEYS, Traits, case_traits, trait_word
from ovbench.schema.case import Case, Scalar
from ovbench.schema.quality import Score, TextScore, Unavailable
from ovbench.schema.record import Stored
from ovbench.schema.trial import Failure

Changes = frozenset[tuple[str, Scalar]]
"""The settings in which a candidate differs from the defaults, each as a key and its value."""
PromptTurn = tuple[str, int]
"""A workload's id and a turn."""
LOOKUP = ("prompt_lookup", True)
# How far the share of an answer's 4-grams that are repeats may exceed that of the defaults' answer.
_MOST_EXTRA_REPEATS = 0.25
# Above this share, an answer counts as a loop.
_REPEATS_OF_A_LOOP = 0.5
# No further change can repair a rise in perplexity of this many times the allowed one.
_HOPELESS_LOSS = 2
# These settings leave the model's probabilities as they are.
_KEEP_PROBABILITIES = {"threads", "pinning", "core_type", "ENABLE_HYPER_THREADING", "prompt_lookup"}
# These only refine another setting, so they are no change of their own.
_DETAIL_KEYS = ("assistant_tokens", *RECIPE_KEYS)


@dataclass(frozen=True)
class Rejection:
    """Why a candidate may not win."""

    kind: Literal["failed", "degenerate", "quality", "unscored"]
    reason: str
    inherited: bool = False
    """Whether it holds for every candidate that has these changes and more."""

    @property
    def is_by_score(self) -> bool:
        """Whether it came from scoring the candidate, and not from timing it."""
        return self.kind in ("quality", "unscored")


@dataclass(frozen=True)
class Candidate:
    """What is known of one set of changes."""

    changes: Changes
    gains: tuple[float, ...] = ()
    """For each round in which it was timed, the logarithm of its speed over the defaults' usual one."""
    perplexity_change: float | None = None
    """The relative rise over the defaults' perplexity, or None while it has no score."""
    perplexity_change_stderr: float | None = None
    rejection: Rejection | None = None

    @property
    def passed_quality(self) -> bool:
        return not self.rejection and self.perplexity_change is not None


class _Quality(NamedTuple):
    """What scoring showed of a candidate. Every field is None while it has not been scored."""

    perplexity_change: float | None = None
    stderr: float | None = None
    rejection: Rejection | None = None


def changes_of(case: Case, defaults: Case) -> Changes:
    """Return the settings that a case sets to another value than the defaults have."""
    default_traits = _traits(defaults)
    changes = set()
    for key, value in _traits(case).items():
        if value is not None and value != default_traits.get(key) and key not in _DETAIL_KEYS:
            changes.add((key, value))
    return frozenset(changes)


def _traits(case: Case) -> Traits:
    """Return a case's settings, with any method of compression joined to its weights, as in "int4 awq".

    That makes it a format of its own: if plain int4 loses too much, that says nothing of a fitted int4.
    """
    traits = case_traits(case)
    method = traits["compression"]
    if method in (None, "plain"):
        return traits
    return traits | {"weights": f"{traits['weights']} {method}"}


def as_settings(changes: Changes) -> dict[str, Scalar]:
    """Write changes under the keys of a plan, which has the weights and their compression apart."""
    settings = dict(sorted(changes))
    if "weights" in settings:
        weights, _, method = str(settings["weights"]).partition(" ")
        settings["weights"] = weights
        if method:
            settings["compression"] = method
    return settings


def setting_words(changes: Changes) -> str:
    """Name a candidate for people to read."""
    words = [trait_word(key, value) for key, value in sorted(changes)]
    return ", ".join(words) or "the defaults"


def arithmetic(changes: Changes) -> Changes:
    """Keep the changes that can move a probability. Candidates that agree in these share one score."""
    return frozenset((key, value) for key, value in changes if key not in _KEEP_PROBABILITIES)


def prompt_turn(row: SpeedRow) -> PromptTurn:
    return row.workload_id, row["turn"]


class Baseline:
    """The defaults' speed and text on each prompt, by which every candidate is judged."""

    def __init__(self, rows: Iterable[SpeedRow], key: str) -> None:
        """Take the defaults' rows, and the key of the metric that is to be improved."""
        self._key = key
        self._rows = {prompt_turn(row): row for row in rows if row.samples}
        timed = {turn: row for turn, row in self._rows.items() if row[key]}
        # Prompt lookup predicts a looping answer almost perfectly, and would look far too fast on it.
        loop_free = {turn: row for turn, row in timed.items() if not _loops(row)}
        self.counted = loop_free or timed
        """The rows that a gain rests on, by turn: those that do not loop, unless all of them do."""
        self.looping = [row for turn, row in timed.items() if turn not in loop_free]
        self.can_judge_lookup = bool(loop_free)

    def gain(self, turn: PromptTurn, figures: Figures) -> float | None:
        """Return the logarithm of a trial's speed-up, or None if its turn does not count or has no figure."""
        if turn not in self.counted:
            return None
        value = figures[self._key]
        if not value:
            return None
        log_ratio = math.log(value / self.counted[turn][self._key])
        return log_ratio if metric_of(self._key).better == "higher" else -log_ratio

    def fault(self, rows: Sequence[SpeedRow]) -> Rejection | None:
        """Reject the candidate with these rows if it failed, or if an answer of it degenerated."""
        for row in rows:
            if row.failures:
                return Rejection("failed", row.failures[0].message, inherited=True)
        for row in rows:
            default_row = self._rows.get(prompt_turn(row))
            if default_row is None:
                continue
            if rejection := _degeneration(row, default_row):
                return rejection
        return None


def assess(stored: Stored) -> tuple[Baseline, dict[str, Candidate]]:
    """Return the baseline, and each candidate that the search tried by case id. Final rounds are ignored."""
    record = stored.record
    tuning = record.tuning
    assert tuning
    finalist_ids = set()
    if tuning.final:
        finalist_ids = {tuning.final.defaults_id, tuning.final.tuned_id}
    changes_by_case = {}
    for case_id, case in record.cases.items():
        if case_id not in finalist_ids:
            changes_by_case[case_id] = changes_of(case, record.cases[tuning.defaults_id])
    rows_by_case: dict[str, list[SpeedRow]] = defaultdict(list)
    for row in build_rows(stored):
        rows_by_case[row.case_id].append(row)
    scores = {}
    for trial in stored.trials:
        if trial.workload_id in record.exams:
            scores[arithmetic(changes_by_case[trial.case_id])] = _text_score(trial.payload)

    baseline = Baseline(rows_by_case[tuning.defaults_id], tuning.aim.key)
    candidates = {}
    for case_id, changes in changes_by_case.items():
        rows = rows_by_case[case_id]
        quality = _judge_quality(arithmetic(changes), scores, tuning.aim.max_quality_loss)
        gains = _gains_by_round(rows, baseline)
        timing_rejection = _judge_timed_trials(changes, rows, baseline, has_gains=bool(gains))
        candidates[case_id] = Candidate(
            changes=changes,
            gains=gains,
            perplexity_change=quality.perplexity_change,
            perplexity_change_stderr=quality.stderr,
            rejection=quality.rejection or timing_rejection,
        )
    return baseline, candidates


def _gains_by_round(rows: Sequence[SpeedRow], baseline: Baseline) -> tuple[float, ...]:
    """Average a candidate's gains within each of its rounds."""
    by_round: dict[int, list[float]] = defaultdict(list)
    for row in rows:
        for sample in row.samples:
            gain = baseline.gain(prompt_turn(row), sample.figures)
            if gain is not None:
                by_round[sample.trial.round].append(gain)
    return tuple(statistics.fmean(gains) for gains in by_round.values())


def _judge_timed_trials(
    changes: Changes, rows: Sequence[SpeedRow], baseline: Baseline, *, has_gains: bool
) -> Rejection | None:
    """Reject a candidate that failed, wrote degenerate text, or answered every prompt without a timing."""
    fault = baseline.fault(rows)
    is_defaults = not changes
    if is_defaults and fault and fault.kind == "degenerate":
        # Other candidates' text is judged against the defaults', so the defaults cannot fail that check.
        return None
    if fault or is_defaults or has_gains:
        return fault
    answered_turns = {prompt_turn(row) for row in rows}
    if answered_turns.issuperset(baseline.counted):
        return Rejection("degenerate", "its answers are too short to time")
    return None


def _loops(row: SpeedRow) -> bool:
    """Tell whether any of a row's answers loops, or is mostly repeats."""
    for sample in row.samples:
        repeats = sample.figures["answer_repeat_4gram"] or 0
        if sample.figures["answer_loop_period"] or repeats > _REPEATS_OF_A_LOOP:
            return True
    return False


def _degeneration(row: SpeedRow, default_row: SpeedRow) -> Rejection | None:
    """Reject an answer that is broken, loops or repeats itself, unless that of the defaults does too."""
    if broken_output(default_row.samples[0].generation.outputs[0]):
        return None
    answer = f'its answer to "{row["workload"]}"'
    for sample in row.samples:
        if fault := broken_output(sample.generation.outputs[0]):
            return Rejection("degenerate", f"{answer} is {fault}", inherited=True)
        if _loops(default_row):
            continue
        if sample.figures["answer_loop_period"]:
            return Rejection("degenerate", f"{answer} loops")
        repeats = sample.figures["answer_repeat_4gram"] or 0
        default_repeats = default_row["answer_repeat_4gram"] or 0
        if repeats > default_repeats + _MOST_EXTRA_REPEATS:
            return Rejection(
                "degenerate", f"{answer} is {repeats:.0%} repeats, against {default_repeats:.0%}"
            )
    return None


def _text_score(payload: object) -> TextScore | str:
    """Return the score that a trial holds, or else the reason why it has none."""
    match payload:
        case Score(result=TextScore() as score):
            return score
        case Score(result=Unavailable(reason=reason)) | Failure(message=reason):
            return reason
    return "it was scored on something else."


def _judge_quality(changes: Changes, scores: Mapping[Changes, TextScore | str], max_loss: float) -> _Quality:
    """Compare a candidate's perplexity with the defaults', and reject it if that rose by over `max_loss`.

    `changes` and the keys of `scores` hold only what can move a probability. A text in place of a score says
    why there is none. A candidate that cannot be compared with the defaults is rejected as "unscored".
    """
    if not changes:
        return _Quality(perplexity_change=0.0)
    score = scores.get(changes)
    default_score = scores.get(frozenset())
    if isinstance(default_score, str):
        return _unscored(f"the defaults have no score: {default_score}")
    if isinstance(score, str):
        return _unscored(score)
    if score is None or default_score is None:
        return _Quality()
    if score.tokens_hash != default_score.tokens_hash:
        return _unscored("its tokens are not the defaults'.")

    figures = text_figures(score.model_copy(update={"reference_log_probs": default_score.log_probs}))
    change = figures["perplexity_change"] or 0.0
    rejection = None
    if change > max_loss:
        is_hopeless = change > _HOPELESS_LOSS * max_loss
        rejection = Rejection("quality", f"its perplexity is {change:.1%} higher", inherited=is_hopeless)
    return _Quality(change, figures["perplexity_change_stderr"], rejection)


def _unscored(reason: str) -> _Quality:
    return _Quality(rejection=Rejection("unscored", reason, inherited=True))
