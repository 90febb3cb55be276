"""The conclusion: a result in a few sentences, with every caveat that a reader needs before quoting it.

A case is a model with its device and settings. The contenders are the cases that are ranked: they have no
error, and ran the same workloads. A `Rank` orders the sentences, and is unrelated to that ranking.
"""

from collections.abc import Iterator, Sequence

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.row_names import case_namer
from ovbench.report.part import Part
from ovbench.report.ranking import baseline_statements, lead_statements, trade_statements
from ovbench.report.statements import Rank, Statement, joined_names, select_statements
from ovbench.report.subject import Subject
from ovbench.schema.text import counted


def conclude(subject: Subject, parts: Sequence[Part]) -> list[Statement]:
    """Return the sentences of the conclusion in order. Each part, a pipeline or a feature, adds its own."""
    statements = [
        *lead_statements(subject),
        *_unranked_case_caveats(subject),
        *trade_statements(subject),
        *baseline_statements(subject),
    ]
    for part in parts:
        statements += part.statements(subject)
    if not statements and not subject.summaries:
        statements.append(Statement(Rank.FAILURE, "No trial was finished.", is_caveat=True))
    statements += _findings_caveat(subject.analysed)
    return select_statements(statements)


def _unranked_case_caveats(subject: Subject) -> Iterator[Statement]:
    """Name the cases that are not ranked, because they had an error or ran other prompts than the rest."""
    # Where every case has an error, these caveats have to come before any figure.
    rank = Rank.LEFT_OUT if subject.error_free else Rank.FAILURE
    has_ranking = len(subject.contenders) > 1

    case_name = case_namer(subject.analysed.rows)
    failed_names = [
        case_name(row) for row in subject.analysed.rows if row.place in subject.places_with_errors
    ]
    if failed_names:
        outcome = ", and took no part in the ranking." if has_ranking else "; see the findings."
        text = f"{joined_names(failed_names)} failed or gave wrong output{outcome}"
        yield Statement(rank, text, is_caveat=True)

    unranked_names = [summary.name for summary in subject.summaries if not summary.ranked]
    if unranked_names and has_ranking:
        text = (
            f"{joined_names(unranked_names)} ran other prompts or lengths, and took no part in the ranking."
        )
        yield Statement(rank, text, is_caveat=True)
    elif unranked_names:
        text = "The cases ran different prompts or lengths, so they are not ranked."
        yield Statement(rank, text, is_caveat=True)


def _findings_caveat(analysed: Analysed) -> Iterator[Statement]:
    """Yield one caveat that counts the errors and warnings and names their codes, if there are any."""
    counts = []
    for severity in ("error", "warning"):
        codes = [finding.code for finding in analysed.findings if finding.severity == severity]
        if codes:
            counts.append(f"{counted(len(codes), severity)} ({joined_names(codes, most=None)})")
    if counts:
        text = f"Read the findings before quoting these figures: {' and '.join(counts)}."
        yield Statement(Rank.TRUST, text, is_caveat=True)
