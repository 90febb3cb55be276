"""What is sent to each kind of server, and what is made of its faults."""

import os

import pytest

from ovbench.pipelines.text.protocols import Span
from ovbench.schema.address import parse_address
from ovbench.schema.backend import Demand
from ovbench.schema.case import Formatting, Sampling
from ovbench.schema.errors import InputError, OvbenchError, TooLongError, UnavailableError
from tests.features.servers.asking import ask, backend_at
from tests.features.servers.llama import free_port
from tests.features.servers.scripted import OWNERS, WORDS, RefusedError, Script, log_prob, serving, split

KEY = "sk-test/0123456789"


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OVBENCH_API_KEY")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("dialect", "base", "forcing", "varied"),
    [
        ("llama-server", "/v1", "masked_eos", False),
        ("vllm", "/v1", "ignore_eos", False),
        ("model-server", "/v3", "ignore_eos", True),
        ("plain", "/v1", "none", True),
    ],
)
def test_each_server_is_recognised_and_asked_in_its_own_way(dialect, base, forcing, varied):
    with serving(Script(dialect)) as server:
        backend = backend_at(server.url)
        fixed, again = ask(backend, mode="fixed"), ask(backend)
        assert server.requests[-1].path == f"{base}/chat/completions"
        raw = ask(backend, formatting=Formatting(raw=True))
        assert server.requests[-1].path == f"{base}/completions"
    assert backend.describe().server.kind == dialect
    assert (fixed.exchange.length_forced_by, fixed.cache, again.cache) == (forcing, "cold", "cold")
    prefixes = [each.exchange.prompt_prefix or "" for each in (fixed, again, raw)]
    sent = [body.get("prompt") or body["messages"][0]["content"] for body in server.generations]
    assert sent == [prefix + "Where is the Louvre?" for prefix in prefixes]
    assert len(set(prefixes)) == (3 if varied else 1)
    assert fixed.outputs[0].token_count == (7 if dialect == "plain" else 16)
    assert again.outputs[0].answer == raw.outputs[0].answer == server.script.answer
    assert (again.templated, raw.templated, again.clock) == (True, False, "client")
    assert all(body["temperature"] == 0 and body["top_p"] == 1 for body in server.generations)
    if dialect == "vllm":
        assert len({body["cache_salt"] for body in server.generations}) == 3


@pytest.mark.parametrize("dialect", OWNERS)
def test_a_prompt_has_the_length_that_was_asked_for(dialect):
    with serving(Script(dialect, ttft_ms=0, gap_ms=0)) as server:
        backend = backend_at(server.url)
        assert ask(backend, input_tokens=77).input_tokens == 77
        assert isinstance(server.generations[-1].get("prompt"), list) == (dialect in ("llama-server", "vllm"))
        assert ask(backend, depth=40, filler="some more words").input_tokens == ask(backend).input_tokens + 40
        with pytest.raises(InputError, match="leaves no room"):
            ask(backend, input_tokens=2)


def test_the_clock_does_not_start_late_or_stop_at_the_role():
    with serving(Script("vllm", ttft_ms=60, gap_ms=10, reasoning="Let me see.")) as server:
        generation = ask(backend_at(server.url), max_new_tokens=5)
    assert all(at_ms >= 60 + 10 * index for index, at_ms in enumerate(generation.step_times_ms))
    assert (generation.outputs[0].text, generation.outputs[0].answer) == ("Let me see.Paris is", "Paris is")


def test_a_conversation_keeps_the_cache_until_it_is_forgotten():
    with serving(Script("llama-server")) as server:
        backend = backend_at(server.url)
        backend.load(Demand(shapes=(), keep_history=True))
        states = [ask(backend).cache, ask(backend).cache]
        backend.forget()
        assert [*states, ask(backend).cache] == ["cold", "warm", "cold"]


def test_sampling_is_spelled_as_each_server_reads_it():
    sampling = Sampling(temperature=0.7, repetition_penalty=1.2, seed=5)
    for dialect, expected in {
        "llama-server": {"repeat_penalty": 1.2, "repeat_last_n": 4096, "top_k": 0, "seed": 5},
        "model-server": {"repetition_penalty": 1.2, "top_k": -1, "seed": 5},
    }.items():
        with serving(Script(dialect)) as server:
            ask(backend_at(server.url), sampling=sampling)
        assert server.generations[0].items() >= expected.items()


@pytest.mark.parametrize(
    ("dialect", "settings", "error", "words"),
    [
        ("plain", {"sampling": Sampling(repetition_penalty=1.2)}, InputError, "no --repetition-penalty"),
        ("model-server", {"stop_tokens": ("2",)}, InputError, "no --stop-token"),
        ("vllm", {"batch": 2}, InputError, "one sequence at a time"),
        ("vllm", {"formatting": Formatting(chat_template="x")}, InputError, "its own chat template"),
        ("llama-server", {"max_new_tokens": 4090}, TooLongError, "holds 4,096"),
    ],
)
def test_what_a_server_would_ignore_is_refused_unsent(dialect, settings, error, words):
    with serving(Script(dialect)) as server, pytest.raises(error, match=words):
        ask(backend_at(server.url), **settings)
    assert not server.generations


def test_a_model_is_chosen_by_the_fragment():
    with serving(Script(models=("org/one", "two"))) as server:
        with pytest.raises(InputError, match=r"several models. It has org/one, two"):
            backend_at(server.url)
        with pytest.raises(InputError, match='no model "three"'):
            backend_at(f"{server.url}#three")
        ask(backend_at(f"{server.url}/v1/chat/completions#org/one"))
    assert server.generations[0]["model"] == "org/one"


@pytest.mark.parametrize(
    ("dialect", "fault", "words"),
    [
        *((dialect, "error", f'"{WORDS}"') for dialect in OWNERS),
        ("llama-server", "old-error", f'"{WORDS}"'),
        ("plain", "cut", "was cut"),
        ("plain", "ended-early", "cut after 2 chunks"),
        ("plain", "garbage", "<html>"),
        ("plain", "flood", "far more"),
        ("plain", "429", f'429: "{WORDS}"'),
        ("model-server", "500", f'500: "{WORDS}"'),
        ("plain", "redirect", "No redirect is followed"),
    ],
)
def test_a_fault_is_told_in_the_servers_words_and_not_retried(dialect, fault, words):
    with serving(Script(dialect, fault=fault)) as server:
        backend = backend_at(server.url)
        with pytest.raises(OvbenchError, match=words) as raised:
            ask(backend)
        assert (raised.value.exit_code, len(server.generations)) == (1, 1)
        assert server.requests[-1].path.endswith("/completions")
        server.script.fault = ""
        assert ask(backend).outputs[0].token_count == 7


def test_a_cancelled_answer_keeps_its_text():
    with serving(Script("vllm")) as server:
        output = ask(backend_at(server.url), sink=lambda piece: piece != " is").outputs[0]
    assert (output.finish_reason, output.text, output.token_count) == ("cancelled", "Paris is", 2)


def test_the_key_is_sent_and_never_repeated(monkeypatch):
    with serving(Script(key=KEY, answer=f"It is {KEY}")) as server:
        with pytest.raises(OvbenchError, match=r"401.*\nPut its API key into OVBENCH_API_KEY"):
            backend_at(server.url)
        monkeypatch.setenv("OVBENCH_API_KEY", "wrong")
        with pytest.raises(OvbenchError, match=r'key: Bearer \*\*\*"\nCheck the key in OVBENCH_API_KEY\.'):
            backend_at(server.url)
        monkeypatch.setenv(f"OVBENCH_API_KEY_127_0_0_1_{parse_address(server.url).port}", KEY + "\n")
        backend = backend_at(server.url)
        assert ask(backend).outputs[0].text == "It is ***"
        server.script.fault = "error"
        with pytest.raises(OvbenchError, match=r'over for \*\*\*"'):
            ask(backend)


@pytest.mark.parametrize("key", ["a", "test", "password", KEY, 'with "quotes" and \\'])
def test_a_key_of_any_length_is_in_no_error_and_alters_no_answer(key, monkeypatch):
    answer = "This is a test of a password, at last."
    monkeypatch.setenv("OVBENCH_API_KEY", key)
    with serving(Script(key=key, answer=f"{answer} Bearer {'|'.join(key)}")) as server:
        backend, pieces = backend_at(server.url), []
        output = ask(backend, sink=lambda piece: not pieces.append(piece), max_new_tokens=64).outputs[0]
        assert output.text == output.answer == "".join(pieces) == f"{answer} Bearer ***"
        server.script.fault = "error"
        with pytest.raises(OvbenchError, match=rf'"{WORDS} for \*\*\*"'):
            ask(backend)
        server.script.key = "another"
        with pytest.raises(OvbenchError, match=r'"incorrect API key: Bearer \*\*\*"'):
            ask(backend)


@pytest.fixture
def through(monkeypatch):
    """Sets the one proxy that every request goes to."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return lambda address: monkeypatch.setenv("http_proxy", address)


def test_a_proxy_that_repeats_its_login_is_not_quoted_with_it(through):
    async def refuse(request, *_):
        raise RefusedError(407, f"alice:hunter@2 is wrong in {request.headers['proxy-authorization']}")

    with serving() as proxy:
        proxy._serve = refuse
        through(proxy.url.replace("//", "//alice:hunter%402@"))
        with pytest.raises(OvbenchError, match=r'407: "\*\*\*:\*\*\* is wrong in Basic \*\*\*"'):
            backend_at("http://served.invalid")


@pytest.mark.parametrize("login", ["ftp://alice:hunter2", "http://alice:hunter/2"])
def test_a_proxy_that_cannot_be_used_is_refused_and_not_repeated(login, through):
    through(f"{login}@127.0.0.1:{free_port()}")
    with pytest.raises(InputError, match="HTTP_PROXY") as raised:
        backend_at("http://served.invalid")
    assert "alice" not in str(raised.value)
    assert "hunter" not in str(raised.value)


def test_a_local_server_gets_neither_another_services_key_nor_a_proxy(monkeypatch):
    with serving() as server, serving() as proxy:
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        monkeypatch.setenv(f"OVBENCH_API_KEY_127_0_0_1_{free_port()}", KEY)
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        ask(backend_at(server.url))
    assert not proxy.requests
    assert not any("authorization" in request.headers for request in server.requests)


@pytest.mark.parametrize(
    "typed",
    ["http://", "http://:80", "http://a:port", "http://[::1", "http://u:hunter2@a", "http://a?key=hunter2"],
)
def test_a_bad_address_is_refused_and_not_repeated(typed):
    with pytest.raises(InputError) as raised:
        parse_address(typed)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("dialect", ["vllm", "model-server", "plain"])
def test_echoed_log_probabilities_belong_to_their_tokens(dialect):
    text = "a bb ccc dddd " * 200
    with serving(Script(dialect)) as server:
        backend = backend_at(server.url)
        ids = tuple(backend.encode(text))
        assert backend.decode(ids) == text
        scored = backend.scorer().score([Span(ids=ids, scored=len(ids) - 1), Span(ids=ids[1:4], scored=1)])
    assert scored == [tuple(map(log_prob, split(text)[1:])), (log_prob(" dddd"),)]


def test_a_server_that_ignores_echo_is_refused():
    with serving(Script(echo=False)) as server:
        backend = backend_at(server.url)
        with pytest.raises(UnavailableError, match="no log-probabilities"):
            backend.encode("a bb ccc")
        with pytest.raises(UnavailableError, match="whole vocabulary"):
            backend.logit_source()


def test_model_server_is_not_scored_from_what_its_prefix_cache_left_over():
    with serving(Script("model-server", always_caches=True)) as server:
        backend = backend_at(server.url)
        ids = tuple(backend.encode("a bb ccc"))
        with pytest.raises(UnavailableError, match="echoed 1 of 4 tokens") as refusal:
            backend.scorer().score([Span(ids=ids, scored=1)])
    assert "--enable_prefix_caching false" in refusal.value.fix
