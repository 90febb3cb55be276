"""Under which conditions some figures hold, in one line. A chart is often seen without its report."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.row_names import case_namer
from ovbench.analysis.rows import Row, varies
from ovbench.report.statements import joined_names
from ovbench.schema.text import listed

_MOST_CPUS = 3
_MODES = {"fixed": "fixed length", "eos": "stopping at the end token"}


def setting(analysed: Analysed, shown: Sequence[Row] = ()) -> str:
    """Say what ran where, as far as the rows shown, or all, have that in common."""
    rows = shown or analysed.exported_rows
    facts = [*_model(rows), *_machines(analysed, rows), *_runtimes(analysed, rows)]
    if analysed.selection:
        facts.append(f"only {' and '.join(analysed.selection)}")
    return " · ".join(facts)


def caption(analysed: Analysed, shown: Sequence[Row] = ()) -> str:
    """Give the setting, with the precision, the lengths and every warning."""
    rows = shown or analysed.exported_rows
    facts = [setting(analysed, rows), _precision(rows), _lengths(rows), *_warnings(analysed, rows)]
    return " · ".join(filter(None, facts))


def _distinct(rows: Sequence[Row], key: str) -> list[str]:
    return list(dict.fromkeys(row[key] for row in rows if row[key]))


def _model(rows: Sequence[Row]) -> Iterator[str]:
    for key in ("label", "weights", "device"):
        if not varies(rows, key):
            yield from _distinct(rows, key)
    are_random = [row.case.model.has_random_weights for row in rows]
    if any(are_random):
        yield "random weights" if all(are_random) else "some with random weights"


def _local_hosts(rows: Sequence[Row]) -> set[str]:
    """Our machine and OpenVINO say nothing about a server, or about another tool's rows."""
    return {row["host"] for row in rows if row.runs_in_worker and not row.is_imported}


def _machines(analysed: Analysed, rows: Sequence[Row]) -> Iterator[str]:
    local = _local_hosts(rows)
    hosts = [host for host in analysed.record.hosts.values() if host.name in local]
    if len(hosts) > 1:
        yield f"hosts {listed(host.name for host in hosts)}"
    cpus = dict.fromkeys(host.cpu for host in hosts if host.cpu)
    if len(cpus) <= _MOST_CPUS:
        yield from cpus


def _runtimes(analysed: Analysed, rows: Sequence[Row]) -> Iterator[str]:
    if _local_hosts(rows):
        environments = analysed.record.environments.values()
        versions = dict.fromkeys(environment.versions.get("openvino") for environment in environments)
        models = f" with {_local_models(rows)}" if _is_beside_a_server(rows) else ""
        yield from (f"OpenVINO {version.partition('-')[0]}{models}" for version in versions if version)
    engines = []
    for row in rows:
        if row["server"] not in (None, "plain"):
            engines.append(row["server"] + (f" with {row['model_file']}" if row["model_file"] else ""))
    yield from dict.fromkeys(engines)
    if tools := dict.fromkeys(row["source"] for row in rows if row.is_imported):
        beside = "" if all(row.is_imported for row in rows) else "beside rows "
        yield f"{beside}imported from {' and '.join(tools)}"


def _is_beside_a_server(rows: Sequence[Row]) -> bool:
    return bool(_local_hosts(rows)) and any(row["server"] for row in rows)


def _local_models(rows: Sequence[Row]) -> str:
    models = []
    for row in rows:
        if row.runs_in_worker:
            name = " ".join(filter(None, [row.case.model.name, row["weights"]]))
            models.append(f"{name} on {row['device']}")
    return joined_names(models)


def _precision(rows: Sequence[Row]) -> str:
    facts = []
    for key, noun in (("inference_precision", "arithmetic"), ("kv_precision", "KV cache")):
        if precisions := _distinct(rows, key):
            facts.append(f"{' or '.join(precisions)} {noun}")
    whose = " in OpenVINO" if facts and _is_beside_a_server(rows) else ""
    return ", ".join(facts) + whose


def _lengths(rows: Sequence[Row]) -> str:
    facts: list[str] = []
    for key, direction in (("input_tokens", "in"), ("output_tokens", "out")):
        if counts := [row[key] for row in rows if row[key]]:
            ends = dict.fromkeys(f"{count:,.0f}" for count in (min(counts), max(counts)))
            noun = "" if facts else " tokens"
            facts.append(f"{' to '.join(ends)}{noun} {direction}")
    modes = _distinct(rows, "mode")
    if len(modes) == 1:
        facts.append(_MODES[modes[0]])
    return ", ".join(facts)


def _warnings(analysed: Analysed, rows: Sequence[Row]) -> Iterator[str]:
    """Name each warning or loop of the cases shown, and whom it concerns unless that is all of them."""
    name = case_namer(rows, short=True)
    names = {row.place: name(row) for row in rows}
    places = {row.id: row.place for row in analysed.all_rows}
    concerned: dict[str, list[str]] = defaultdict(list)
    for finding in analysed.findings:
        hit = [places[row_id] for row_id in finding.rows if row_id in places] if finding.rows else names
        for place in hit:
            if finding.severity != "info" and place in names:
                concerned[f"{finding.severity}: {finding.code}"].append(names[place])
    for row in rows:
        if row["answer_loop_period"]:
            concerned["an answer loops"].append(names[row.place])
    for warning, cases in concerned.items():
        yield warning if set(cases) == set(names.values()) else f"{warning} ({joined_names(cases)})"
