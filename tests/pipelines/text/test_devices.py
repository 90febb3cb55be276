"""What the emulated devices cannot show: what PagedAttention on a GPU, or a real driver, would be asked."""

from types import SimpleNamespace

import numpy as np
import openvino_genai
import pytest

from ovbench.devices import resolve_device
from ovbench.features.devices import probe
from ovbench.pipelines.genai import loading as openvino_devices
from ovbench.pipelines.text.llm import GenAIBackend
from ovbench.pipelines.text.prompting import check_length
from ovbench.pipelines.text.sizing import attention_candidates
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.description import Description
from ovbench.schema.errors import InputError
from ovbench.schema.machine import Device
from tests.builders import case, workload

ONE_GPU = [Device(name=name) for name in ("CPU", "GPU", "NPU")]
TWO_GPUS = [Device(name=name) for name in ("CPU", "GPU.0", "GPU.1")]
DEMAND = Demand(
    shapes=[Shape(input_tokens=1100, new_tokens=200), Shape(batch=2, input_tokens=30, new_tokens=34)]
)


@pytest.mark.parametrize(
    ("typed", "devices", "name"),
    [
        ("cpu", ONE_GPU, "CPU"),
        ("Npu", ONE_GPU, "NPU"),
        ("gpu.0", ONE_GPU, "GPU"),
        ("gpu", TWO_GPUS, "GPU.0"),
        ("gpu.1", TWO_GPUS, "GPU.1"),
        ("auto", ONE_GPU, "AUTO"),
        ("hetero:gpu, gpu.1", TWO_GPUS, "HETERO:GPU.0,GPU.1"),
    ],
)
def test_device_names_in_any_case(typed, devices, name):
    assert resolve_device(typed, devices) == name


@pytest.mark.parametrize("typed", ["GPU.2", "TPU", "AUTO:NPU", "NPU", "AUTO:"])
def test_an_unknown_device_lists_the_real_ones(typed):
    with pytest.raises(InputError, match=r"It has CPU, GPU\.0, GPU\.1"):
        resolve_device(typed, TWO_GPUS)


@pytest.fixture
def load(tiny_ir, monkeypatch):
    def load(settings, refused=()):
        calls = []

        def pipeline(path, tokenizer, device, **properties):
            calls.append((device, properties))
            if properties.get("ATTENTION_BACKEND") in refused:
                raise RuntimeError("Exception from src/a.cpp:1:\nno such kernel")
            return SimpleNamespace(get_generation_config=lambda: SimpleNamespace(stop_token_ids={2}))

        monkeypatch.setattr(openvino_genai, "LLMPipeline", pipeline)
        backend = GenAIBackend(settings, tiny_ir)
        backend.load(DEMAND)
        return calls, backend.describe()

    return load


@pytest.mark.parametrize(("device", "blocks"), [("CPU", 42), ("GPU.1", 83), ("AUTO:CPU", 42)])
def test_the_cache_is_sized_in_the_devices_own_blocks_and_never_caches_prefixes(load, device, blocks):
    ((asked, properties),), _ = load(case(device=device))
    scheduler = properties["scheduler_config"]
    assert (asked, properties["ATTENTION_BACKEND"]) == (device, "PA")
    assert (scheduler.num_kv_blocks, scheduler.enable_prefix_caching) == (blocks, False)
    assert scheduler.max_num_batched_tokens > 10**9


def test_auto_may_not_start_on_another_device(load):
    ((_, properties),), _ = load(case(device="AUTO"))
    assert (properties["ENABLE_STARTUP_FALLBACK"], properties["ENABLE_RUNTIME_FALLBACK"]) == (False, False)


def test_under_load_auto_gets_the_cache_that_it_records(tiny_ir, monkeypatch):
    real, blocks = openvino_genai.ContinuousBatchingPipeline, []

    def pipeline(path, tokenizer, scheduler, device, **properties):
        blocks.append(scheduler.num_kv_blocks)
        return real(path, tokenizer, scheduler, device, **properties)

    monkeypatch.setattr(openvino_genai, "ContinuousBatchingPipeline", pipeline)
    backend = GenAIBackend(case(device="AUTO:CPU", properties={"kv_cache_tokens": 640}), tiny_ir)
    assert (backend.submitter(DEMAND).describe().requested["kv_cache_tokens"], blocks) == (640, [20])


def test_npu_limits_that_the_user_set_too_low_are_refused():
    with pytest.raises(InputError, match="needs MAX_PROMPT_LEN=600 on the NPU, but it is set to 512"):
        check_length(case(device="NPU", properties={"MAX_PROMPT_LEN": 512}), workload(), 600)


@pytest.mark.parametrize("settings", [{"properties": {"ATTENTION_BACKEND": "PA"}}, {"prefix_cache": True}])
def test_there_is_no_fall_back_from_what_the_user_asked_for(load, settings):
    with pytest.raises(RuntimeError, match="no such kernel"):
        load(case(**settings), refused=["PA"])


def test_driver_and_memory_are_read_where_the_plugin_gives_them(monkeypatch):
    known = {"FULL_DEVICE_NAME": "An NPU ", "NPU_DRIVER_VERSION": 1234, "NPU_DEVICE_TOTAL_MEM_SIZE": 2**31}

    class Core:
        available_devices = ("NPU",)

        def get_property(self, device, key):
            if key not in known:
                raise RuntimeError("unsupported")
            return known[key]

        def get_versions(self, device):
            return {device: SimpleNamespace(build_number="b1")}

    monkeypatch.setattr(openvino_devices, "core", Core)
    expected = Device(name="NPU", full_name="An NPU", plugin_version="b1", driver="1234", memory_mb=2048)
    assert openvino_devices.list_devices() == [expected]
    assert openvino_devices.memory_in_use_mb("GPU.1") is None
    known["GPU_MEMORY_STATISTICS"] = {"usm_device": 3 * 2**20, "cl_mem": 2**20}
    assert (openvino_devices.memory_in_use_mb("GPU.1"), openvino_devices.memory_in_use_mb("CPU")) == (4, None)


def test_apple_silicon_has_no_paged_attention_to_fall_back_from(monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    assert attention_candidates(case()) == ("SDPA",)


def test_divergence_on_a_gpu_has_the_kv_precision_of_the_timed_run(tiny_ir, monkeypatch):
    backend, asked = GenAIBackend(case(device="GPU"), tiny_ir), []
    timed = Description(backend="genai", effective={"KV_CACHE_PRECISION": "u4"})
    monkeypatch.setattr(backend, "load", lambda _: setattr(backend, "_description", timed))
    monkeypatch.setattr("ovbench.pipelines.text.llm.open_logit_source", lambda case, *_: asked.append(case))
    backend.logit_source()
    assert asked[0].properties == {"KV_CACHE_PRECISION": "u4"}


def test_the_probe_chains_products_until_a_calls_copies_do_not_count(monkeypatch):
    """As on a GPU that takes 1 ms for the copies and 0.1 ms for a product."""
    monkeypatch.setattr(probe, "_matmul_request", lambda *arguments: arguments[-1])
    monkeypatch.setattr(probe, "_shortest_call_s", lambda depth: 0.001 + 0.0001 * depth)
    assert probe._choose_chain_length(np.zeros(1, np.float32), "GPU", {}) == 1024
