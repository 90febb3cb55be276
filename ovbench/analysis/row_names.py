"""Name rows, their cases and their conditions in sentences, tables and charts.

A "mark" is a few words in brackets after a name, which say what was unusual in a measurement. A row is
"imported" if another tool measured it. A case's name is its model's label and then its settings.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from ovbench.analysis.rows import Row, RowT, varies
from ovbench.schema.text import listed
from ovbench.schema.trial import UNKNOWN

CLIENT_CLOCK = "client clock"
"""The mark of a server's rows. Every server is timed so, so a legend or a caption says it, and no name."""


def prompt_in_words(row: Row, key: str = "workload") -> str:
    """Return the name of the row's workload, or its value under another `key`, such as "prompt_id".

    The id of a synthetic prompt, such as "in512", is spelled out as "512 input tokens".
    """
    name = str(row[key] or "")
    length = row["input_tokens"]
    if length and row["prompt_id"] == f"in{length}":
        return name.replace(row["prompt_id"], f"{length:,} input tokens", 1)
    return name


def timing_marks(row: Row) -> tuple[str, ...]:
    """Return a mark for how a row was timed, or none for our own unstreamed run on the runtime's clock."""
    if row.is_imported:
        return (f"from {row['source']}",)
    if row["clock"] == "client":
        return (CLIENT_CLOCK,)
    if row["streamed"]:
        return ("streamed",)
    return ()


def condition_marks(row: Row) -> tuple[str, ...]:
    """Return marks for what is unusual in how a row was measured. Rows that differ in these stay apart."""
    # A context that was cached on purpose is a point of the depth axis, like the cold one at depth 0.
    if row["cache"] == "warm" and not row["cached_depth"]:
        return (*timing_marks(row), "warm cache")
    return timing_marks(row)


def engine_name(row: Row) -> str:
    """Name what ran the row's model: OpenVINO, a kind of server, or the tool that it was imported from."""
    if row.is_imported:
        return str(row["source"])
    # A "plain" server is one whose software was not recognised.
    if row["server"] == "plain":
        return "unknown"
    return str(row["server"] or "OpenVINO")


def with_marks(name: str, marks: Iterable[str]) -> str:
    """Put marks from `condition_marks` after a name, as in "qwen (streamed, warm cache)"."""
    new_marks = []
    for mark in marks:
        # An imported case's label names its tool already.
        tool = mark.removeprefix("from ")
        if mark != CLIENT_CLOCK and f"({tool})" not in name:
            new_marks.append(mark)
    remark = ", ".join(new_marks)
    if name and remark:
        return f"{name} ({remark})"
    return name or remark


def case_namer(rows: Iterable[Row], *, short: bool = False, with_host: bool = True) -> Callable[[Row], str]:
    """Make a function that names the case of any of these rows, with its host if there are several.

    `short` leaves out a label that all the rows have. If that leaves no name, the case is called "plain".
    """
    distinct_cases = {(row["host"], row["label"], row["case"]) for row in rows}
    labels = set()
    known_hosts = set()
    host_counts: Counter[str] = Counter()
    for host, label, case in distinct_cases:
        labels.add(label)
        host_counts[case] += 1
        # An imported file names no host, which is worth saying only where it tells two rows apart.
        if not host.startswith(UNKNOWN):
            known_hosts.add(host)

    def name_case(row: Row) -> str:
        name = str(row["case"])
        host = str(row["host"])
        if short and len(labels) <= 1:
            name = name.removeprefix(row["label"]).strip()
        ran_on_several_hosts = host_counts[row["case"]] > 1
        is_one_of_several_hosts = len(known_hosts) > 1 and host in known_hosts
        if with_host and (ran_on_several_hosts or is_one_of_several_hosts):
            return f"{name} on {host}" if name else host
        return name or "plain"

    return name_case


def rows_in_words(rows: Sequence[RowT], detail: Callable[[RowT], str] | None = None) -> str:
    """List the rows for a sentence by their workloads, and by their cases where those differ.

    `detail` gives a remark in brackets for each. Rows that differ only in their mode are named once.
    """
    several_cases = varies(rows, "case") or varies(rows, "host")
    # Never the short name, since a label that all these rows have may not be the result's only one.
    case_name = case_namer(rows)
    distinct: dict[tuple[str, str, str], RowT] = {}
    for row in rows:
        distinct.setdefault((row["workload"], *row.place), row)
    names: list[str] = []
    for row in distinct.values():
        name = f'"{row["workload"]}"'
        if several_cases:
            name += f" on {case_name(row)}"
        if detail:
            name += f" ({detail(row)})"
        names.append(name)
    return listed(names)


def some_are_warned(warnings: Iterable[object]) -> bool:
    """Tell whether some rows have warnings and others have none, so that a mark would tell them apart.

    `warnings` has an item for each row, which is empty or false if the row has none.
    """
    states = {bool(row_warnings) for row_warnings in warnings}
    return states == {True, False}


def in_mode(mode: str | None) -> str:
    """Return words such as " in fixed mode", or none without a mode. Only a language model has modes."""
    return f" in {mode} mode" if mode else ""
