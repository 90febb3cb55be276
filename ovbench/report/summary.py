"""The summary that people read, the same on the terminal, in Markdown and on the page."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.intervals import relative_reach
from ovbench.analysis.metrics import METRICS
from ovbench.analysis.rows import Row, group_rows, varies
from ovbench.schema.text import counted, shell_line


@dataclass(frozen=True)
class Column:
    heading: str
    cell: Callable[[Row], str]
    numeric: bool = True


@dataclass(frozen=True)
class Table:
    headings: list[str]
    numeric: list[bool]
    cells: list[list[str]]


def make_table(columns: Sequence[Column], rows: Sequence[Row]) -> Table:
    return Table(
        [column.heading for column in columns],
        [column.numeric for column in columns],
        [[column.cell(row) for column in columns] for row in rows],
    )


def text_column(heading: str, key: str) -> Column:
    return Column(heading, lambda row: str(row[key] or "-"), numeric=False)


def metric_column(heading: str, key: str) -> Column:
    return Column(heading, lambda row: METRICS[key].show(row[key]))


def case_labeller(rows: Sequence[Row]) -> Callable[[Row], str]:
    """Names a row's case, without the label where all have the same one."""
    if varies(rows, "label"):
        return lambda row: str(row["case"])
    return lambda row: str(row["case"]).removeprefix(row["label"]).strip() or "plain"


def timing_table(rows: Sequence[Row]) -> Table:
    several_cases = varies(rows, "case")
    columns = [
        *([text_column("host", "host")] if varies(rows, "host") else []),
        *([Column("case", case_labeller(rows), numeric=False)] if several_cases else []),
        text_column("prompt", "workload"),
        text_column("mode", "mode"),
        metric_column("in", "input_tokens"),
        metric_column("out", "output_tokens"),
        Column("answer ends", _ending),
        Column("TTFT ms", _ttft),
        *_reach_column(rows, "ttft_ms"),
        *([] if several_cases else [metric_column("TPOT ms", "tpot_ms")]),
        metric_column("tok/s", "decode_tok_s"),
        *_reach_column(rows, "decode_tok_s"),
        *_column_if_known(rows, "guesses taken", "acceptance_rate"),
        *_column_if_known(rows, "joules /token", "joules_per_token"),
        *([metric_column("batch tok/s", "total_tok_s")] if any(row["batch"] > 1 for row in rows) else []),
        Column("answer repeats", lambda row: _repetition(row, "answer_")),
    ]
    if any(row["tail_longest_run"] for row in rows):
        columns.append(Column("tail repeats", lambda row: _repetition(row, "tail_")))
    if any(row["warnings"] for row in rows):
        columns.append(Column("!", lambda row: "!" if row["warnings"] else "", numeric=False))
    # The cases of one prompt and mode stand together, since those are what a reader compares.
    return make_table(columns, [row for alike in group_rows(rows, "workload", "mode") for row in alike])


def case_table(rows: Sequence[Row]) -> Table:
    firsts = [next((row for row in own if row.samples), own[0]) for own in group_rows(rows, "host", "case")]
    columns = [
        *([text_column("host", "host")] if varies(rows, "host") else []),
        text_column("case", "case"),
        text_column("weights", "weights"),
        Column("device", _device, numeric=False),
        Column("threads", lambda row: str(row["threads"] or "-")),
        text_column("attention", "attention"),
        metric_column("load s", "load_s"),
        metric_column("first request ms", "first_request_ttft_ms"),
        metric_column("peak MiB", "peak_rss_mb"),
        *_column_if_known(firsts, "device MiB", "gpu_memory_mb"),
    ]
    return make_table(columns, firsts)


def legend(rows: Sequence[Row]) -> str:
    if not rows:
        return "No trial was finished."
    fewest, most = (pick(row["trials"] for row in rows) for pick in (min, max))
    trials = f"{fewest} to {most}" if fewest < most else most
    bases = {row["interval_basis"] for row in rows}
    parts = [
        f"Medians of {trials} trials." if most > 1 else "",
        "No chat template was applied." if not any(row["templated"] is not False for row in rows) else "",
        "±: holds the 95% interval over processes." if "processes" in bases else "",
        "±*: the 95% interval within a single process, which is too narrow; --rounds 3 gives a true one."
        if "single-process" in bases
        else "",
        "Answer ends: at which token the model stopped; what fixed mode forces after it is the tail.",
        "Repeats: share of token 4-grams seen before.",
        "First request: TTFT right after loading, before any warm-up.",
        "!: a warning or error below concerns this row." if any(row["warnings"] for row in rows) else "",
        "Warm: part of the prompt was cached." if any(row["cache"] == "warm" for row in rows) else "",
    ]
    return " ".join(filter(None, parts))


def provenance(analysed: Analysed) -> dict[str, str]:
    """Machine, versions, models and command, by heading."""
    record = analysed.record
    facts = {"Started": record.started_at}
    for host in record.hosts.values():
        cores = counted(host.logical_cores, "logical core") if host.logical_cores else "unknown cores"
        facts[f"Host {host.name}"] = f"{host.cpu}, {cores}, {host.memory_mb / 1024:.0f} GiB, {host.os}"
    for number, environment in enumerate(record.environments.values(), start=1):
        suffix = f" {number}" if len(record.environments) > 1 else ""
        facts[f"Versions{suffix}"] = ", ".join(
            f"{name} {version}" for name, version in environment.versions.items()
        )
        facts[f"Devices{suffix}"] = "; ".join(
            f"{device.name}: {device.full_name}" + (f", driver {device.driver}" if device.driver else "")
            for device in environment.devices
        )
    models = dict.fromkeys(
        f"{model.source}, {model.weights}" + (f", revision {model.revision[:12]}" if model.revision else "")
        for model in (case.model for case in record.cases.values())
    )
    facts["Models"] = "; ".join(models)
    if record.command:
        facts["Command"] = shell_line(record.command)
    return facts


def _column_if_known(rows: Sequence[Row], heading: str, key: str) -> list[Column]:
    return [metric_column(heading, key)] if any(row[key] is not None for row in rows) else []


def _reach_column(rows: Sequence[Row], key: str) -> list[Column]:
    def cell(row: Row) -> str:
        reach = relative_reach(row, key)
        mark = "*" if row["interval_basis"] == "single-process" else ""
        return "-" if reach is None else (f"{reach:.0%}" if reach < 1 else ">99%") + mark

    return [Column("±", cell)] if any(row["interval_basis"] for row in rows) else []


def _device(row: Row) -> str:
    ran_on = row["execution_device"]
    return str(row["device"]) + (f" ({ran_on})" if ran_on and ran_on != row["device"] else "")


def _ending(row: Row) -> str:
    if not row.samples:
        return "FAILED"
    if row["finish_reason"] == "cancelled":
        return "stopped"
    return f"at {row['end_token_at']:,}" if row["end_token_at"] else "not yet"


def _ttft(row: Row) -> str:
    return ("warm " if row["cache"] == "warm" else "") + METRICS["ttft_ms"].show(row["ttft_ms"])


def _repetition(row: Row, part: str) -> str:
    share = METRICS["repeat_4gram"].show(row[f"{part}repeat_4gram"])
    return f"loop {share}" if row[f"{part}loop_period"] else share
