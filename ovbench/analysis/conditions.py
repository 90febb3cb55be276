"""How a row was measured, where that is not the usual way. Figures with unlike conditions are kept apart."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ovbench.schema.imported import UNKNOWN

Values = Mapping[str, Any]


def method(row: Values) -> tuple[str, ...]:
    """Empty for our own, unstreamed measurement on the runtime's clock."""
    if (source := row.get("source", "ovbench")) != "ovbench":
        return (f"from {source}",)
    if row.get("clock") == "client":
        return ("client clock",)
    return ("streamed",) if row.get("streamed") else ()


def conditions(row: Values) -> tuple[str, ...]:
    return (*method(row), *(["warm cache"] if row.get("cache") == "warm" else []))


def marked(name: str, marks: Iterable[str]) -> str:
    # An imported case's label names its tool already.
    said = ", ".join(mark for mark in marks if f"({mark.removeprefix('from ')})" not in name)
    return f"{name} ({said})" if name and said else name or said


def case_namer(rows: Iterable[Values], *, short: bool = False) -> Callable[[Values], str]:
    """Names a row's case, with its host if there are several. `short` leaves out a label that all have."""
    places = {(row["host"], row["label"], row["case"]) for row in rows}
    several_labels = len({label for _, label, _ in places}) > 1
    # An imported file names no host, which is worth saying only where it tells two rows apart.
    named = {host for host, _, _ in places if not host.startswith(UNKNOWN)}
    hosts_of = Counter(case for _, _, case in places)

    def name(row: Values) -> str:
        case = str(row["case"])
        if short and not several_labels:
            case = case.removeprefix(row["label"]).strip()
        if hosts_of[row["case"]] > 1 or (len(named) > 1 and row["host"] in named):
            return f"{case} on {row['host']}" if case else str(row["host"])
        return case or "plain"

    return name
