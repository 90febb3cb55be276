"""How rows are named in sentences, tables and charts."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from ovbench.analysis.rows import Row, RowT, varies
from ovbench.schema.text import listed
from ovbench.schema.trial import UNKNOWN


def prompt_in_words(row: Row, key: str = "workload") -> str:
    """Give the row's workload or prompt. One that was made to a length is named by that length."""
    name, length = str(row[key] or ""), row["input_tokens"]
    if length and row["prompt_id"] == f"in{length}":
        return name.replace(row["prompt_id"], f"{length:,} input tokens", 1)
    return name


def method(row: Row) -> tuple[str, ...]:
    """Say how a row was timed. This is empty for our own, unstreamed measurement on the runtime's clock."""
    if row.is_imported:
        return (f"from {row['source']}",)
    if row["clock"] == "client":
        return ("client clock",)
    if row["streamed"]:
        return ("streamed",)
    return ()


def conditions(row: Row) -> tuple[str, ...]:
    """Say what is unusual in how a row was measured. Figures with unlike conditions are kept apart."""
    if row["cache"] == "warm":
        return (*method(row), "warm cache")
    return method(row)


def engine_name(row: Row) -> str:
    if row.is_imported:
        return str(row["source"])
    return "unknown" if row["server"] == "plain" else row["server"] or "OpenVINO"


def marked(name: str, marks: Iterable[str]) -> str:
    # An imported case's label names its tool already.
    said = ", ".join(mark for mark in marks if f"({mark.removeprefix('from ')})" not in name)
    return f"{name} ({said})" if name and said else name or said


def case_namer(rows: Iterable[Row], *, short: bool = False, with_host: bool = True) -> Callable[[Row], str]:
    """Make a function that names a row's case, with its host if there are several.

    `short` leaves out a label that all the rows have.
    """
    places = {(row["host"], row["label"], row["case"]) for row in rows}
    several_labels = len({label for _, label, _ in places}) > 1
    # An imported file names no host, which is worth saying only where it tells two rows apart.
    named_hosts = {host for host, _, _ in places if not host.startswith(UNKNOWN)}
    hosts_of = Counter(case for _, _, case in places)

    def name(row: Row) -> str:
        case = str(row["case"])
        if short and not several_labels:
            case = case.removeprefix(row["label"]).strip()
        needs_host = hosts_of[row["case"]] > 1 or (len(named_hosts) > 1 and row["host"] in named_hosts)
        if with_host and needs_host:
            return f"{case} on {row['host']}" if case else str(row["host"])
        return case or "plain"

    return name


def naming(rows: Sequence[RowT], detail: Callable[[RowT], str] | None = None) -> str:
    """List the rows by their workloads, and by their cases where those differ."""
    several_cases = varies(rows, "case") or varies(rows, "host")
    full_name = case_namer(rows)
    short_name = case_namer(rows, short=True)
    distinct: dict[tuple[str, str, str], RowT] = {}
    for row in rows:
        distinct.setdefault((row["workload"], *row.place), row)
    names: list[str] = []
    for row in distinct.values():
        name = f'"{row["workload"]}"'
        if several_cases:
            # A label that all have is said once.
            name += f" on {short_name(row) if names else full_name(row)}"
        if detail:
            name += f" ({detail(row)})"
        names.append(name)
    return listed(names)


def some_are_warned(warnings: Iterable[object]) -> bool:
    """Tell whether a mark on the warned rows would tell them from others."""
    return len(set(map(bool, warnings))) > 1


def in_mode(mode: str | None) -> str:
    """Say in which mode a row ran. Only a language model has modes."""
    return f" in {mode} mode" if mode else ""
