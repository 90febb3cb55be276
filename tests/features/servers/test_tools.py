"""Tools, calls, results and thought go to a server as they are, or the prompt is refused."""

import json

import pytest

from ovbench.features.servers.messages import conversation_fields
from ovbench.pipelines.text.conversation import first_question
from ovbench.schema.errors import InputError
from tests.agents import (
    ANSWERED,
    ARGUMENTS,
    ASKED,
    ASKED_AGAIN,
    CALLED,
    ONE_REQUEST,
    RECORDING,
    RESULT,
    TOOL,
    saved_record,
    workload_of,
)
from tests.commands import ovbench_json
from tests.features.servers.asking import backend_at
from tests.features.servers.scripted import OWNERS, Script, serving

pytestmark = pytest.mark.slow


def send(backend, workload):
    prepared = backend.prepare(workload, first_question(workload))
    return prepared, backend.generate(workload, prepared)


@pytest.mark.parametrize("dialect", OWNERS)
def test_one_request_has_the_tools_and_all_messages(tmp_path, dialect):
    with serving(Script(dialect)) as server:
        backend = backend_at(server.url, prefix_cache=True)
        prepared, generation = send(backend, workload_of(tmp_path, ONE_REQUEST))
    body = server.generations[-1]
    assert json.dumps(body["tools"]) == json.dumps([TOOL])
    assert body["messages"] == ONE_REQUEST["messages"]
    has_tokenizer = dialect in ("llama-server", "vllm")
    assert len(prepared.token_ids) == (generation.input_tokens if has_tokenizer else 0)


@pytest.mark.parametrize("dialect", OWNERS)
@pytest.mark.parametrize(
    ("dropped", "named"), [("tools", "the tools"), ("tool_calls", "a tool call"), ("tool", "a tool's result")]
)
def test_a_server_that_drops_a_part_is_refused(tmp_path, dialect, dropped, named):
    script = Script(dialect, template_drops=(dropped,))
    with serving(script) as server, pytest.raises(InputError, match=f"drops {named}"):
        send(backend_at(server.url), workload_of(tmp_path, ONE_REQUEST))


@pytest.mark.parametrize("dialect", ["llama-server", "plain"])
def test_raw_is_refused_and_depth_keeps_the_tools(tmp_path, dialect):
    with serving(Script(dialect)) as server:
        backend = backend_at(server.url)
        with pytest.raises(InputError, match="no place for the tools"):
            send(backend, workload_of(tmp_path, ONE_REQUEST, raw=True))
        _, plain = send(backend, workload_of(tmp_path, ONE_REQUEST))
        _, deep = send(backend, workload_of(tmp_path, ONE_REQUEST, depth=[40]))
    assert deep.input_tokens == plain.input_tokens + 40


def test_the_number_that_defeats_the_cache_comes_before_the_tools_too(tmp_path):
    function = {"parameters": TOOL["function"]["parameters"], "name": "tide", "description": "Tides."}
    with serving(Script("plain")) as server:
        _, generation = send(
            backend_at(server.url), workload_of(tmp_path, {"prompt": "a", "tools": [function]})
        )
    number = generation.exchange.prompt_prefix
    body = server.generations[-1]
    sent = list(body["tools"][0]["function"].items())
    assert sent == [
        ("name", "tide"),
        ("description", f"{number}Tides."),
        ("parameters", function["parameters"]),
    ]
    assert body["messages"][0]["content"] == f"{number}a"


@pytest.mark.parametrize(("dialect", "is_forced"), [("llama-server", False), ("vllm", True)])
def test_llama_server_is_not_forced_past_a_call_since_it_would_crash(tmp_path, dialect, is_forced):
    with serving(Script(dialect)) as server:
        _, generation = send(backend_at(server.url), workload_of(tmp_path, ONE_REQUEST, mode="fixed"))
    assert server.generations[-1]["ignore_eos"] is is_forced
    assert generation.exchange.length_forced_by == ("ignore_eos" if is_forced else "none")


def test_ollama_gets_its_own_form(tmp_path):
    messages = first_question(workload_of(tmp_path, [ASKED, CALLED, RESULT | {"name": "tide"}]))
    _, called, result = conversation_fields("ollama", messages, None)["messages"]
    assert called["tool_calls"][0]["function"]["arguments"] == ARGUMENTS
    assert result == RESULT | {"tool_name": "tide"}


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("llama-server", ["reasoning_content"]),
        ("vllm", ["reasoning", "reasoning_content"]),
        ("ollama", ["thinking"]),
        ("plain", []),
    ],
)
def test_thought_goes_only_to_a_server_that_knows_it(tmp_path, kind, names):
    messages = first_question(workload_of(tmp_path, [ASKED, ANSWERED | {"thinking": "Hm."}, ASKED_AGAIN]))
    expected = [ASKED, ANSWERED | dict.fromkeys(names, "Hm."), ASKED_AGAIN]
    assert conversation_fields(kind, messages, None) == {"messages": expected}


def test_a_replay_sends_its_own_history_and_each_repeat_starts_cold(tmp_path):
    options = [
        "--prompts",
        saved_record(tmp_path, RECORDING),
        "--mode",
        "eos",
        "--repeats",
        2,
        "--prefix-cache",
    ]
    with serving(Script("llama-server")) as server:
        ovbench_json("run", server.url, *options, "--out", tmp_path / "out")
    bodies = server.generations[-6:]
    assert [body["messages"] for body in bodies] == [RECORDING["messages"][:end] for end in (1, 3, 5)] * 2
    assert [body["cache_prompt"] for body in bodies] == [False, True, True] * 2


@pytest.mark.parametrize(("prefix_cache", "number_count"), [("off", 6), ("on", 2)])
def test_a_replay_s_turns_share_a_number_only_with_the_prefix_cache(tmp_path, prefix_cache, number_count):
    options = ["--prompts", saved_record(tmp_path, RECORDING), "--mode", "eos", "--repeats", 2]
    with serving(Script("plain")) as server:
        ovbench_json("run", server.url, *options, f"--prefix-cache={prefix_cache}", "--out", tmp_path / "out")
    numbers = {body["messages"][0]["content"][:6] for body in server.generations[-6:]}
    assert len(numbers) == number_count
    assert all(number.isdigit() for number in numbers)


def test_a_load_test_sends_the_tools(tmp_path):
    options = ["--prompts", saved_record(tmp_path, ONE_REQUEST), "--concurrency", 2, "--requests", 4]
    with serving(Script("vllm")) as server:
        ovbench_json("load", server.url, *options, "--max-new-tokens", 4, "--out", tmp_path / "out")
    assert len(server.generations) >= 4
    for body in server.generations:
        assert (body["tools"], body["messages"]) == ([TOOL], ONE_REQUEST["messages"])
