"""Other tools' reports, read as if they were result folders."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from ovbench.features.llm_bench.convert import llm_bench_entries
from ovbench.features.llm_bench.files import csv_runs, json_runs
from ovbench.features.llm_bench.formats import (
    AS_WRITTEN,
    UNSTATED,
    Entry,
    Size,
    assemble,
    check_count,
    known,
    validated,
)
from ovbench.features.llm_bench.log import log_runs
from ovbench.inputs.text import read_user_text
from ovbench.schema.base import content_id
from ovbench.schema.case import Case, Prompt, Scalar, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import TOO_DEEP, TOO_MANY_VALUES, has_too_many_values, is_too_deep
from ovbench.schema.machine import Environment, Host
from ovbench.schema.model import ModelInfo
from ovbench.schema.record import Stored
from ovbench.schema.text import require_whole_characters
from ovbench.schema.trial import UNKNOWN, Imported

_WHAT_IS_READ = (
    "Give a result folder, llm_bench's report (-r or -rj) or log, or the output of `llama-bench -o json`."
)
_NO_SETTINGS = {"model_n_params", "gpu_info", "avg_ns", "stddev_ns", "avg_ts", "stddev_ts"}
_CPU_BACKENDS = {"CPU", "BLAS", "RPC"}


def import_report(path: Path, encoding: str | None = None) -> Stored:
    """llm_bench's CSV, JSON or log, or llama-bench's JSON. The content tells which, not the name."""
    text = read_user_text(path, encoding, drop_colours=True)
    if (runs := csv_runs(text, path)) is not None or (runs := log_runs(text, path)) is not None:
        entries = llm_bench_entries(runs, path)
    elif text.lstrip().startswith(("{", "[")):
        entries = _json_entries(_json_values(text, path), path)
    else:
        raise InputError(
            f"{path} is no benchmark report: it is neither JSON, nor llm_bench's CSV or log.",
            _WHAT_IS_READ,
        )
    if not entries:
        raise InputError(
            f"{path} holds no measurement.",
            f"{AS_WRITTEN} Of llm_bench, the numbered iterations are needed, not only averages.",
        )
    return assemble(entries, content_id(text))


def _json_entries(values: list[Any], path: Path) -> list[Entry]:
    if all(isinstance(value, dict) and "perfdata" in value for value in values):
        runs = [run for value in values for run in json_runs(value, path)]
        check_count(sum(map(len, runs)), path)
        return llm_bench_entries(runs, path)
    if all(isinstance(value, dict) and "n_gen" in value for value in values):
        return _llama_bench_entries(values, path)
    raise InputError(f"{path} is JSON, but not that of llm_bench or llama-bench.", _WHAT_IS_READ)


def _json_values(text: str, path: Path) -> list[Any]:
    """Arrays are spread out. Several values in a row come from `-o jsonl`, or from files that were joined."""
    if has_too_many_values(text):
        raise InputError(f"{path} {TOO_MANY_VALUES}.", _WHAT_IS_READ)
    decoder, values, offset = json.JSONDecoder(), [], 0
    while (offset := json.decoder.WHITESPACE.match(text, offset).end()) < len(text):  # type: ignore[attr-defined]
        try:
            value, offset = decoder.raw_decode(text, offset)
            if is_too_deep(value):
                raise RecursionError
            require_whole_characters(value)
        except RecursionError:
            raise InputError(f"{path} is {TOO_DEEP}.", _WHAT_IS_READ) from None
        except ValueError as error:
            raise InputError(
                f"{path} is damaged JSON: {error}.",
                "Give the whole file as the tool wrote it, without its log. If it was stopped, run it again.",
            ) from None
        values += value if isinstance(value, list) else [value]
    return values


class _Test(BaseModel):
    """All other fields are settings, which change from build to build."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True, protected_namespaces=())

    model_filename: str
    model_type: str = ""
    model_size: Size | None = None
    build_commit: str = ""
    build_number: str = ""
    cpu_info: str = ""
    backends: str = ""
    n_threads: Size | None = None
    n_prompt: Size
    n_gen: Size
    n_depth: Size = 0
    test_time: str = ""
    samples_ns: Annotated[list[Annotated[int, Field(gt=0, lt=2**63)]], Field(fail_fast=True)]


def _llama_bench_entries(values: Sequence[Mapping[str, Any]], path: Path) -> list[Entry]:
    entries: list[Entry] = []
    # A test that stands in the file twice was still measured once.
    for number, value in enumerate({content_id(value): value for value in values}.values(), start=1):
        test = validated(_Test, known(value), f"{path}, test {number}")
        if not test.n_prompt + test.n_gen:
            raise InputError(f"{path}, test {number}: n_prompt and n_gen are both 0.", AS_WRITTEN)
        check_count(len(entries) + len(test.samples_ns), path)
        entries += _entries(test)
    return entries


def _entries(test: _Test) -> Iterator[Entry]:
    lengths = [f"{kind}{count}" for kind, count in (("pp", test.n_prompt), ("tg", test.n_gen)) if count]
    workload = Workload(
        prompt=Prompt(id="+".join(lengths), turns=("",)),
        depth=test.n_depth,
        mode="fixed",
        max_new_tokens=test.n_gen,
    )
    case, build = _case(test), " ".join(filter(None, [test.build_number, test.build_commit]))
    row_values = UNSTATED | {"cache": "warm" if test.n_depth else "cold"}
    for nanoseconds in test.samples_ns:
        yield Entry(
            case=case,
            workload=workload,
            payload=Imported(
                source="llama-bench", figures=_figures(test, nanoseconds / 1e6), row_values=row_values
            ),
            started_at=test.test_time,
            host=Host(name=UNKNOWN, cpu=test.cpu_info or None),
            environment=Environment(versions={"llama.cpp": build} if build else {}),
        )


def _figures(test: _Test, time_ms: float) -> dict[str, float]:
    figures: dict[str, float] = {"input_tokens": test.n_depth + test.n_prompt, "output_tokens": test.n_gen}
    if test.n_prompt and test.n_gen:
        # One time covers both phases, and cannot be split.
        return figures | {"e2e_ms": time_ms}
    if test.n_gen:
        # Every one of its tokens is a decode step: none comes out of a prefill.
        rate = 1000 * test.n_gen / time_ms
        return figures | {"tpot_ms": time_ms / test.n_gen, "decode_tok_s": rate, "total_tok_s": rate}
    # The depth is in the cache before the clock starts, and a warm request has no prefill speed.
    prefill = {} if test.n_depth else {"prefill_tok_s": 1000 * test.n_prompt / time_ms}
    return figures | {"ttft_ms": time_ms, **prefill}


def _case(test: _Test) -> Case:
    settings: dict[str, Scalar] = {
        key: value
        for key, value in (test.model_extra or {}).items()
        if key not in _NO_SETTINGS and isinstance(value, bool | int | str)
    }
    # Such as "llama 256M Q4_K - Medium": the architecture, the size, the weights.
    architecture, _, weights = [*test.model_type.split(maxsplit=2), None, None, None][:3]
    name = PureWindowsPath(test.model_filename).stem
    accelerators = [each for each in re.findall(r"\w+", test.backends) if each.upper() not in _CPU_BACKENDS]
    if accelerators and settings.get("n_gpu_layers") != 0:
        device = ",".join(accelerators)
    else:
        device = "CPU" if test.backends else UNKNOWN
    return Case(
        label=f"{name} (llama-bench)",
        model=ModelInfo(
            source=test.model_filename,
            name=name,
            format="gguf",
            architecture=architecture,
            weights=weights,
            size_bytes=test.model_size,
        ),
        device=device,
        threads=test.n_threads,
        # Two builds in one file are two cases.
        properties=settings | ({"build_commit": test.build_commit} if test.build_commit else {}),
    )
