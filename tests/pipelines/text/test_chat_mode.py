"""Conversations under SDPA, which must not rest on the calls that GenAI is about to remove."""

import json

import openvino_genai as genai
import pytest

from ovbench.devices import EXACT
from ovbench.pipelines.text.conversation import answer_message, messages_after
from ovbench.schema.case import Formatting, Prompt, Workload
from ovbench.schema.errors import UnavailableError
from tests.commands import ovbench_json
from tests.pipelines.text.test_genai import loaded

TURNS = ("Name a river.", "And {{ another }}? 你好\n", "Why?")
SDPA = {"ATTENTION_BACKEND": "SDPA", **EXACT}
# The tiny model's free text is no UTF-8, and so would not read back as the same tokens in the next turn.
SCHEMA = json.dumps({"enum": ["Nile", "Rhine"]})
TALK = Prompt(id="talk", turns=TURNS, json_schema=SCHEMA)
CONTINUED = ["cold", "warm", "warm"]


def converse(backend, prompt=TALK, **settings):
    """Return the generation of each turn, from a cold start."""
    workload = Workload(prompt=prompt, mode="eos", max_new_tokens=16, **settings)
    backend.forget()
    generations = []
    for _ in prompt.turns:
        answers = [answer_message(generation.outputs[0]) for generation in generations]
        prepared = backend.prepare(workload, messages_after(workload, answers))
        generations.append(backend.generate(workload, prepared))
    return generations


def caches(generations):
    return [generation.cache for generation in generations]


def tokens(generations):
    return [(generation.input_tokens, generation.outputs) for generation in generations]


@pytest.fixture
def without_start_chat(monkeypatch):
    """GenAI as its next major release is announced."""
    monkeypatch.delattr(genai.LLMPipeline, "start_chat")
    monkeypatch.delattr(genai.LLMPipeline, "finish_chat")


@pytest.fixture(scope="module")
def from_ids(check_ir):
    """A backend that is sent all the ids of each turn, and keeps nothing."""
    return loaded(check_ir, properties=SDPA)


@pytest.fixture
def chatting(check_ir):
    return loaded(check_ir, keep_history=True, properties=SDPA)


@pytest.mark.usefixtures("without_start_chat")
@pytest.mark.parametrize("settings", [{}, {"depth": 20, "filler": "Rivers run."}], ids=["plain", "depth"])
def test_later_turns_are_warm_and_each_repeat_starts_cold(chatting, from_ids, settings):
    expected = tokens(converse(from_ids, **settings))
    for _ in range(2):
        generations = converse(chatting, **settings)
        assert caches(generations) == CONTINUED
        assert tokens(generations) == expected


@pytest.mark.usefixtures("without_start_chat")
def test_a_turn_that_does_not_continue_the_state_is_read_whole(chatting, from_ids):
    """This template drops the answers. GenAI by itself would keep the start that the prompts share."""
    questions_only = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    formatting = Formatting(chat_template=questions_only)
    generations = converse(chatting, formatting=formatting)
    assert caches(generations) == ["cold"] * 3
    assert tokens(generations) == tokens(converse(from_ids, formatting=formatting))


def test_the_times_leave_out_the_pipelines_template_and_tokenizer(chatting, monkeypatch):
    calls = []
    generate = genai.LLMPipeline.generate

    def recorded(*arguments):
        calls.append(generate(*arguments))
        return calls[-1]

    monkeypatch.setattr(genai.LLMPipeline, "generate", recorded)
    generation = converse(chatting)[-1]
    metrics = calls[-1].perf_metrics
    encoding_ms = metrics.get_chat_template_duration().mean + metrics.get_tokenization_duration().mean
    assert encoding_ms > 0.01
    assert generation.step_times_ms[0] == pytest.approx(metrics.get_ttft().mean - encoding_ms, abs=0.005)
    assert generation.first_inference_ms <= generation.step_times_ms[0]
    assert generation.step_times_ms[-1] <= generation.e2e_ms


def test_a_cancelled_answer_has_a_step_for_each_token_though_some_were_held_back(chatting):
    long_answer = Prompt(id="talk", turns=TURNS, json_schema=json.dumps({"const": "river " * 20}))
    workload = Workload(prompt=long_answer, mode="eos", max_new_tokens=100, stop_strings=("zebra",))
    prepared = chatting.prepare(workload, messages_after(workload, []))
    generation = chatting.generate(workload, prepared, sink=lambda _: False)
    (output,) = generation.outputs
    assert output.finish_reason == "cancelled"
    assert len(generation.step_times_ms) == sum(generation.step_tokens) == output.token_count


@pytest.mark.filterwarnings("ignore:start_chat:DeprecationWarning")
def test_a_batch_and_a_single_conversation_take_turns_in_one_process(chatting, from_ids):
    for batch, expected_caches in ((2, ["cold"] * 3), (1, CONTINUED), (2, ["cold"] * 3)):
        generations = converse(chatting, batch=batch)
        assert caches(generations) == expected_caches
        assert tokens(generations) == tokens(converse(from_ids, batch=batch))


@pytest.mark.usefixtures("without_start_chat")
def test_without_finish_chat_a_batch_runs_alone_but_not_beside_a_single_conversation(chatting, from_ids):
    assert tokens(converse(chatting, batch=2)) == tokens(converse(from_ids, batch=2))
    with pytest.raises(UnavailableError, match="has no finish_chat"):
        converse(chatting)


@pytest.fixture
def ids_only(chatting, monkeypatch):
    """A backend whose pipeline reads no text as the ids that we made."""
    monkeypatch.setattr("ovbench.pipelines.text.chat_mode.StateReuse._reads_as", lambda *_: False)
    return chatting


@pytest.mark.filterwarnings("ignore:start_chat:DeprecationWarning")
def test_ids_that_no_text_gives_are_continued_too(ids_only, from_ids):
    for _ in range(2):
        generations = converse(ids_only)
        assert caches(generations) == CONTINUED
        assert tokens(generations) == tokens(converse(from_ids))


@pytest.mark.usefixtures("without_start_chat")
def test_without_start_chat_such_ids_fail_and_are_not_timed_cold(ids_only):
    with pytest.raises(UnavailableError, match="has no start_chat"):
        converse(ids_only)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run", "chat", "load", "quality"])
def test_a_worker_calls_nothing_that_is_deprecated(check_ir, tmp_path, monkeypatch, command):
    """Each warning would be an exception in the worker, and so a failed trial and exit code 1."""
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text(json.dumps({"turns": TURNS}) + '\n"Name a lake."', encoding="utf-8")
    options = {
        "run": ["--prompts", prompts, "--attention", "PA,SDPA", "--rounds", 1, "--max-new-tokens", 4],
        "chat": ["--attention", "SDPA", "--max-new-tokens", 4],
        "load": ["--concurrency", 1, "--requests", 2, "--max-new-tokens", 4],
        "quality": ["--attention", "PA,SDPA", "--text", prompts],
    }
    monkeypatch.setenv("PYTHONWARNINGS", "error::DeprecationWarning")
    words = [command, check_ir, *options[command], "--out", tmp_path / "out"]
    rows = ovbench_json(*words, input="Name a river.\nWhy?\n")["rows"]
    assert rows
    assert not any(row.get("failed_trials") for row in rows)
