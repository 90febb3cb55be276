"""What a tuning run adds to a report: its conclusion, a table of the search, and the same as JSON.

The search tries candidates, each a set of changes to the default settings. Its choice is the finalist, which
is the winner if final rounds against the defaults confirm it. A `Tuned` holds all of that.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.comparison import Comparison
from ovbench.analysis.noise import NOISY_MACHINE
from ovbench.features.tune.analysis import Tuned, outcome_of, tuning_findings, without_the_search
from ovbench.features.tune.candidates import Candidate, arithmetic, as_settings, setting_words
from ovbench.features.tune.conclusion import tuning_conclusion
from ovbench.features.tune.snippet import pipeline_code
from ovbench.report.part import Part, Section
from ovbench.report.statements import Rank, Statement
from ovbench.report.subject import Subject
from ovbench.report.tables import Table
from ovbench.schema.record import Stored
from ovbench.schema.text import counted, excerpt

_MOST_LINES = 15
_SEARCH_LEGEND = (
    "Seemed: the speed-up over the defaults in the search. The best of many noisy timings is too good, "
    "so it is no evidence; only the final rounds are, where the finalist's rows are labelled tuned. "
    "It is chosen by what like candidates did, too. Same: the defaults' arithmetic, so it was not scored."
)


def _analyse(analysed: Analysed, _: Stored) -> Analysed:
    """Add the tuning's findings to an analysis, and keep its outcome there for `_tuned` to fetch."""
    tuned = outcome_of(analysed.stored, analysed.rows)
    findings = [*tuning_findings(tuned, analysed.record), *analysed.findings]
    return replace(analysed, findings=findings, derived=analysed.derived | {"tune": tuned})


def _tuned(subject: Subject) -> Tuned:
    tuned: Tuned = subject.analysed.derived["tune"]
    return tuned


def _statements(subject: Subject) -> Iterator[Statement]:
    """Yield the conclusion's sentences. The first is the answer, and carries the code for the winner."""
    tuned = _tuned(subject)
    is_disturbed = bool(NOISY_MACHINE.among(subject.analysed.findings))
    answer, *further = tuning_conclusion(tuned, disturbed=is_disturbed)
    yield Statement(Rank.VERDICT, answer, question="Which settings are best?", code=_winning_code(tuned))
    for text in further:
        yield Statement(Rank.VERDICT, text)


def _winning_code(tuned: Tuned) -> str | None:
    """Return Python code that runs the model with the winner's settings, or None if they are unknown."""
    if not tuned.winning_row:
        return None
    final = tuned.tuning.final
    if final and tuned.winner == "tuned":
        title = "The tuned settings"
        location = final.location
    else:
        title = "The defaults"
        location = tuned.tuning.defaults_location
    code = pipeline_code(tuned.winning_row, location)
    if code is None:
        return None
    return f"# {title}\n{code}"


def _sections(subject: Subject) -> Iterator[Section]:
    """Yield the table of the search, with the fastest candidates and any notable others."""
    tuned = _tuned(subject)
    ranking = tuned.search_ranking()
    shown = ranking[:_MOST_LINES]
    shown += [candidate for candidate in ranking[_MOST_LINES:] if _is_notable(candidate, tuned)]
    headings = ["candidate", "rounds", "seemed", "perplexity change", "outcome"]
    is_numeric = [False, True, True, True, False]
    lines = [_table_line(candidate, tuned) for candidate in shown]
    legend = _SEARCH_LEGEND
    if left_out := len(ranking) - len(shown):
        legend += f" --json has {counted(left_out, 'more candidate')}."
    yield Section("Search", [Table(headings, is_numeric, lines)], legend, leads=True)


def _is_notable(candidate: Candidate, tuned: Tuned) -> bool:
    """Tell whether a candidate is always shown: the defaults, the choice, or a rejected single change."""
    if not candidate.changes or candidate is tuned.choice:
        return True
    return len(candidate.changes) == 1 and candidate.rejection is not None


def _table_line(candidate: Candidate, tuned: Tuned) -> list[str]:
    speed_up = tuned.search_speed_up(candidate)
    speed_up_cell = f"{speed_up:.2f}x" if speed_up else "-"
    return [
        setting_words(candidate.changes),
        str(len(candidate.gains)),
        speed_up_cell,
        _perplexity_cell(candidate),
        _outcome_cell(candidate, tuned),
    ]


def _perplexity_cell(candidate: Candidate) -> str:
    """Show the change in perplexity, or "same" if none of the candidate's changes can move a probability."""
    if not arithmetic(candidate.changes):
        return "same"
    if candidate.perplexity_change is None:
        return "-"
    return f"{candidate.perplexity_change:+z.1%}"


def _outcome_cell(candidate: Candidate, tuned: Tuned) -> str:
    if candidate.rejection:
        return f"rejected: {excerpt(candidate.rejection.reason, 70)}"
    if candidate is not tuned.choice:
        return ""
    return "winner" if tuned.winner == "tuned" else "finalist"


def _tuning_json(tuned: Tuned) -> dict[str, Any]:
    """Make the value of the key "tuning" in the output of --json."""
    tuning = tuned.tuning
    choice = tuned.choice
    winning_settings = {}
    if choice and tuned.winner == "tuned":
        winning_settings = as_settings(choice.changes)
    return {
        **tuning.aim.model_dump(),
        "metric": tuning.aim.key,
        "winner": tuned.winner,
        "settings": winning_settings,
        "python": _winning_code(tuned),
        "choice": _candidate_json(choice, tuned) if choice else None,
        "gains": {key: _gain_json(gain) for key, gain in tuned.gains.items()},
        "spent_s": tuning.spent_s,
        "settled": tuning.settled,
        "space": tuning.candidates,
        "candidates": [_candidate_json(candidate, tuned) for candidate in tuned.search_ranking()],
    }


def _candidate_json(candidate: Candidate, tuned: Tuned) -> dict[str, Any]:
    rejection = candidate.rejection
    if not rejection and candidate is tuned.choice:
        # It passed the search, but the final rounds may have rejected it.
        rejection = tuned.fault
    return {
        "settings": as_settings(candidate.changes),
        "search_rounds": len(candidate.gains),
        "search_speedup": tuned.search_speed_up(candidate),
        "perplexity_change": candidate.perplexity_change,
        "perplexity_change_stderr": candidate.perplexity_change_stderr,
        "rejected": rejection.kind if rejection else None,
        "reason": rejection.reason if rejection else None,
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
    json=lambda subject: {"tuning": _tuning_json(_tuned(subject))},
)
