"""What cannot fit is refused before it is loaded or tokenized, and what fits is not."""

import openvino_genai as genai
import psutil
import pytest

from ovbench.features.load.plan import LoadPlan
from ovbench.features.load.run import execute_load
from ovbench.models.resolve import locate, materialize
from ovbench.pipelines.text.llm import GenAIBackend
from ovbench.pipelines.text.rules import why_memory_is_short
from ovbench.pipelines.text.sizing import memory_needs
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.axes import case_traits
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.case import Case, Message, Speculation
from ovbench.schema.errors import InputError, TooLongError
from ovbench.schema.machine import Device
from ovbench.schema.model import CacheLayout, ModelInfo
from ovbench.schema.plan import parse_plan
from ovbench.schema.progress import Progress
from ovbench.schema.scheduler import Scheduler
from tests.builders import case, workload

GIB = 2**30
# Llama 3 8B: 32 layers of 8 heads of 128, twice.
LLAMA = ModelInfo(
    source="m",
    name="m",
    weights="int8",
    size_bytes=8 * GIB,
    cache_layout=CacheLayout(values_per_token=2**16, head_size=128),
)
# With its spare block, each sequence has 1,024 tokens on a CPU.
DEMAND = Demand(shapes=[Shape(batch=16, input_tokens=900, new_tokens=92)])
DEVICES = [Device(name="CPU"), Device(name="GPU.0", memory_mb=8192), Device(name="GPU.1", memory_mb=12288)]


def info(path):
    return materialize(locate(str(path)), None, Progress()).info


def test_ir_and_gguf_tell_what_a_token_takes(tiny_ir, tiny_gguf):
    values = 2 * 2 * 2 * 16
    assert info(tiny_ir).cache_layout == CacheLayout(values_per_token=values, head_size=16)
    assert info(tiny_gguf).cache_layout == CacheLayout(values_per_token=values, head_size=16, precision="f16")


@pytest.mark.parametrize(
    ("settings", "cache_gib"),
    [
        # A key takes 10 bits with its scales, and a value 8.5.
        ({}, 9.25 / 8),
        ({"properties": {"EXECUTION_MODE_HINT": "ACCURACY"}}, 4),
        ({"properties": {"KV_CACHE_PRECISION": "f16"}}, 2),
        ({"properties": {"KEY_CACHE_PRECISION": "f32", "VALUE_CACHE_PRECISION": "f16"}}, 3),
        ({"prefix_cache": True}, 9.25 / 4),
        ({"properties": {"kv_cache_tokens": 2**17}}, 9.25),
        ({"scheduler_config": Scheduler(cache_size=5)}, 5),
    ],
)
def test_the_cache_follows_the_settings(settings, cache_gib):
    need = memory_needs(Case(label="m", model=LLAMA, **settings), DEMAND)["CPU"]
    assert (need.weights_bytes, need.cache_bytes) == (8 * GIB, cache_gib * GIB)


def test_a_draft_model_counts_on_its_own_device():
    def weights(draft_device):
        guessing = Speculation(tokens=5, draft=LLAMA, draft_device=draft_device)
        needs = memory_needs(Case(label="m", model=LLAMA, speculation=guessing), DEMAND)
        assert all(need.cache_bytes > need.weights_bytes / 16 for need in needs.values())
        return {device: need.weights_bytes / GIB for device, need in needs.items()}

    assert (weights(None), weights("GPU.1")) == ({"CPU": 16}, {"CPU": 8, "GPU.1": 8})


@pytest.mark.parametrize(
    ("device", "available_gib", "fits"),
    [
        # 8 GiB of weights, 1.16 of cache and 0.16 for the runtime. The mapped file need not fit as well.
        ("CPU", 9.35, True),
        ("CPU", 9.3, False),
        ("GPU.0", 64, False),
        ("GPU.1", 4, True),
        ("AUTO", 4, True),
        ("AUTO:CPU", 4, False),
        ("AUTO:GPU.0", 64, False),
        ("HETERO:GPU.0,GPU.1", 4, True),
    ],
)
def test_each_device_is_held_to_its_own_memory(device, available_gib, fits):
    on_device = Case(label="m", model=LLAMA, device=device)
    assert (why_memory_is_short(on_device, DEMAND, DEVICES, available_gib * GIB, "") is None) == fits


@pytest.fixture
def plan(tiny_ir, monkeypatch):
    """On a machine with 256 MiB to spare, so that a check that fails cannot fill the real one."""
    memory = psutil.virtual_memory()._replace(available=2**28)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    usual = {"models": str(tiny_ir), "prompt": ["Hi"], "max_new_tokens": 2000, "mode": "eos", "repeats": 1}
    return lambda **values: parse_plan(usual | values)


def test_a_run_is_refused_with_the_figures(plan, scripted_runtime, tmp_path):
    sizes = "the weights take 3 MiB, the KV cache 1.4 GiB and the runtime with its activations 210 MiB"
    with pytest.raises(InputError, match=f"4,096 sequences of 2,001 tokens, {sizes}, but CPU has 256 MiB of"):
        execute(RunRequest(plan(batch=4096), out=tmp_path / "out", runtime=scripted_runtime))


def test_a_sweep_skips_what_does_not_fit(plan, scripted_runtime, tmp_path):
    results = execute(RunRequest(plan(batch=[2, 4096]), out=tmp_path / "out", runtime=scripted_runtime))
    assert [row["batch"] for row in results.rows] == [2]
    (skipped,) = (finding for finding in results.findings if finding["code"] == "case-skipped")
    assert "4,096 sequences" in skipped["message"]


@pytest.mark.parametrize("values", [{"concurrency": (1, 4096)}, {"kv_cache_tokens": (10**7,)}])
def test_a_load_test_is_refused(plan, values, scripted_runtime, tmp_path):
    with pytest.raises(InputError, match=r"(?s)KV cache 1\.\d GiB.*--kv-cache-tokens"):
        execute_load(RunRequest(plan(), out=tmp_path / "out", runtime=scripted_runtime), LoadPlan(**values))


def test_sdpa_does_not_stand_in_for_a_cache_that_the_runtime_refuses(tiny_ir):
    backend = GenAIBackend(case(), tiny_ir)
    with pytest.raises(RuntimeError, match="more memory than available"):
        backend.load(Demand(shapes=[Shape(batch=4096, input_tokens=10**8, new_tokens=1)]))


@pytest.fixture
def prepare(tiny_ir):
    backend = GenAIBackend(case(context_length=8192), tiny_ir)
    encode, lengths = backend.prompter.encode, []
    backend.prompter.encode = lambda text, **options: lengths.append(len(text)) or encode(text, **options)

    def prepare(text, **settings):
        return backend.prepare(workload(**settings), [Message(role="user", content=text)]).token_ids

    prepare.lengths = lengths
    return prepare


@pytest.mark.parametrize("settings", [{}, {"max_input_tokens": 10**6}])
def test_a_huge_prompt_is_refused_by_its_start(prepare, settings):
    with pytest.raises(TooLongError, match=r"is 15,000,\d+ characters, .* but this model holds 8,192"):
        prepare("word " * 3_000_000, **settings)
    assert prepare.lengths == [131_072]


def test_long_texts_that_fit_are_not_refused(prepare):
    assert len(prepare("#" * 200_000)) < 8000
    assert len(prepare("word " * 40_000, max_input_tokens=100)) == 100
    assert len(prepare("word " * 40_000, input_tokens=100)) == 100


def test_a_plan_takes_all_of_the_schedulers_settings():
    eviction = {"start_size": 32, "recent_size": 64, "max_cache_size": 256, "aggregation_mode": "SUM"}
    settings = {"enable_prefix_caching": True, "cache_eviction_config": eviction}
    plan = parse_plan({"models": "m", "scheduler_config": settings})
    assert (plan.prefix_cache, plan.scheduler_config.evicts) == ((True,), True)
    traits = case_traits(case(scheduler_config=plan.scheduler_config))
    assert traits["cache_eviction_config.max_cache_size"] == 256
    theirs = {name for name in dir(genai.SchedulerConfig) if name[0] != "_"}
    assert theirs - set(Scheduler.model_fields) == {"enable_prefix_caching", "to_string"}
    with pytest.raises(InputError, match="quality is scored with full attention"):
        parse_plan({"models": "m", "scheduler_config": settings, "quality": True})
    with pytest.raises(InputError, match="above start_size plus recent_size"):
        parse_plan(
            {"models": "m", "scheduler_config": {"cache_eviction_config": eviction | {"recent_size": 224}}}
        )
