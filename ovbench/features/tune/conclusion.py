"""Put the verdict of a tuning run into sentences.

A search tries candidates, each a set of changes to the default settings, and makes a choice. Final rounds
then measure that choice against the defaults, and name the winner.
"""

from ovbench.analysis.comparison import Comparison
from ovbench.features.tune.analysis import Tuned
from ovbench.features.tune.candidates import Candidate, arithmetic, setting_words
from ovbench.schema.text import counted, excerpt

# An inconclusive speed-up of at least this much is called unconfirmed, rather than absent.
_PROMISING_SPEED_UP = 1.05


def tuning_conclusion(tuned: Tuned, *, disturbed: bool) -> list[str]:
    """Return the sentences, with the answer first. `disturbed` means that other work ran on the machine."""
    sentences = _answer(tuned)
    if disturbed and tuned.winner:
        # Paired rounds cancel a slow spell, but a busy machine may favour other settings than an idle one.
        sentences.append(
            "That holds beside the other work that ran meanwhile. For an idle machine, tune on one."
        )
    if rejected := _rejected_leader(tuned):
        sentences.append(rejected)
    sentences.append(_effort(tuned))
    return sentences


def _answer(tuned: Tuned) -> list[str]:
    """Say which settings to use and on what evidence, or why there is no verdict."""
    if not tuned.winner:
        if tuned.baseline.counted:
            return ["There is no verdict: no candidate has had two paired rounds against the defaults."]
        return ["There is no verdict: the defaults gave no answer that could be timed."]
    choice = tuned.choice
    if not choice:
        return ["The defaults are best: no other candidate may win."]
    settings = setting_words(choice.changes)
    gain = tuned.gain
    if tuned.fault or not gain:
        reason = tuned.fault.reason.rstrip(".") if tuned.fault else "it has no timings"
        return [f"Keep the defaults. The final rounds rejected {settings}: {reason}."]
    if tuned.winner == "defaults":
        return [_why_the_defaults_stay(gain), f'The finalist was "{settings}". {_gain_words(gain)}']

    sentences = [f"Use {settings}. {_gain_words(gain)}", _quality_cost(choice, tuned)]
    for side_effect in tuned.gains.values():
        if side_effect.verdict == "slower":
            sentences.append(f"It has a price. {_gain_words(side_effect)}")
    return sentences


def _why_the_defaults_stay(gain: Comparison) -> str:
    """Word a win of the defaults by how clearly the final rounds showed it."""
    if gain.verdict != "inconclusive":
        return "The defaults are best."
    if gain.speed_up < _PROMISING_SPEED_UP:
        return "The defaults are best, as far as this run can tell."
    return "Keep the defaults: the final rounds were too few or too noisy to confirm a gain."


def _gain_words(gain: Comparison) -> str:
    """Describe one metric in the final rounds, where `gain.a` is the defaults' and `gain.b` the choice's."""
    metric = gain.metric
    pooled = ""
    if len(gain.pairs) > 1:
        pooled = f", as a mean over {len(gain.pairs):,} answers,"
    kind_of_round = "fresh paired round" if gain.paired else "fresh round"
    rounds = counted(min(gain.rounds), kind_of_round)
    return (
        f"{metric.title} with it{pooled} is {metric.show(gain.b)} {metric.unit} against the defaults' "
        f"{metric.show(gain.a)}: {gain.speed_up:.2f} times as fast ({gain.interval_in_words}, from {rounds})."
    )


def _quality_cost(choice: Candidate, tuned: Tuned) -> str:
    """Say how far the choice changes perplexity, or that none of its changes can."""
    if not arithmetic(choice.changes):
        return "It costs no quality, since the weights and the arithmetic are the defaults'."
    change = f"{choice.perplexity_change:+z.2%}"
    if choice.perplexity_change_stderr:
        change += f" ± {choice.perplexity_change_stderr:.2%}"
    allowed_percent = 100 * tuned.tuning.aim.max_quality_loss
    return f"Perplexity changes by {change}, where {allowed_percent:g}% is allowed."


def _rejected_leader(tuned: Tuned) -> str | None:
    """Say why the candidate that seemed fastest in the search was rejected, or return None if it was not."""
    fastest = tuned.search_ranking()[0]
    if not (fastest.rejection and fastest.changes and fastest.gains):
        return None
    reason = excerpt(fastest.rejection.reason, 200).rstrip(".")
    return f"With {setting_words(fastest.changes)} it seemed fastest, but that cannot win: {reason}."


def _effort(tuned: Tuned) -> str:
    """Say how many candidates ran, for how long, and whether the search ran out of time."""
    tuning = tuned.tuning
    timed = [candidate for candidate in tuned.candidates.values() if candidate.gains]
    candidates = counted(tuning.candidates, "candidate")
    sentence = f"{len(timed):,} of {candidates} ran, in {tuning.spent_s:,.0f} s in all"
    if tuned.winner and not tuning.settled:
        sentence += "; more time might have found a better one"
    return f"{sentence}."
