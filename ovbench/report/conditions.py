"""One line that says under which conditions some figures hold. A chart is often seen without its report.

A row holds the figures of one case (a model with its device and settings) for one workload. It is local if
ovbench ran the model itself, and did not ask a server or import the row from another tool's report.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ovbench.analysis.analysed import Analysed
from ovbench.analysis.row_names import CLIENT_CLOCK, case_namer, timing_marks
from ovbench.analysis.rows import Row, varies
from ovbench.report.statements import joined_names
from ovbench.schema.text import listed

_MOST_CPUS = 3
_MODE_WORDS = {"fixed": "fixed length", "eos": "stopping at the end token"}


def what_ran_where(analysed: Analysed, shown: Sequence[Row] = ()) -> str:
    """Name the model, machines and runtimes of the `shown` rows, or else of all rows."""
    rows = shown or analysed.exported_rows
    facts = [*_model_facts(rows), *_machine_facts(analysed, rows), *_runtime_facts(analysed, rows)]
    if analysed.selection:
        # These are the conditions of --where.
        facts.append(f"only {' and '.join(analysed.selection)}")
    return " · ".join(facts)


def caption(analysed: Analysed, shown: Sequence[Row] = ()) -> str:
    """Return the line for a chart: `what_ran_where`, then the precision, the lengths and every warning."""
    rows = shown or analysed.exported_rows
    facts = [what_ran_where(analysed, rows), _precision(rows), _lengths(rows), *_warnings(analysed, rows)]
    return " · ".join(fact for fact in facts if fact)


def _distinct_values(rows: Sequence[Row], key: str) -> list[str]:
    return list(dict.fromkeys(row[key] for row in rows if row[key]))


def _model_facts(rows: Sequence[Row]) -> Iterator[str]:
    """Yield the label, weight format and device where all rows share them, and whether weights are random."""
    for key in ("label", "weights", "device"):
        if not varies(rows, key):
            yield from _distinct_values(rows, key)
    are_random = [row.case.model.has_random_weights for row in rows]
    if any(are_random):
        yield "random weights" if all(are_random) else "some with random weights"


def _local_hosts(rows: Sequence[Row]) -> set[str]:
    """Return the names of the hosts of local rows.

    The host and the OpenVINO version that we recorded do not describe a server, or another tool's rows.
    """
    return {row["host"] for row in rows if row.runs_in_worker and not row.is_imported}


def _machine_facts(analysed: Analysed, rows: Sequence[Row]) -> Iterator[str]:
    """Yield the names of the local hosts if there are several, and their CPUs if there are few."""
    local_names = _local_hosts(rows)
    hosts = [host for host in analysed.record.hosts.values() if host.name in local_names]
    if len(hosts) > 1:
        yield f"hosts {listed(host.name for host in hosts)}"
    cpus = dict.fromkeys(host.cpu for host in hosts if host.cpu)
    if len(cpus) <= _MOST_CPUS:
        yield from cpus


def _runtime_facts(analysed: Analysed, rows: Sequence[Row]) -> Iterator[str]:
    """Yield what ran the models: versions of OpenVINO, servers, and tools whose reports were imported."""
    if _local_hosts(rows):
        yield from _openvino_versions(analysed, rows)
    yield from _servers(rows)
    yield from _client_clock(rows)
    tools = dict.fromkeys(row["source"] for row in rows if row.is_imported)
    if tools:
        prefix = "" if all(row.is_imported for row in rows) else "beside rows "
        yield f"{prefix}imported from {' and '.join(tools)}"


def _openvino_versions(analysed: Analysed, rows: Sequence[Row]) -> Iterator[str]:
    """Name each version of OpenVINO without its build. Beside a server, also say which models it ran."""
    environments = analysed.record.environments.values()
    versions = dict.fromkeys(environment.versions.get("openvino") for environment in environments)
    models = f" with {_local_models(rows)}" if _mixes_local_and_server(rows) else ""
    for version in versions:
        if version:
            release, _, _ = version.partition("-")
            yield f"OpenVINO {release}{models}"


def _servers(rows: Sequence[Row]) -> list[str]:
    """Name each kind of server with its model file. An unrecognised kind ("plain") is left out."""
    servers = []
    for row in rows:
        if row["server"] in (None, "plain"):
            continue
        if row["model_file"]:
            servers.append(f"{row['server']} with {row['model_file']}")
        else:
            servers.append(row["server"])
    return list(dict.fromkeys(servers))


def _client_clock(rows: Sequence[Row]) -> Iterator[str]:
    """Say that the client's clock timed the rows, or which of the cases it timed."""
    timed_by_client = [row for row in rows if CLIENT_CLOCK in timing_marks(row)]
    if not timed_by_client:
        return
    if len(timed_by_client) == len(rows):
        yield CLIENT_CLOCK
    else:
        case_name = case_namer(rows)
        yield f"{CLIENT_CLOCK} for {joined_names(map(case_name, timed_by_client))}"


def _mixes_local_and_server(rows: Sequence[Row]) -> bool:
    return bool(_local_hosts(rows)) and any(row["server"] for row in rows)


def _local_models(rows: Sequence[Row]) -> str:
    models = []
    for row in rows:
        if row.runs_in_worker:
            words = [word for word in (row.case.model.name, row["weights"]) if word]
            models.append(f"{' '.join(words)} on {row['device']}")
    return joined_names(models)


def _precision(rows: Sequence[Row]) -> str:
    """Return a text such as "f32 arithmetic, u8 KV cache", which is empty where neither is known."""
    facts = []
    for key, noun in (("inference_precision", "arithmetic"), ("kv_precision", "KV cache")):
        if precisions := _distinct_values(rows, key):
            facts.append(f"{' or '.join(precisions)} {noun}")
    # Only a backend that was asked for is news.
    asked_attentions = {row.case.properties.get("ATTENTION_BACKEND") for row in rows}
    if len(asked_attentions) == 1 and (attention := asked_attentions.pop()):
        facts.append(f"{attention} attention")
    text = ", ".join(facts)
    if facts and _mixes_local_and_server(rows):
        text += " in OpenVINO"
    return text


def _lengths(rows: Sequence[Row]) -> str:
    """Return a text such as "32 to 1,024 tokens in, 128 out, fixed length"."""
    facts: list[str] = []
    for key, direction in (("input_tokens", "in"), ("cached_depth", "cached"), ("output_tokens", "out")):
        counts = [row[key] for row in rows if row[key]]
        if not counts:
            continue
        least = f"{min(counts):,.0f}"
        most = f"{max(counts):,.0f}"
        amount = least if least == most else f"{least} to {most}"
        unit = "" if facts else " tokens"
        facts.append(f"{amount}{unit} {direction}")
    modes = _distinct_values(rows, "mode")
    if len(modes) == 1:
        facts.append(_MODE_WORDS[modes[0]])
    return ", ".join(facts)


def _warnings(analysed: Analysed, rows: Sequence[Row]) -> Iterator[str]:
    """Name each error, warning or looping answer, and the cases that it concerns unless it concerns all.

    A finding that names no rows concerns every case.
    """
    case_name = case_namer(rows, short=True)
    # A place is the pair of a host's name and a case's name.
    name_by_place = {row.place: case_name(row) for row in rows}
    place_by_row_id = {row.id: row.place for row in analysed.all_rows}

    cases_by_warning: dict[str, list[str]] = defaultdict(list)
    for finding in analysed.findings:
        if finding.severity == "info":
            continue
        if finding.rows:
            places = [place_by_row_id[row_id] for row_id in finding.rows if row_id in place_by_row_id]
        else:
            places = list(name_by_place)
        for place in places:
            if place in name_by_place:
                cases_by_warning[f"{finding.severity}: {finding.code}"].append(name_by_place[place])
    for row in rows:
        if row["answer_loop_period"]:
            cases_by_warning["an answer loops"].append(name_by_place[row.place])

    all_cases = set(name_by_place.values())
    for warning, cases in cases_by_warning.items():
        if set(cases) == all_cases:
            yield warning
        else:
            yield f"{warning} ({joined_names(cases)})"
