"""The sentences that a report's conclusion is made of.

Statements come from conclusion.py, from the code for the result's kind of model, and from optional features
such as quality scoring. A statement's rank decides where it stands, and whether it may be left out. A case
is a model with its device and settings.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum, auto

from ovbench.report.subject import MOST_NAMED

# Details fill a conclusion up to this many statements.
_USUAL_LENGTH = 3


class Rank(IntEnum):
    """The kinds of statement, in the order in which a conclusion has them."""

    FAILURE = auto()
    """No case is free of errors, which comes before any figure."""
    VERDICT = auto()
    """It is the whole answer, so that only caveats stand beside it."""
    RECOMMENDATION = auto()
    """It weighs speed against quality, and so takes the place of what only speaks of speed."""
    ANSWER = auto()
    """It answers the question that an option asked."""
    SPEED = auto()
    """It says how fast a case is, or which is fastest."""
    LEFT_OUT = auto()
    """It names the cases that took no part in the ranking."""
    TRADE = auto()
    """It says what a weight format gains in speed and memory."""
    OUTPUT = auto()
    """It is about what the models wrote."""
    BASELINE = auto()
    """It compares the cases with the baseline that the user chose."""
    DETAIL = auto()
    """It is said only where the statements above leave room."""
    FURTHER_SPEED = auto()
    """It is a further statement of speed, which also needs room."""
    TRUST = auto()
    """It points the reader to the errors and warnings."""


_SPEED_ONLY_RANKS = (Rank.SPEED, Rank.TRADE, Rank.FURTHER_SPEED)


@dataclass(frozen=True)
class Statement:
    rank: Rank
    text: str
    is_caveat: bool = False
    """Whether a reader needs it before quoting the figures. A caveat is never cut."""
    title: str = ""
    """Its short form, for the chart that shows it."""
    question: str = ""
    """The question that it answers, for the title of the page."""
    code: str | None = None
    """Python to show below the conclusion."""


def select_statements(statements: Iterable[Statement]) -> list[Statement]:
    """Put statements in order, and leave out the details that would make a conclusion long.

    A verdict displaces everything but caveats, and a recommendation displaces what only speaks of speed.
    """
    ordered = sorted(statements, key=lambda statement: statement.rank)
    ranks = {statement.rank for statement in ordered}
    if Rank.VERDICT in ranks:
        return [statement for statement in ordered if statement.rank == Rank.VERDICT or statement.is_caveat]
    if Rank.RECOMMENDATION in ranks:
        ordered = [statement for statement in ordered if statement.rank not in _SPEED_ONLY_RANKS]

    claims = [statement for statement in ordered if not statement.is_caveat]
    details = [statement for statement in claims if statement.rank >= Rank.DETAIL]
    if len(details) == len(claims):
        # The details are all that this result has to say.
        return ordered
    essential_count = len(ordered) - len(details)
    room_for_details = max(0, _USUAL_LENGTH - essential_count)
    dropped = details[room_for_details:]
    return [statement for statement in ordered if statement not in dropped]


def joined_names(names: Iterable[str], most: int | None = MOST_NAMED) -> str:
    """Join the distinct names as "a, b and c", or as "a, b and 5 more" if there are more than `most`.

    There has to be at least one name.
    """
    distinct = list(dict.fromkeys(names))
    if most and len(distinct) > most:
        named = distinct[: most - 1]
        distinct = [*named, f"{len(distinct) - len(named):,} more"]
    all_but_last = ", ".join(distinct[:-1])
    last = distinct[-1]
    if all_but_last and last:
        return f"{all_but_last} and {last}"
    return all_but_last or last
