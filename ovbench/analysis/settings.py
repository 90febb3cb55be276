"""The values that every kind of row has: whose it is, and the settings of its case."""

from ovbench.analysis.rows import Row, Values
from ovbench.schema.axes import case_traits
from ovbench.schema.description import Description

# A server is not loaded by us, so our other settings say nothing about it.
_ASKED_OF_ANY_MODEL = ("device", "prefix_cache")


def identity_values(row: Row, case_name: str, source: str = "ovbench") -> Values:
    return {"id": row.id, "kind": row.kind, "source": source, "host": row.host.name, "case": case_name}


def case_settings(row: Row) -> Values:
    """Give each setting as it was asked for. What was left to the runtime is given as it chose."""
    case = row.case
    ran = row.description or Description(backend="")
    asked = {key: value for key, value in case_traits(case).items() if key not in case.properties}
    if not row.runs_in_worker:
        asked = dict.fromkeys(asked) | {key: asked[key] for key in _ASKED_OF_ANY_MODEL}
    return {
        "label": case.label,
        "model": case.model.source,
        **asked,
        "weights": ran.server.weights if ran.server else case.model.weights,
        "execution_device": ",".join(ran.execution_devices) or None,
        "threads": case.threads or ran.threads,
        "attention": ran.attention or asked["attention"],
        "kv_precision": asked["kv_precision"] or ran.used("KV_CACHE_PRECISION"),
        "inference_precision": ran.effective.get("INFERENCE_PRECISION_HINT"),
        "size_mb": case.model.size_mb,
        "properties": case.properties,
        "server": ran.server.kind if ran.server else None,
        "server_version": ran.server.version if ran.server else None,
        "served_model": ran.server.model.name if ran.server else None,
        "model_file": ran.server.model_file if ran.server else None,
    }
