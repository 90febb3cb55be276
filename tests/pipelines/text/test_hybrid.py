"""A model with linear attention keeps a state for each sequence, beside its KV cache."""

import openvino_genai
import pytest

from ovbench.features.load.plan import LoadPlan
from ovbench.features.load.run import execute_load
from ovbench.models.resolve import locate, materialize
from ovbench.pipelines.text.llm import GenAIBackend
from ovbench.pipelines.text.sizing import memory_needs
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.backend import Demand, Shape, TurnInput
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError
from ovbench.schema.model import Recipe
from ovbench.schema.plan import parse_plan
from ovbench.schema.progress import Progress
from tests.builders import workload
from tests.families import tiny_family

STATE_BYTES = 4 * (128 * 4 + 4 * 16 * 16)


@pytest.fixture(scope="module")
def hybrid(session_cache):
    source = locate(str(tiny_family(session_cache, "qwen3_next")))
    return materialize(source, Recipe(weights="fp32"), Progress())


def loaded(hybrid, shape, **settings):
    backend = GenAIBackend(Case(label="m", model=hybrid.info, **settings), hybrid.path)
    backend.load(Demand(shapes=[shape]))
    return backend


def generate(backend, tokens, batch=1):
    prepared = TurnInput(token_ids=range(100, 100 + tokens), templated=False)
    return backend.generate(workload(mode="fixed", max_new_tokens=3, batch=batch), prepared)


def test_it_reserves_a_state_for_each_sequence_and_one_spare(hybrid, monkeypatch):
    real, asked = openvino_genai.LLMPipeline, []

    def pipeline(*arguments, **properties):
        asked.append(properties["scheduler_config"].max_num_seqs)
        return real(*arguments, **properties)

    monkeypatch.setattr(openvino_genai, "LLMPipeline", pipeline)
    shape = Shape(batch=4, input_tokens=20, new_tokens=3)
    assert generate(loaded(hybrid, shape), 20, batch=4).step_tokens == (4, 4, 4)
    assert asked == [5]
    need = memory_needs(Case(label="m", model=hybrid.info), Demand(shapes=[shape]))["CPU"]
    assert need.cache_bytes == 5 * STATE_BYTES + 4 * 2 * 32 * 128 * 2


def test_a_batch_stays_one_batch_with_a_prefix_cache(hybrid):
    backend = loaded(hybrid, Shape(batch=4, input_tokens=20, new_tokens=3), prefix_cache=True)
    assert generate(backend, 20, batch=4).step_tokens == (4, 4, 4)


@pytest.mark.parametrize(("tokens", "cache"), [(255, "cold"), (256, "warm")])
def test_a_prompt_is_warm_only_from_the_first_checkpoint_on(hybrid, tokens, cache):
    backend = loaded(hybrid, Shape(input_tokens=tokens, new_tokens=3), prefix_cache=True)
    assert [generate(backend, tokens).cache for _ in range(2)] == ["cold", cache]


def test_users_who_all_have_room_do_not_fill_the_cache(hybrid, tmp_path):
    plan = parse_plan({"models": str(hybrid.path), "input_tokens": 40, "max_new_tokens": 3, "mode": "fixed"})
    (row,) = execute_load(RunRequest(plan, out=tmp_path / "out"), LoadPlan(concurrency=(3,), requests=6)).rows
    assert (row["completed"], row["kv_cache_peak_share"]) == (6, 0.75)


def test_short_prompts_are_cold_under_load_too(hybrid, tmp_path):
    values = {"input_tokens": [100, 300], "max_new_tokens": 3, "mode": "fixed", "prefix_cache": True}
    plan = parse_plan({"models": str(hybrid.path), **values})
    results = execute_load(RunRequest(plan, out=tmp_path / "out"), LoadPlan(concurrency=(2,), requests=4))
    assert [(row["completed"], row["cache"]) for row in results.rows] == [(4, "cold"), (4, "warm")]


@pytest.mark.slow
def test_mamba_layers_get_the_prefix_cache_that_they_need_but_no_hit(session_cache, tmp_path):
    values = {"models": tiny_family(session_cache, "granitemoehybrid"), "weights": "fp32", "mode": "fixed"}
    values |= {"input_tokens": 600, "max_new_tokens": 3, "rounds": 1, "repeats": 2}
    (row,) = execute(RunRequest(parse_plan(values), out=tmp_path / "out")).rows
    assert (row["attention"], row["cache"], row["prefix_cache"]) == ("PA", "cold", False)
    with pytest.raises(InputError, match="computes Mamba layers wrongly"):
        execute_load(RunRequest(parse_plan(values), out=tmp_path / "load"), LoadPlan(concurrency=(2,)))
