"""Convert the JSON output of llama.cpp's llama-bench into entries, one for each timed sample.

llama-bench writes an object for each test. A "pp" test processes `n_prompt` tokens, a "tg" test generates
`n_gen` tokens, and a "pp+tg" test does both. `n_depth` tokens are in the KV cache before the clock starts.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from ovbench.features.llm_bench.checks import AS_WRITTEN, check_count, validated
from ovbench.features.llm_bench.formats import UNSTATED, Entry, Size, without_none
from ovbench.schema.base import content_id
from ovbench.schema.case import Case, Prompt, Scalar, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.machine import Environment, Host
from ovbench.schema.model import ModelInfo
from ovbench.schema.trial import UNKNOWN, Imported

_FIELDS_THAT_ARE_NO_SETTINGS = {"model_n_params", "gpu_info", "avg_ns", "stddev_ns", "avg_ts", "stddev_ts"}
_CPU_BACKENDS = {"CPU", "BLAS", "RPC"}
_Nanoseconds = Annotated[int, Field(gt=0, lt=2**63)]


class _Test(BaseModel):
    """One test of llama-bench. Its settings change from build to build, so they are kept as extra fields."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True, protected_namespaces=())

    model_filename: str
    model_type: str = ""
    """The architecture, the size and the weights, such as "llama 256M Q4_K - Medium"."""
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
    samples_ns: Annotated[list[_Nanoseconds], Field(fail_fast=True)]


def llama_bench_entries(values: Sequence[Mapping[str, Any]], path: Path) -> list[Entry]:
    """Return the entries of all tests, given as parsed JSON. `path` is for error messages."""
    # A test that stands in the file twice was still measured once.
    distinct_values = {content_id(value): value for value in values}
    entries: list[Entry] = []
    for number, value in enumerate(distinct_values.values(), start=1):
        place = f"{path}, test {number}"
        test = validated(_Test, without_none(value), place)
        if test.n_prompt == 0 and test.n_gen == 0:
            raise InputError(f"{place}: n_prompt and n_gen are both 0.", AS_WRITTEN)
        check_count(len(entries) + len(test.samples_ns), path)
        entries += _sample_entries(test)
    return entries


def _sample_entries(test: _Test) -> Iterator[Entry]:
    prompt = Prompt(id=_test_name(test), turns=("",))
    workload = Workload(prompt=prompt, depth=test.n_depth, mode="fixed", max_new_tokens=test.n_gen)
    case = _case(test)
    host = Host(name=UNKNOWN, cpu=test.cpu_info or None)
    build = " ".join(part for part in (test.build_number, test.build_commit) if part)
    versions = {"llama.cpp": build} if build else {}
    row_values = dict(UNSTATED)
    row_values["cache"] = "warm" if test.n_depth else "cold"
    for nanoseconds in test.samples_ns:
        figures = _figures(test, time_ms=nanoseconds / 1e6)
        yield Entry(
            case=case,
            workload=workload,
            payload=Imported(source="llama-bench", figures=figures, row_values=row_values),
            started_at=test.test_time,
            host=host,
            environment=Environment(versions=versions),
        )


def _test_name(test: _Test) -> str:
    """Name a test as llama-bench does: pp512, tg128 or pp512+tg128."""
    phases = []
    if test.n_prompt:
        phases.append(f"pp{test.n_prompt}")
    if test.n_gen:
        phases.append(f"tg{test.n_gen}")
    return "+".join(phases)


def _figures(test: _Test, time_ms: float) -> dict[str, float]:
    """Return the figures that one sample's time gives, by the keys of our metrics."""
    figures: dict[str, float] = {"input_tokens": test.n_depth + test.n_prompt, "output_tokens": test.n_gen}
    if test.n_depth:
        figures["cached_depth"] = test.n_depth
    if test.n_prompt and test.n_gen:
        # One time covers both phases, and cannot be split.
        figures["e2e_ms"] = time_ms
    elif test.n_gen:
        # Every one of its tokens is a decode step: none comes out of a prefill.
        tokens_per_s = 1000 * test.n_gen / time_ms
        figures["tpot_ms"] = time_ms / test.n_gen
        figures["decode_tok_s"] = tokens_per_s
        figures["total_tok_s"] = tokens_per_s
    else:
        figures["ttft_ms"] = time_ms
        figures["prefill_tok_s"] = 1000 * test.n_prompt / time_ms
    return figures


def _case(test: _Test) -> Case:
    settings = _settings(test)
    model = _model(test)
    return Case(
        label=f"{model.name} (llama-bench)",
        model=model,
        device=_device(test.backends, gpu_layers=settings.get("n_gpu_layers")),
        threads=test.n_threads,
        properties=settings,
    )


def _settings(test: _Test) -> dict[str, Scalar]:
    settings: dict[str, Scalar] = {}
    for key, value in (test.model_extra or {}).items():
        if key not in _FIELDS_THAT_ARE_NO_SETTINGS and isinstance(value, bool | int | str):
            settings[key] = value
    if test.build_commit:
        # Two builds in one file are two cases.
        settings["build_commit"] = test.build_commit
    return settings


def _model(test: _Test) -> ModelInfo:
    type_parts = test.model_type.split(maxsplit=2)
    architecture = type_parts[0] if type_parts else None
    weights = type_parts[2] if len(type_parts) == 3 else None
    return ModelInfo(
        source=test.model_filename,
        # PureWindowsPath splits at both kinds of slash, so the file may come from any system.
        name=PureWindowsPath(test.model_filename).stem,
        format="gguf",
        architecture=architecture,
        weights=weights,
        size_bytes=test.model_size,
    )


def _device(backends: str, gpu_layers: Scalar | None) -> str:
    """Name the accelerators among a build's backends, or the CPU if there is none or no layer is on one.

    Return UNKNOWN if the test lists no backends.
    """
    if not backends:
        return UNKNOWN
    accelerators = [name for name in re.findall(r"\w+", backends) if name.upper() not in _CPU_BACKENDS]
    if accelerators and gpu_layers != 0:
        return ",".join(accelerators)
    return "CPU"
