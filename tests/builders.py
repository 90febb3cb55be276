"""Stored results written by hand, so that every figure is known."""

import math
import random

from ovbench.schema.case import Case, Prompt, Workload
from ovbench.schema.load import Load
from ovbench.schema.machine import Environment, Host
from ovbench.schema.model import ModelInfo
from ovbench.schema.quality import Evaluation
from ovbench.schema.record import RunRecord, Stored
from ovbench.schema.trial import Generation, Output, Trial
from ovbench.store.writer import claim_folder

HOST = Host(
    name="bench-1", os="Linux", architecture="x86_64", cpu="Some CPU", logical_cores=4, memory_mb=8192
)
ENVIRONMENT = Environment(versions={"openvino": "2026.4.1"})


def case(label="m", context_length=None, **settings):
    model = ModelInfo(
        source="org/m", name="m", weights="int8", content_hash="abc", context_length=context_length
    )
    return Case(label=label, model=model, **settings)


def workload(prompt_id="p1", text="Hello", **settings):
    return Workload(prompt=Prompt(id=prompt_id, turns=(text,)), **settings)


def output(ids, end=None, text="text"):
    return Output(
        token_ids=ids,
        token_count=len(ids),
        finish_reason="stop" if end == len(ids) else "length",
        end_token_at=end,
        text=text,
        answer=text,
        tail=text if end and end < len(ids) else None,
    )


def generation(ttft_ms=100.0, step_ms=10.0, ids=tuple(range(20, 28)), end=None, text="text", **fields):
    times = fields.get("step_times_ms") or [ttft_ms + step_ms * step for step in range(len(ids))]
    defaults = {
        "input_tokens": 50,
        "outputs": [output(ids, end, text)],
        "step_times_ms": times,
        "step_tokens": [1] * len(ids),
        "e2e_ms": times[-1] + 1,
    }
    return Generation(**defaults | fields)


def stored(entries, host=HOST, environment=ENVIRONMENT, **record):
    """Each entry is a case, a workload, exam or load, a payload and optionally more fields of the trial."""
    trials = [
        Trial(
            case_id=one.id,
            workload_id=asked.id,
            host_id=host.id,
            environment_id=environment.id,
            payload=payload,
            **{"process_id": one.id, "started_at": "2026-01-01T00:00:00.000+00:00", **dict(*more)},
        )
        for one, asked, payload, *more in entries
    ]
    asked = {
        table: {entry[1].id: entry[1] for entry in entries if isinstance(entry[1], kind)}
        for table, kind in (("workloads", Workload), ("exams", Evaluation), ("loads", Load))
    }
    record = RunRecord(
        started_at="2026-01-01T00:00:00.000+00:00",
        hosts={host.id: host},
        environments={environment.id: environment},
        cases={entry[0].id: entry[0] for entry in entries},
        **{"status": "complete", **asked, **record},
    )
    return Stored(record, tuple(trials))


def on_hosts(entries_by_name):
    """One result from several hosts."""
    parts = [stored(own, HOST.model_copy(update={"name": name})) for name, own in entries_by_name.items()]
    tables = {
        table: {key: value for part in parts for key, value in getattr(part.record, table).items()}
        for table in ("hosts", "cases", "workloads")
    }
    trials = [
        trial.model_copy(update={"process_id": trial.host_id + trial.process_id})
        for part in parts
        for trial in part.trials
    ]
    return Stored(parts[0].record.model_copy(update=tables), tuple(trials))


def save(result, folder):
    with claim_folder(folder, "test") as writer:
        writer.start(result.record)
        for trial in result.trials:
            writer.append(trial)
        writer.update()
    return folder


def timed(one, asked, tok_s=100.0, ttft_ms=100.0, rounds=3, repeats=2, noise=0.01, **fields):
    """Entries for `stored` that scatter by `noise` around the given speeds, the same on every call."""
    chance = random.Random(one.id + asked.id)
    return [
        (
            one,
            asked,
            generation(ttft_ms * scale, 1000 / tok_s * scale, **fields),
            {"round": number, "repeat": repeat, "process_id": f"{one.id}-{number}"},
        )
        for number in range(1, rounds + 1)
        for repeat in range(1, repeats + 1)
        for scale in [math.exp(chance.gauss(0, noise))]
    ]
