"""What a conclusion is made of. The core and the parts yield statements, and their ranks do the rest."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum, auto

from ovbench.report.subject import MOST_NAMED

_USUAL_LENGTH = 3


class Rank(IntEnum):
    """The order of a conclusion."""

    FAILURE = auto()
    """No case is sound, which comes before any figure."""
    VERDICT = auto()
    """It is the whole answer, so that only caveats stand beside it."""
    RECOMMENDATION = auto()
    """It weighs speed against quality, and so takes the place of what only speaks of speed."""
    ANSWER = auto()
    """It answers the question that an option asked."""
    SPEED = auto()
    LEFT_OUT = auto()
    TRADE = auto()
    OUTPUT = auto()
    BASELINE = auto()
    DETAIL = auto()
    """This and the next are said only where the others leave room."""
    FURTHER_SPEED = auto()
    TRUST = auto()


_ONLY_OF_SPEED = (Rank.SPEED, Rank.TRADE, Rank.FURTHER_SPEED)


@dataclass(frozen=True)
class Statement:
    rank: Rank
    text: str
    is_caveat: bool = False
    """A caveat is never cut."""
    title: str = ""
    """Its short form, for the chart that shows it."""
    question: str = ""
    """What it answers, for the title of the page."""
    code: str | None = None
    """Python to show below the conclusion."""


def chosen(statements: Iterable[Statement]) -> list[Statement]:
    """Put statements in order, and leave out the details that would make a conclusion long."""
    ordered = sorted(statements, key=lambda statement: statement.rank)
    if any(statement.rank == Rank.VERDICT for statement in ordered):
        return [statement for statement in ordered if statement.rank == Rank.VERDICT or statement.is_caveat]
    if any(statement.rank == Rank.RECOMMENDATION for statement in ordered):
        ordered = [statement for statement in ordered if statement.rank not in _ONLY_OF_SPEED]
    claims = [statement for statement in ordered if not statement.is_caveat]
    details = [statement for statement in claims if statement.rank >= Rank.DETAIL]
    if len(details) == len(claims):
        # They are all that this result has to say.
        return ordered
    room = max(0, _USUAL_LENGTH - (len(ordered) - len(details)))
    return [statement for statement in ordered if statement not in details[room:]]


def joined_names(names: Iterable[str], most: int | None = MOST_NAMED) -> str:
    distinct = list(dict.fromkeys(names))
    if most and len(distinct) > most:
        distinct[most - 1 :] = [f"{len(distinct) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(distinct[:-1]), distinct[-1]]))
