"""The values that every kind of row has: what it belongs to, and the settings of its case."""

from ovbench.analysis.rows import Row, Values
from ovbench.schema.axes import case_traits
from ovbench.schema.description import Description, Served

# We do not load a server's model, so of our settings only these say anything about it.
_SETTINGS_OF_ANY_MODEL = ("device", "prefix_cache")


def identity_values(row: Row, case_name: str, source: str = "ovbench") -> Values:
    """Return the values that every row begins with. `source` is the tool that measured it."""
    return {
        "id": row.id,
        "kind": row.kind,
        "source": source,
        "host": row.host.name,
        "case": case_name,
    }


def case_settings(row: Row) -> Values:
    """Return each setting of the row's case as it was asked for, or else as the runtime chose it."""
    case = row.case
    # The runtime has reported nothing where the model did not load, or another tool measured the row.
    reported = row.description or Description(backend="")
    server = reported.server
    asked = _asked_settings(row)
    return {
        "label": case.label,
        "model": case.model.source,
        **asked,
        "weights": server.weights if server else case.model.weights,
        "execution_device": ",".join(reported.execution_devices) or None,
        "threads": case.threads or reported.threads,
        "attention": reported.attention or asked["attention"],
        "kv_precision": asked["kv_precision"] or reported.effective_value("KV_CACHE_PRECISION"),
        "inference_precision": reported.effective.get("INFERENCE_PRECISION_HINT"),
        "size_mb": case.size_mb,
        "properties": case.properties,
        **_server_values(server),
    }


def _asked_settings(row: Row) -> Values:
    """Return the case's value on each sweep axis. Raw OpenVINO properties are left to "properties".

    For a server's model, which does not run in our worker, most of the values are None.
    """
    traits = case_traits(row.case)
    asked = {key: value for key, value in traits.items() if key not in row.case.properties}
    if not row.runs_in_worker:
        for key in asked:
            if key not in _SETTINGS_OF_ANY_MODEL:
                asked[key] = None
    return asked


def _server_values(server: Served | None) -> Values:
    if not server:
        return dict.fromkeys(("server", "server_version", "served_model", "model_file"))
    return {
        "server": server.kind,
        "server_version": server.version,
        "served_model": server.model.name,
        "model_file": server.model_file,
    }
