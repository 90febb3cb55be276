"""The real LLMPipeline, in this process."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

from ovbench.devices import EXACT
from ovbench.models.inspect import inspect_ir
from ovbench.pipelines.text.llm import GenAIBackend
from ovbench.pipelines.text.metrics import generation_figures
from ovbench.schema.backend import Demand, Shape
from ovbench.schema.case import Case, Formatting, Message, Sampling, Speculation, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.scheduler import Scheduler
from tests.builders import workload
from tests.pipelines.text.test_structured import ASKED

CAPITAL = "What is the capital of France?"


def opened(folder, **settings):
    return GenAIBackend(Case(label="m", model=inspect_ir(folder, "m"), **settings), folder)


def loaded(folder, keep_history=False, tokens=200, **settings):
    backend = opened(folder, **settings)
    backend.load(
        Demand(shapes=[Shape(batch=3, input_tokens=tokens, new_tokens=40)], keep_history=keep_history)
    )
    return backend


def user(text):
    return [Message(role="user", content=text)]


def ask(backend, messages=None, **settings):
    asked = workload(**{"max_new_tokens": 16, **settings})
    return backend.generate(asked, backend.prepare(asked, messages or user(CAPITAL)))


@pytest.fixture(scope="module")
def smol(smol_ir):
    return loaded(smol_ir)


def test_fixed_mode_runs_past_the_end_token_without_changing_the_answer(smol):
    (stopped,), (forced,) = ask(smol, mode="eos").outputs, ask(smol, mode="fixed").outputs
    assert (stopped.text, stopped.finish_reason, stopped.tail) == (
        "The capital of France is Paris.",
        "stop",
        None,
    )
    assert (stopped.token_count, stopped.end_token_at) == (8, 8)
    assert (forced.token_count, forced.end_token_at, forced.finish_reason) == (16, 8, "length")
    assert (forced.token_ids[:8], forced.answer) == (stopped.token_ids, stopped.text)
    assert forced.tail


def test_with_prompt_lookup_an_answer_ends_at_any_of_the_models_end_tokens(tiny_ir, tmp_path):
    first = ask(loaded(tiny_ir), max_new_tokens=1).outputs[0].token_ids[0]
    folder = shutil.copytree(tiny_ir, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, first]}))
    backend = loaded(folder, speculation=Speculation(tokens=5, lookup_ngram=3))
    (output,) = ask(backend, mode="eos").outputs
    demand = Demand(shapes=[Shape(input_tokens=40, new_tokens=4)])
    assert set(backend.submitter(demand).describe().stop_token_ids) == {2, first}
    assert (output.token_ids, output.finish_reason, output.end_token_at) == ((first,), "stop", 1)


def test_an_end_token_at_the_limit_is_a_stop(smol):
    reasons = [ask(smol, max_new_tokens=limit).outputs[0].finish_reason for limit in (7, 8)]
    assert reasons == ["length", "stop"]


@pytest.mark.parametrize("batch", [1, 3])
def test_figures_agree_with_the_runtimes_own_for_the_same_call(smol, monkeypatch, batch):
    real, results = smol._pipeline, []

    class Spy:
        def generate(self, *arguments):
            results.append(real.generate(*arguments))
            return results[-1]

    monkeypatch.setattr(smol, "_pipeline", Spy())
    figures = generation_figures(ask(smol, mode="fixed", batch=batch))
    theirs = results[0].perf_metrics
    assert figures["ttft_ms"] == pytest.approx(theirs.get_ttft().mean, abs=0.001)
    assert figures["tpot_ms"] == pytest.approx(theirs.get_tpot().mean * batch, rel=1e-3)
    assert figures["total_tok_s"] == pytest.approx(theirs.get_throughput().mean, rel=1e-3)
    assert figures["ttft_ms"] + 15 * figures["tpot_ms"] <= figures["e2e_ms"]


@pytest.mark.parametrize(
    "stop", [{"stop_tokens": [" is"]}, {"stop_tokens": ["314"]}, {"stop_strings": ["nce i"]}]
)
@pytest.mark.parametrize(("mode", "length"), [("eos", 5), ("fixed", 16)])
def test_extra_stops_end_the_answer(smol, stop, mode, length):
    (output,) = ask(smol, mode=mode, **stop).outputs
    assert (output.answer, output.end_token_at, output.token_count) == ("The capital of France is", 5, length)


def test_sampling_follows_the_seed(smol):
    texts = [ask(smol, sampling=Sampling(temperature=1.5, seed=seed)).outputs[0].text for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_the_models_sampling_defaults_are_not_inherited(tiny_ir, tmp_path):
    edited = shutil.copytree(tiny_ir, tmp_path / "edited")
    defaults = {"eos_token_id": 2, "do_sample": True, "temperature": 2.0, "repetition_penalty": 3.0}
    (edited / "generation_config.json").write_text(json.dumps(defaults))
    plain = loaded(tiny_ir)
    assert ask(loaded(edited)).outputs == ask(plain).outputs
    assert ask(plain, sampling=Sampling(repetition_penalty=3.0)).outputs != ask(plain).outputs


def test_the_ids_sent_are_the_source_tokenizers(smol, smol_ir):
    source = Tokenizer.from_file(str(smol_ir / "tokenizer.json"))
    text = "Grüße, 世界 🙂"
    messages = [Message(role="system", content="Be brief."), *user(text)]
    rendered = "<|im_start|>system\nBe brief.<|im_end|>\n"
    rendered += f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
    assert list(smol.prepare(workload(), messages).token_ids) == source.encode(rendered).ids
    raw = smol.prepare(workload(formatting=Formatting(raw=True)), user(text))
    assert (list(raw.token_ids), raw.templated) == (source.encode(text).ids, False)


@pytest.mark.parametrize(("count", "raw"), [(31, False), (32, False), (5000, False), (1, True), (77, True)])
def test_a_synthetic_prompt_has_exactly_its_length_and_a_whole_template(smol, count, raw):
    asked = workload(input_tokens=count, formatting=Formatting(raw=raw))
    ids = smol.prepare(asked, user("Rivers run to the sea.")).token_ids
    assert len(ids) == count
    assert smol.decode(ids, special_tokens=True).endswith("<|im_end|>\n<|im_start|>assistant\n") != raw


@pytest.mark.parametrize(
    ("settings", "text", "message"),
    [
        ({"input_tokens": 30}, "Rivers", "the template is 30 tokens"),
        ({"input_tokens": 10**9}, "Rivers", "is 1,000,000,000 tokens and 128 more"),
        ({}, "word " * 200_000, "this model holds 8,192"),
        ({"stop_tokens": ["not one token"]}, "Hi", "is 3 tokens"),
        ({"stop_tokens": ["49152"]}, "Hi", "outside this model's 49,152 tokens"),
        ({"formatting": Formatting(chat_template="{% if %}")}, "Hi", "the chat template failed"),
    ],
    ids=range(6),
)
def test_prepare_refuses(smol, settings, text, message):
    with pytest.raises(InputError, match=message):
        smol.prepare(workload(**settings), user(text))


def test_a_prompt_may_fill_the_context_exactly(smol):
    assert len(smol.prepare(workload(input_tokens=8064), user("Rivers run.")).token_ids) == 8192 - 128
    with pytest.raises(InputError):
        smol.prepare(workload(input_tokens=8065), user("Rivers run."))


def test_effective_settings_come_from_the_compiled_model(tiny_ir):
    ran = loaded(tiny_ir, device="AUTO", threads=1).describe()
    assert (ran.threads, ran.attention, ran.prefix_cache) == (1, "PA", False)
    assert ran.execution_devices
    assert "KV_CACHE_PRECISION" in ran.effective


@pytest.mark.parametrize("attention", ["PA", "SDPA"])
def test_a_later_turn_reuses_history_and_answers_as_a_cold_one(smol_ir, attention):
    backend = loaded(smol_ir, True, properties={"ATTENTION_BACKEND": attention, **EXACT})
    first = ask(backend)
    history = [
        *user(CAPITAL),
        Message(role="assistant", content=first.outputs[0].answer),
        *user("And of Italy?"),
    ]
    second = ask(backend, history)
    backend.forget()
    again = ask(backend, history)
    assert (first.cache, second.cache, again.cache) == ("cold", "warm", "cold")
    assert second.outputs == again.outputs
    assert "Rome" in second.outputs[0].text


def test_a_trial_marked_cold_really_reads_its_prompt(smol_ir):
    """The runtime reports no cache hits. But a hit is about fifty times faster here, far beyond any noise."""

    def ttft_ms(backend):
        return ask(backend, input_tokens=600, max_new_tokens=1).step_times_ms[0]

    caching, plain = loaded(smol_ir, True, tokens=600), loaded(smol_ir, tokens=600)
    ttft_ms(caching)
    hit = min(ttft_ms(caching) for _ in range(3))
    caching.forget()
    ttft_ms(plain)
    assert min(ttft_ms(caching), ttft_ms(plain)) > 5 * hit


@pytest.mark.parametrize(
    ("count", "asked"), [(32, "Explain rain"), (34, "Explain rain, snow"), (31, "Explain")]
)
def test_a_short_made_up_prompt_is_a_request(smol, count, asked):
    prepared = smol.prepare(workload(input_tokens=count), user("For more than a century, rivers ran."))
    assert len(prepared.token_ids) == count
    assert f"<|im_start|>user\n{asked}<|im_end|>" in prepared.made_up


@pytest.mark.parametrize("attention", ["PA", "SDPA"])
def test_a_schema_holds_the_answer_and_its_first_compiling_is_kept(smol_ir, attention):
    backend = loaded(smol_ir, properties={"ATTENTION_BACKEND": attention})
    asked = Workload(prompt=ASKED, max_new_tokens=32)
    first, second = (backend.generate(asked, backend.prepare(asked, user(ASKED.turns[0]))) for _ in range(2))
    assert list(json.loads(second.outputs[0].answer)) == ["name", "age"]
    assert 0 < first.grammar_compile_ms == second.grammar_compile_ms < first.e2e_ms
    plain = ask(backend, user(ASKED.turns[0]))
    assert (plain.outputs[0].answer[:3], plain.grammar_compile_ms) == ("```", None)


def test_cache_eviction_lets_an_output_outgrow_its_cache(smol_ir):
    """Five blocks hold 160 tokens, and the prompt takes 37."""
    eviction = {"start_size": 32, "recent_size": 32, "max_cache_size": 96, "aggregation_mode": "SUM"}
    eviction["kvcrush_config"] = {"budget": 0, "anchor_point_mode": "MEAN"}
    backend = loaded(smol_ir, scheduler_config=Scheduler(num_kv_blocks=5, cache_eviction_config=eviction))
    assert ask(backend, mode="fixed", max_new_tokens=150).outputs[0].token_count == 150


def test_sparse_attention_changes_what_a_long_prompt_gives(smol_ir):
    sparse = {"mode": "XATTENTION", "xattention_threshold": 0.1}
    backends = [
        loaded(smol_ir, tokens=600, scheduler_config=Scheduler(sparse_attention_config=sparse, **switch))
        for switch in ({}, {"use_sparse_attention": False})
    ]
    long = user(f"{CAPITAL} " * 70)
    assert len({ask(backend, long).outputs[0].token_ids for backend in backends}) == 2
