"""Thought and tool calls in a server's stream. Made-up replies give 50 tokens a second from 100 ms on."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovbench.cli.main import main
from ovbench.features.servers.requests import check_supported, request_body
from ovbench.pipelines.text.broken import broken_output
from ovbench.pipelines.text.metrics import generation_figures
from ovbench.pipelines.text.streams import came_in_bursts, estimated_keys
from ovbench.schema.case import Formatting
from ovbench.schema.errors import InputError
from tests.features.servers.asking import ask, backend_at, prepare, workload
from tests.features.servers.llama import llama_server
from tests.features.servers.scripted import Script, serving
from tests.features.servers.test_stream import DONE, SPEEDS, delta, event, from_ollama, ollama_line, read
from tests.gguf_files import cached_gguf

UNSENT = None
THOUGHT = [{"reasoning_content": " hm"}] * 10
ANSWER = [{"content": " yes"}] * 5


def streamed(tokens, finish="stop", *, counts_chunks=False, kind="plain", **usage):
    """Each token is the fields of its delta, or UNSENT. A stop adds an end token."""
    chunks = []
    for index, fields in enumerate(tokens):
        timings = {"predicted_n": index + 1} if counts_chunks else None
        if fields or (counts_chunks and not index):
            chunks.append((100 + 20 * index, event({"choices": [{"delta": fields}], "timings": timings})))
    count = len(tokens) + (finish != "length")
    usage = {"prompt_tokens": 20, "completion_tokens": count} | usage
    totals = {"choices": [], "usage": usage, "timings": {"predicted_n": count} if counts_chunks else None}
    return read(*chunks, (100 + 20 * (count - 1), delta(finish) + event(totals) + DONE), kind=kind)


def figures(generation, *keys):
    values = generation_figures(generation)
    return tuple(values[key] for key in keys)


def contents(*texts):
    return [{"content": text} for text in texts]


def reasoning(tokens):
    return {"completion_tokens_details": {"reasoning_tokens": tokens}}


def call(name=None, arguments="", index=0):
    return {"tool_calls": [{"index": index, "function": {"name": name, "arguments": arguments}}]}


def test_without_thought_the_answer_starts_at_the_first_token():
    generation = streamed(contents(" I", " think", " `</think>`", " ends it"))
    assert figures(generation, "thinking_tokens", "first_answer_ms") == (0, 100)
    assert generation.outputs[0].answer == " I think `</think>` ends it"


@pytest.mark.parametrize(("counts_chunks", "ttft_ms"), [(True, 100), (False, 140)])
def test_swallowed_marks_bend_no_figure(counts_chunks, ttft_ms):
    generation = streamed([UNSENT] * 2 + THOUGHT + [UNSENT] * 3 + ANSWER, counts_chunks=counts_chunks)
    assert figures(generation, "ttft_ms", "thinking_tokens", "first_answer_ms") == (ttft_ms, 15, 400)
    assert figures(generation, "decode_tok_s", "itl_p99_ms", "output_tokens") == (50, 20, 21)
    assert not estimated_keys(generation)


def test_counted_chunks_of_several_tokens_give_exact_speeds_and_no_gaps():
    generation = streamed([*THOUGHT, UNSENT, UNSENT, *THOUGHT, *ANSWER], counts_chunks=True)
    assert figures(generation, "thinking_tokens", "decode_tok_s", "itl_p50_ms") == (22, 50, None)
    assert not estimated_keys(generation)


def test_uncounted_chunks_of_several_tokens_give_an_estimate():
    tokens = [UNSENT, {"reasoning": " hm hm"}] * 10 + [UNSENT, {"content": " so so"}] * 5
    generation = streamed(tokens, "length")
    assert figures(generation, "thinking_tokens", "first_answer_ms") == (20, 520)
    assert estimated_keys(generation) == {"thinking_tokens", *SPEEDS}
    reported = streamed(tokens, "length", **reasoning(19))
    assert (reported.outputs[0].thinking_tokens, estimated_keys(reported)) == (19, SPEEDS)


def test_tags_in_the_content_are_thought():
    generation = streamed(contents("<th", "ink>", "Hm", "</", "think>", "\n\n", "Yes"))
    output = generation.outputs[0]
    assert (output.thought, output.answer, output.text) == ("Hm", "Yes", "<think>Hm</think>\n\nYes")
    assert figures(generation, "ttft_ms", "thinking_tokens", "first_answer_ms") == (100, 6, 220)


def test_a_thought_and_its_answer_in_one_chunk_are_shared_by_length():
    generation = streamed([*[UNSENT] * 7, {"content": "<think>Hm, so.</think>Answer."}], "length")
    assert (generation.outputs[0].thinking_tokens, generation.outputs[0].answer) == (6, "Answer.")
    assert "thinking_tokens" in estimated_keys(generation)


@pytest.mark.parametrize("tokens", [THOUGHT, contents("<think>", *"abcdefghi"), [UNSENT] * 10])
def test_a_thought_that_used_every_token_has_no_answer(tokens):
    generation = streamed(tokens, "length", **reasoning(0 if any(tokens) else 10))
    assert (generation.outputs[0].is_only_thought, generation.outputs[0].answer) == (True, "")
    assert figures(generation, "thinking_tokens", "first_answer_ms") == (10, None)
    assert figures(generation, "decode_tok_s") == ((50,) if any(tokens) else (None,))


@pytest.mark.parametrize("summary", [[UNSENT] * 2, [{"reasoning": "I looked"}, {"reasoning": " it up."}]])
@pytest.mark.parametrize("usage", [{}, {"completion_tokens": 6, "total_tokens": 66}])
def test_hidden_thought_is_not_taken_for_speed(summary, usage):
    generation = streamed([UNSENT] * 20 + summary + [UNSENT] * 18 + ANSWER, **reasoning(40), **usage)
    assert figures(generation, "decode_tok_s", "total_tok_s", "output_tokens") == (50, 50, 46)
    assert figures(generation, "ttft_ms", "prefill_tok_s") == (None, None)
    assert figures(generation, "thinking_tokens", "first_answer_ms") == (40, 900)
    assert not estimated_keys(generation)


def test_hidden_thought_may_show_only_in_the_total():
    generation = streamed([UNSENT] * 40 + ANSWER, completion_tokens=6, total_tokens=66)
    assert figures(generation, "thinking_tokens", "output_tokens") == (40, 46)
    assert figures(generation, "ttft_ms", "first_answer_ms", "decode_tok_s") == (None, 900, 50)
    cached = streamed(ANSWER, total_tokens=66, prompt_tokens_details={"cached_tokens": 40})
    assert figures(cached, "thinking_tokens", "output_tokens", "ttft_ms") == (0, 6, 100)


@pytest.mark.parametrize(
    ("thought", "completion_tokens", "reported"), [(THOUGHT, 16, 18), ([UNSENT] * 10, 6, 10)]
)
def test_more_thought_than_completion_is_added_only_if_it_is_missing(thought, completion_tokens, reported):
    usage = {"completion_tokens": completion_tokens, "total_tokens": 20 + completion_tokens}
    generation = streamed(thought + ANSWER, **usage, **reasoning(reported))
    assert figures(generation, "thinking_tokens", "output_tokens", "decode_tok_s") == (10, 16, 50)


@pytest.mark.parametrize(
    "fields",
    [
        {"content": "", "reasoning_details": [{"text": " hm"}, {"data": "encrypted"}]},
        {"reasoning_details": [{"summary": " hm"}]},
        {"reasoning": " hm", "reasoning_details": [{"text": " hm"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": " hm"}]}]},
    ],
)
def test_thought_and_content_may_come_as_lists_of_parts(fields):
    generation = streamed([fields] * 10 + ANSWER + contents([{"type": "text", "text": "!"}]))
    assert generation.outputs[0].text == " hm" * 10 + " yes" * 5 + "!"
    assert figures(generation, "ttft_ms", "thinking_tokens", "decode_tok_s") == (100, 10, 50)


def test_after_a_swallowed_empty_thought_the_answer_starts_at_its_first_text():
    generation = streamed([UNSENT] * 4 + ANSWER, counts_chunks=True)
    assert figures(generation, "ttft_ms", "first_answer_ms") == (100, 180)


@pytest.mark.parametrize(("step_ms", "is_buffered"), [(80, False), (0.01, True)])
def test_llama_servers_drafts_give_a_rate_and_explain_their_own_bursts(step_ms, is_buffered):
    chunks = []
    for index in range(41):
        step = (index + 3) // 4
        timings = {"predicted_n": index + 1, "draft_n": 5 * step, "draft_n_accepted": 3 * step}
        chunks.append((100 + step_ms * step, event({"choices": [{"delta": ANSWER[0]}], "timings": timings})))
    totals = event({"usage": {"prompt_tokens": 20, "completion_tokens": 41}})
    generation = read(*chunks, (901, delta("length") + totals + DONE))
    assert figures(generation, "acceptance_rate", "itl_p50_ms") == (0.6, None)
    assert came_in_bursts(generation) == is_buffered
    assert figures(generation, "decode_tok_s") == (None if is_buffered else 50,)


ARGUMENTS = [call(arguments=text) for text in ('{"', "city", '":', ' "', "Paris", '"}')]
WRITTEN = 'weather {"city": "Paris"}'


@pytest.mark.parametrize("is_legacy", [False, True])
def test_a_streamed_call_is_timed_like_text(is_legacy):
    tokens = [call("weather"), *ARGUMENTS]
    if is_legacy:
        tokens = [{"function_call": token["tool_calls"][0]["function"]} for token in tokens]
    generation = streamed(tokens, "tool_calls")
    output = generation.outputs[0]
    assert (output.text, output.answer, output.finish_reason) == (WRITTEN, WRITTEN, "stop")
    assert figures(generation, "ttft_ms", "first_answer_ms", "decode_tok_s", "itl_p99_ms") == (
        100,
        100,
        50,
        20,
    )
    assert (output.thinking_tokens, estimated_keys(generation)) == (0, set())


@pytest.mark.parametrize(("counts_chunks", "ttft_ms"), [(True, 100), (False, 280)])
def test_the_tokens_around_calls_do_not_bend_the_speed(counts_chunks, ttft_ms):
    second = [UNSENT] * 12 + [call("time", index=1), *(call(None, text, 1) for text in "{ }")]
    tokens = [UNSENT] * 9 + [call("weather"), *ARGUMENTS, *second] + [UNSENT] * 3
    generation = streamed(tokens, "tool_calls", counts_chunks=counts_chunks)
    assert generation.outputs[0].answer == WRITTEN + "\ntime { }"
    assert figures(generation, "ttft_ms", "decode_tok_s") == (ttft_ms, 50)


WHOLE = {"tool_calls": [{"function": {"name": "weather", "arguments": {"city": "Paris"}}}]}


@pytest.mark.parametrize("kind", ["plain", "model-server"])
@pytest.mark.parametrize("chunks", [[WHOLE], [call("weather"), call(arguments='{"city": "Paris"}')]])
def test_a_call_that_comes_whole_has_no_speed_and_no_ttft(chunks, kind):
    generation = streamed([UNSENT] * 20 + chunks, "tool_calls", kind=kind)
    assert figures(generation, "ttft_ms", "decode_tok_s", "first_answer_ms") == (None, None, 500)
    assert generation.outputs[0].answer == WRITTEN


def test_ollamas_whole_call_after_a_thought_holds_the_other_tokens():
    thought = [(100 + 20 * index, ollama_line(message={"thinking": " hm"})) for index in range(10)]
    end = ollama_line(True, done_reason="stop", prompt_eval_count=9, eval_count=30)
    generation = read(*thought, (680, ollama_line(message=WHOLE)), (681, end), kind="ollama")
    assert figures(generation, "ttft_ms", "first_answer_ms", "decode_tok_s") == (100, 680, 50)
    assert (generation.outputs[0].thinking_tokens, generation.outputs[0].answer) == (10, WRITTEN)
    assert estimated_keys(generation) == {"thinking_tokens", *SPEEDS}
    both = from_ollama([{"content": "Sure."}, WHOLE, WHOLE], end).outputs[0]
    assert (both.answer, both.thinking_tokens) == (f"Sure.\n{WRITTEN}\n{WRITTEN}", 0)


def test_parallel_calls_may_take_turns():
    parts = [call(None, text, index) for text in ('{"', "a", '":', "1", "}") for index in (0, 1)]
    generation = streamed([call("weather"), call("time", index=1), *parts], "tool_calls")
    output = generation.outputs[0]
    assert output.text == output.answer == 'weather {"a":1}\ntime {"a":1}'
    assert figures(generation, "ttft_ms", "decode_tok_s", "itl_p99_ms") == (100, 50, 20)


@pytest.mark.parametrize("finish", ["length", "stop"])
@pytest.mark.parametrize("sent", [ANSWER * 2, ANSWER * 2 + [UNSENT] * 30 + [WHOLE]])
@pytest.mark.parametrize("dropped", [3, 100])
def test_a_call_that_the_server_dropped_is_not_taken_for_speed(sent, dropped, finish):
    generation = streamed(sent + [UNSENT] * dropped, finish)
    assert figures(generation, "ttft_ms", "decode_tok_s") == (100, 50)
    assert estimated_keys(generation) == SPEEDS


def test_a_dropped_call_is_neither_thought_nor_an_answer():
    generation = streamed([UNSENT] * 2 + THOUGHT + [UNSENT] * 30, "length")
    assert figures(generation, "decode_tok_s", "thinking_tokens", "first_answer_ms") == (50, 12, None)
    assert "no text for 30 tokens" in broken_output(generation.outputs[0])


@pytest.mark.parametrize("finish", ["length", "stop"])
def test_counted_tokens_without_any_text_are_broken_and_not_timed(finish):
    generation = streamed([UNSENT] * 30, finish)
    assert figures(generation, "ttft_ms", "first_answer_ms", "decode_tok_s") == (None, None, None)
    assert broken_output(generation.outputs[0])


TOKENS = [UNSENT, THOUGHT[0], *contents("a", "\n", "<think>", "</think>"), call("f"), call(None, "{"), WHOLE]


@given(
    st.lists(st.sampled_from(TOKENS), min_size=1, max_size=12),
    st.sampled_from(["stop", "length"]),
    st.sampled_from(["plain", "model-server"]),
    st.booleans(),
    st.sampled_from([0, 0, 1, 5, 40]),
)
def test_any_stream_gives_figures_that_fit_together(tokens, finish, kind, counts_chunks, reported):
    generation = streamed(tokens, finish, counts_chunks=counts_chunks, kind=kind, **reasoning(reported))
    output = generation.outputs[0]
    assert 0 <= output.thinking_tokens <= output.token_count
    assert sum(generation.step_tokens) + generation.exchange.hidden_tokens <= output.token_count
    assert not (output.is_only_thought and output.answer.strip())
    ttft_ms, first_answer_ms = figures(generation, "ttft_ms", "first_answer_ms")
    if ttft_ms and first_answer_ms:
        assert ttft_ms <= first_answer_ms


@pytest.mark.parametrize("dialect", ["plain", "llama-server", "vllm", "model-server"])
def test_a_raw_prompt_may_open_the_thought(dialect):
    asked = {"question": "Well? <think>", "formatting": Formatting(raw=True)}
    with serving(Script(dialect, answer="Let me see.|</think>|Paris it is, of course.")) as server:
        backend = backend_at(server.url)
        whole = ask(backend, **asked).outputs[0]
        cut = ask(backend, **asked, max_new_tokens=2).outputs[0]
    assert (whole.thought, whole.answer) == ("Let me see.", "Paris it is, of course.")
    assert (cut.thought, cut.is_only_thought) == ("Let me", True)


def test_a_closing_mark_alone_shows_a_thought_that_an_unseen_template_opened():
    with serving(Script(answer="Let me see.|</think>|Paris.")) as server:
        output = ask(backend_at(server.url)).outputs[0]
    assert (output.thought, output.answer, output.thinking_tokens) == ("Let me see.", "Paris.", 4)


@pytest.mark.parametrize("mode", ["eos", "fixed"])
def test_vllms_ids_show_marks_that_are_special_tokens(mode):
    script = Script(
        "vllm", answer="[THINK]|Let me see.|[/THINK]|Paris.", special_tokens=("[THINK]", "[/THINK]")
    )
    with serving(script) as server:
        generation = ask(backend_at(server.url), mode=mode)
    output = generation.outputs[0]
    assert (output.thought, output.answer, output.thinking_tokens) == ("Let me see.", "Paris.", 5)
    assert generation.exchange.first_answer_ms == generation.step_times_ms[5]


def test_a_forced_tail_is_no_answer_to_a_thought_that_ended():
    with serving(Script("vllm", answer="<think>|Hm|<end>|</think>|Paris.")) as server:
        output = ask(backend_at(server.url), mode="fixed").outputs[0]
    assert (output.thought, output.answer, output.is_only_thought, output.end_token_at) == ("Hm", "", True, 3)


def test_the_key_is_hidden_in_a_thought(monkeypatch):
    key = "sk-test/0123456789"
    monkeypatch.setenv("OVBENCH_API_KEY", key)
    with serving(Script("vllm", key=key, reasoning=f"It is {key}")) as server:
        for mode in ("eos", "fixed"):
            assert ask(backend_at(server.url), mode=mode).outputs[0].thought == "It is ***"


@pytest.mark.parametrize(("limit", "has_answer"), [(8, False), (30, True)])
def test_a_run_with_hidden_thought_is_measured_and_says_why_it_has_no_ttft(
    limit, has_answer, tmp_path, capsys
):
    words = f"-p Where? --mode eos --max-new-tokens {limit} --rounds 1 --repeats 1 --json".split()
    with serving(Script(reasoning=" hm" * 10, hides_reasoning=True)) as server:
        assert main(["run", server.url, *words, "--out", str(tmp_path / "out")]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert (row["trials"], row["thinking_tokens"], row["ttft_ms"]) == (1, min(limit, 10), None)
    assert (row["first_answer_ms"] is not None) == has_answer
    assert "hides the thought" in row["null_reasons"]["ttft_ms"]


@pytest.mark.parametrize(("kind", "field"), [("plain", "reasoning_effort"), ("ollama", "think")])
def test_reasoning_effort_is_the_one_variable_that_every_server_takes(kind, field):
    with serving(Script()) as server:
        backend = backend_at(server.url)
        asked = workload(formatting=Formatting(variables={"reasoning_effort": "low"}))
        prepared = prepare(backend, asked)
        served = backend.describe().server.model_copy(update={"kind": kind})
    check_supported(served, asked)
    body = request_body(served, asked, prepared, {})
    assert (body[field], "chat_template_kwargs" in body) == ("low", False)
    with pytest.raises(InputError, match="other than reasoning_effort"):
        check_supported(served, workload(formatting=Formatting(variables={"tone": "dry"})))
    with pytest.raises(InputError, match="--thinking"):
        check_supported(served, workload(formatting=asked.formatting, thinking=False))


TURNS = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n@{{ message.content }}<|im_end|>\n{% endfor %}"
)
REPLY = "{% if add_generation_prompt %}<|im_start|>assistant\n@{% endif %}"
# llama-server parses a thought only if the template writes an earlier one back.
WRITTEN_BACK = "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"


@pytest.mark.parametrize("is_parsed", [True, False])
def test_a_real_llama_servers_thought_is_counted_exactly(is_parsed, smol_hf, tmp_path):
    if is_parsed:
        template = TURNS.replace("@", WRITTEN_BACK) + REPLY.replace("@", "")
    else:
        template = TURNS.replace("@", "") + REPLY.replace("@", "<think>")
    (tmp_path / "template.jinja").write_text(template, encoding="utf-8")
    opening = "<think>" if is_parsed else ""
    grammar = f'root ::= "{opening}It is in France.</think>7"'
    options = ["--jinja", "--chat-template-file", tmp_path / "template.jinja", "--grammar", grammar]
    with llama_server(cached_gguf(smol_hf, "smol", "F16"), *options) as url:
        generation = ask(backend_at(url), max_new_tokens=40)
        cut = ask(backend_at(url), max_new_tokens=8).outputs[0]
    output = generation.outputs[0]
    assert (output.thought, output.answer) == ("It is in France.", "7")
    assert ("</think>" in output.text) != is_parsed
    # The answer is one token, and the end token follows.
    assert output.thinking_tokens == output.token_count - 2
    assert generation.step_tokens == (1,) * output.token_count
    assert generation.exchange.first_answer_ms == generation.step_times_ms[-2]
    assert (estimated_keys(generation), cut.is_only_thought) == (set(), True)
