"""The result in a few sentences, with every caveat that a reader needs before quoting it."""

from collections.abc import Iterator, Sequence

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.row_names import case_namer
from ovbench.report.part import Part
from ovbench.report.ranking import baseline_statements, lead_statements, trade_statements
from ovbench.report.statements import Rank, Statement, chosen, joined_names
from ovbench.report.subject import Subject
from ovbench.schema.text import counted


def conclude(subject: Subject, parts: Sequence[Part]) -> list[Statement]:
    statements = [
        *lead_statements(subject),
        *_left_out(subject),
        *trade_statements(subject),
        *baseline_statements(subject),
    ]
    for part in parts:
        statements += part.statements(subject)
    if not statements and not subject.summaries:
        statements.append(Statement(Rank.FAILURE, "No trial was finished.", is_caveat=True))
    return chosen([*statements, *_trust(subject.analysed)])


def _left_out(subject: Subject) -> Iterator[Statement]:
    rank = Rank.LEFT_OUT if subject.sound else Rank.FAILURE
    is_ranked = len(subject.contenders) > 1
    name = case_namer(subject.analysed.rows)
    if broken := [name(row) for row in subject.analysed.rows if row.place in subject.faulty]:
        outcome = ", and took no part in the ranking." if is_ranked else "; see the findings."
        yield Statement(rank, f"{joined_names(broken)} failed or gave wrong output{outcome}", is_caveat=True)
    unlike = [summary.name for summary in subject.summaries if not summary.ranked]
    if unlike and is_ranked:
        text = f"{joined_names(unlike)} ran other prompts or lengths, and took no part in the ranking."
        yield Statement(rank, text, is_caveat=True)
    elif unlike:
        text = "The cases ran different prompts or lengths, so they are not ranked."
        yield Statement(rank, text, is_caveat=True)


def _trust(analysed: Analysed) -> Iterator[Statement]:
    counts = []
    for severity in ("error", "warning"):
        if codes := [finding.code for finding in analysed.findings if finding.severity == severity]:
            counts.append(f"{counted(len(codes), severity)} ({joined_names(codes, most=None)})")
    if counts:
        text = f"Read the findings before quoting these figures: {' and '.join(counts)}."
        yield Statement(Rank.TRUST, text, is_caveat=True)
