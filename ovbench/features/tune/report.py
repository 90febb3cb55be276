"""A tuning run in words, in a table, as JSON, and as the code that uses its settings."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.comparison import Comparison
from ovbench.analysis.noise import NOISY_MACHINE
from ovbench.analysis.rows import SpeedRow
from ovbench.features.tune.analysis import Tuned, outcome_of, tuning_findings, without_the_search
from ovbench.features.tune.candidates import Candidate, Changes, arithmetic, as_settings
from ovbench.report.part import Part, Section
from ovbench.report.statements import Rank, Statement
from ovbench.report.subject import Subject
from ovbench.report.tables import Table
from ovbench.schema.axes import trait_word
from ovbench.schema.record import Stored
from ovbench.schema.text import counted, excerpt

_MOST_LINES = 15
_PROMISING = 1.05
_DEFAULT_MAX_NUM_SEQS = 256


def setting_words(changes: Changes) -> str:
    return ", ".join(trait_word(key, value) for key, value in sorted(changes)) or "the defaults"


def tuning_conclusion(tuned: Tuned, *, disturbed: bool) -> list[str]:
    tuning, timed = tuned.tuning, sum(bool(one.gains) for one in tuned.candidates.values())
    effort = f"{timed:,} of {counted(tuning.candidates, 'candidate')} ran, in {tuning.spent_s:,.0f} s in all"
    ending = "" if tuning.settled or not tuned.winner else "; more time might have found a better one"
    # Pairing cancels a slow spell, but not that a busy machine favours other threads and weights.
    hedge = ["That holds beside the other work that ran meanwhile. For an idle machine, tune on one."]
    return [
        *_answer(tuned),
        *hedge * bool(disturbed and tuned.winner),
        *_rejected_rival(tuned),
        f"{effort}{ending}.",
    ]


def pipeline_code(row: SpeedRow, location: str) -> str | None:
    """From what the worker gave to LLMPipeline. Every value is written as a literal."""
    if not (ran := row.description):
        return None
    properties = dict(ran.requested)
    blocks = properties.pop("num_kv_blocks", None)
    # A stored path has ~ for the home directory.
    place = f"Path({location!r})" + (".expanduser()" if location.startswith("~") else "")
    lines = ["import sys"] * (blocks is not None)
    lines += ["from pathlib import Path", "import openvino_genai as ov_genai", "", "properties = {"]
    lines += [f"    {key!r}: {value!r}," for key, value in properties.items()]
    lines.append("}")
    if blocks is not None:
        lines += [
            "scheduler = properties['scheduler_config'] = ov_genai.SchedulerConfig()",
            f"scheduler.enable_prefix_caching = {ran.prefix_cache!r}  # True speeds up repeated prompts.",
            "scheduler.max_num_batched_tokens = sys.maxsize  # A prompt in one step, as by default.",
            *([f"scheduler.max_num_seqs = {blocks!r}"] * (int(blocks) > _DEFAULT_MAX_NUM_SEQS)),
            "# It was measured with a KV cache that need not grow, but that refuses longer requests:",
            f"# scheduler.num_kv_blocks = {blocks!r}",
        ]
    lines += [
        f"model = {place}",
        f"pipe = ov_genai.{row['pipeline']}(model, {row.case.device!r}, **properties)",
        f"config = ov_genai.GenerationConfig(max_new_tokens={row.workload.max_new_tokens})",
    ]
    if guessing := row.case.speculation:
        lines.append(
            f"config.num_assistant_tokens, config.max_ngram_size = {guessing.tokens}, {guessing.lookup_ngram}"
        )
    sampling = row.workload.sampling
    if sampling.repetition_penalty != 1:
        lines.append(f"config.repetition_penalty = {sampling.repetition_penalty!r}")
    if sampling.temperature:
        settings = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}
        settings |= {"do_sample": True, "rng_seed": sampling.seed}
        lines += [f"config.{key} = {value!r}" for key, value in settings.items() if value is not None]
    if (row.workload.stop_tokens or guessing) and row.samples:
        lines.append(f"config.stop_token_ids = {set(row.samples[0].generation.stop_token_ids or ())!r}")
    if row.workload.stop_strings:
        lines.append(f"config.stop_strings = set({row.workload.stop_strings!r})")
    return "\n".join([*lines, "# pipe.generate(prompt, config)"])


def _analyse(analysed: Analysed, _: Stored) -> Analysed:
    tuned = outcome_of(analysed.stored, analysed.rows)
    findings = [*tuning_findings(tuned, analysed.record), *analysed.findings]
    return replace(analysed, findings=findings, derived=analysed.derived | {"tune": tuned})


def _tuned(subject: Subject) -> Tuned:
    tuned: Tuned = subject.analysed.derived["tune"]
    return tuned


def _statements(subject: Subject) -> Iterator[Statement]:
    tuned = _tuned(subject)
    is_disturbed = bool(NOISY_MACHINE.among(subject.analysed.findings))
    answer, *further = tuning_conclusion(tuned, disturbed=is_disturbed)
    yield Statement(Rank.VERDICT, answer, question="Which settings are best?", code=_winning_code(tuned))
    for text in further:
        yield Statement(Rank.VERDICT, text)


def _winning_code(tuned: Tuned) -> str | None:
    row, final = tuned.winning_row, tuned.tuning.final
    location = final.location if final and tuned.winner == "tuned" else tuned.tuning.defaults_location
    code = pipeline_code(row, location) if row else None
    return code and f"# The {'tuned settings' if tuned.winner == 'tuned' else 'defaults'}\n{code}"


def _sections(subject: Subject) -> Iterator[Section]:
    tuned = _tuned(subject)
    ranking = _ranking(tuned)
    shown = [one for place, one in enumerate(ranking) if place < _MOST_LINES or _is_notable(one, tuned)]
    cells = [
        [
            setting_words(one.changes),
            str(len(one.gains)),
            f"{speed:.2f}x" if (speed := _seeming_speed_up(one, tuned)) else "-",
            _change_cell(one),
            f"rejected: {excerpt(one.rejection.reason, 70)}"
            if one.rejection
            else ("winner" if tuned.winner == "tuned" else "finalist") * (one is tuned.choice),
        ]
        for one in shown
    ]
    headings = ["candidate", "rounds", "seemed", "perplexity change", "outcome"]
    left_out = len(ranking) - len(shown)
    legend = (
        "Seemed: the speed-up over the defaults in the search. The best of many noisy timings is too good, "
        "so it is no evidence; only the final rounds are, where the finalist's rows are labelled tuned. "
        "It is chosen by what like candidates did, too. Same: the defaults' arithmetic, so it was not scored."
        + (f" --json has {counted(left_out, 'more candidate')}." if left_out else "")
    )
    yield Section("Search", [Table(headings, [False, True, True, True, False], cells)], legend, leads=True)


def _json(tuned: Tuned) -> dict[str, Any]:
    tuning, choice = tuned.tuning, tuned.choice
    return {
        **tuning.aim.model_dump(),
        "metric": tuning.aim.key,
        "winner": tuned.winner,
        "settings": as_settings(choice.changes) if choice and tuned.winner == "tuned" else {},
        "python": _winning_code(tuned),
        "choice": _candidate_json(choice, tuned) if choice else None,
        "gains": {key: _gain_json(gain) for key, gain in tuned.gains.items()},
        "spent_s": tuning.spent_s,
        "settled": tuning.settled,
        "space": tuning.candidates,
        "candidates": [_candidate_json(one, tuned) for one in _ranking(tuned)],
    }


def _answer(tuned: Tuned) -> Iterator[str]:
    choice, gain = tuned.choice, tuned.gain
    if not tuned.winner:
        yield "There is no verdict: " + (
            "no candidate has had two paired rounds against the defaults."
            if tuned.baseline.counted
            else "the defaults gave no answer that could be timed."
        )
    elif not choice:
        yield "The defaults are best: no other candidate may win."
    elif tuned.fault or not gain:
        reason = tuned.fault.reason.rstrip(".") if tuned.fault else "it has no timings"
        yield f"Keep the defaults. The final rounds rejected {setting_words(choice.changes)}: {reason}."
    elif tuned.winner == "defaults":
        if gain.verdict != "inconclusive":
            yield "The defaults are best."
        elif gain.speed_up < _PROMISING:
            yield "The defaults are best, as far as this run can tell."
        else:
            yield "Keep the defaults: the final rounds were too few or too noisy to confirm a gain."
        yield f'The finalist was "{setting_words(choice.changes)}". {_gain_words(gain)}'
    else:
        yield f"Use {setting_words(choice.changes)}. {_gain_words(gain)}"
        yield _cost_words(choice, tuned)
        for side_effect in tuned.gains.values():
            if side_effect.verdict == "slower":
                yield f"It has a price. {_gain_words(side_effect)}"


def _gain_words(gain: Comparison) -> str:
    metric = gain.metric
    pooled = f", as a mean over {len(gain.pairs):,} answers," if len(gain.pairs) > 1 else ""
    rounds = counted(min(gain.rounds), "fresh paired round" if gain.paired else "fresh round")
    return (
        f"{metric.title} with it{pooled} is {metric.show(gain.b)} {metric.unit} against the defaults' "
        f"{metric.show(gain.a)}: {gain.speed_up:.2f} times as fast ({gain.interval_in_words}, from {rounds})."
    )


def _change_cell(candidate: Candidate) -> str:
    if not arithmetic(candidate.changes):
        return "same"
    return "-" if candidate.perplexity_change is None else f"{candidate.perplexity_change:+z.1%}"


def _cost_words(choice: Candidate, tuned: Tuned) -> str:
    if not arithmetic(choice.changes):
        return "It costs no quality, since the weights and the arithmetic are the defaults'."
    error = f" ± {choice.perplexity_change_stderr:.2%}" if choice.perplexity_change_stderr else ""
    limit = 100 * tuned.tuning.aim.max_quality_loss
    return f"Perplexity changes by {choice.perplexity_change:+z.2%}{error}, where {limit:g}% is allowed."


def _rejected_rival(tuned: Tuned) -> Iterator[str]:
    for fastest in _ranking(tuned)[:1]:
        if fastest.rejection and fastest.changes and fastest.gains:
            reason = excerpt(fastest.rejection.reason, 200).rstrip(".")
            yield f"With {setting_words(fastest.changes)} it seemed fastest, but that cannot win: {reason}."


def _seeming_speed_up(candidate: Candidate, tuned: Tuned) -> float | None:
    usual = tuned.candidates[tuned.tuning.defaults_id].gains
    return math.exp(statistics.fmean(candidate.gains) - statistics.fmean(usual)) if candidate.gains else None


def _ranking(tuned: Tuned) -> list[Candidate]:
    return sorted(tuned.candidates.values(), key=lambda one: _seeming_speed_up(one, tuned) or 0, reverse=True)


def _is_notable(candidate: Candidate, tuned: Tuned) -> bool:
    alone = len(candidate.changes) == 1
    return not candidate.changes or candidate is tuned.choice or (alone and candidate.rejection is not None)


def _candidate_json(candidate: Candidate, tuned: Tuned) -> dict[str, Any]:
    rejection = candidate.rejection or (tuned.fault if candidate is tuned.choice else None)
    return {
        "settings": as_settings(candidate.changes),
        "search_rounds": len(candidate.gains),
        "search_speedup": _seeming_speed_up(candidate, tuned),
        "perplexity_change": candidate.perplexity_change,
        "perplexity_change_stderr": candidate.perplexity_change_stderr,
        "rejected": rejection and rejection.kind,
        "reason": rejection and rejection.reason,
    }


def _gain_json(gain: Comparison) -> dict[str, Any]:
    return {
        "speedup": gain.speed_up,
        "low": gain.speed_up_low,
        "high": gain.speed_up_high,
        "verdict": gain.verdict,
        "paired": gain.paired,
        "defaults": gain.a,
        "tuned": gain.b,
        "rounds": min(gain.rounds),
    }


PART = Part(
    narrow=without_the_search,
    analyse=_analyse,
    statements=_statements,
    sections=_sections,
    json=lambda subject: {"tuning": _json(_tuned(subject))},
)
