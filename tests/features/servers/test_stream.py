"""Replies with made-up times, so that every figure is exact."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovbench.features.servers.connection import ServerError
from ovbench.features.servers.keys import Credentials
from ovbench.features.servers.requests import ServerRequest
from ovbench.features.servers.scoring import pieces_of
from ovbench.features.servers.sizing import characters_for
from ovbench.features.servers.steps import Arrival, steps_of
from ovbench.features.servers.stream import Reply
from ovbench.pipelines.text.metrics import generation_figures
from ovbench.pipelines.text.streams import came_in_bursts, estimated_keys
from ovbench.schema.backend import TurnInput
from tests.features.servers.asking import workload
from tests.features.servers.scripted import END, held_back

DONE = b"data: [DONE]\n\n"
SPEEDS = {"tpot_ms", "decode_tok_s", "total_tok_s"}


def event(value):
    return f"data: {json.dumps(value, ensure_ascii=False)}\n\n".encode()


def delta(finish=None, ids=None, **fields):
    return event({"choices": [{"delta": fields, "finish_reason": finish, "token_ids": ids}]})


def usage(count):
    return event({"choices": [], "usage": {"prompt_tokens": 20, "completion_tokens": count}})


def read(*timed, kind="plain", **settings):
    prepared = TurnInput(token_ids=(), templated=False, text="x" * 40)
    request = ServerRequest(
        "", b"", kind, workload(max_new_tokens=64, **settings), prepared, defeats_cache=True
    )
    reply = Reply(request, Credentials(None))
    for at_ms, data in timed:
        reply.feed(data, at_ms)
    return reply.generation(1000)


def spoken(texts, gap_ms=10, finish="length", count=None):
    chunks = [(100 + gap_ms * index, delta(content=text)) for index, text in enumerate(texts)]
    return read(*chunks, (900, delta(finish) + usage(count or len(texts)) + DONE))


@pytest.mark.parametrize("field", ["content", "reasoning", "reasoning_content", "thinking"])
def test_the_first_token_is_the_first_text_of_either_kind(field):
    generation = read(
        (1, b": ping\n\n" + delta(role="assistant", content="")),
        (2, delta(content=None)),
        (100, delta(**{field: "Hm"})),
        (110, delta(content=" yes")),
        (120, delta("stop")),
        (300, usage(3) + DONE),
    )
    figures, output = generation_figures(generation), generation.outputs[0]
    assert (figures["ttft_ms"], figures["tpot_ms"], figures["itl_p99_ms"]) == (100, 10, 10)
    assert (figures["input_tokens"], figures["output_tokens"], figures["end_token_at"]) == (20, 3, 3)
    assert (output.text, output.answer) == ("Hm yes", "Hm yes" if field == "content" else "yes")
    assert not estimated_keys(generation)


@pytest.mark.parametrize("finish", ["stop", "length"])
def test_a_late_finish_that_brought_no_token_is_not_timed(finish):
    assert generation_figures(spoken("abc", finish=finish))["tpot_ms"] == 10


@pytest.mark.parametrize(
    ("texts", "count", "tpot_ms"), [(["aaaa"] * 3, 12, 2.5), (["a", "bbbb", "cccc"], 9, 2.5)]
)
def test_chunks_of_several_tokens_give_an_estimate_and_no_gaps(texts, count, tpot_ms):
    generation = spoken(texts, count=count)
    figures = generation_figures(generation)
    assert (figures["output_tokens"], figures["tpot_ms"], figures["itl_p50_ms"]) == (count, tpot_ms, None)
    assert estimated_keys(generation) == SPEEDS


def from_model_server(tokens, legacy=False, **settings):
    """The first token at 100 ms, and then 20 a second."""
    *texts, last = held_back(tokens)
    chunks = [
        (100 + 50 * index, delta(content=text or None))
        for index, text in enumerate(texts)
        if text or not (index or legacy)
    ]
    end = delta("stop" if tokens[-1] == END else "length", content=last) + usage(len(tokens)) + DONE
    return read(*chunks, (100 + 50 * len(texts), end), kind="model-server", **settings)


@given(st.lists(st.sampled_from(["a", " longer", "\n", ".\n", END]), min_size=1, max_size=30))
def test_model_servers_held_back_text_does_not_bend_its_figures(tokens):
    generation = from_model_server(["The", *tokens])
    figures = generation_figures(generation)
    assert (figures["ttft_ms"], figures["decode_tok_s"]) == (100, pytest.approx(20))
    assert figures["itl_p99_ms"] in (None, 50)
    assert not estimated_keys(generation)


@pytest.mark.parametrize(
    ("tokens", "ttft_ms", "decode_tok_s"),
    [
        (["One", " two", " three", "\n", "four", " five", END], None, 20),
        (["Yes", "\n", "one", " two", " six", " ten"], None, None),
        (["\n", "One", " two", " three"], 100, 20),
        (["Yes", END], None, None),
        (["Yes"], 100, None),
    ],
)
def test_without_its_mark_model_servers_first_token_is_mostly_unknown(tokens, ttft_ms, decode_tok_s):
    figures = generation_figures(from_model_server(tokens, legacy=True))
    assert (figures["ttft_ms"], figures["decode_tok_s"]) == (ttft_ms, decode_tok_s)
    assert (figures["prefill_tok_s"] is None) == (ttft_ms is None)


def test_model_servers_mark_is_not_trusted_where_stop_strings_delay_it():
    for mode, ttft_ms in (("eos", None), ("fixed", 100)):
        figures = generation_figures(from_model_server(list("abcdef"), mode=mode, stop_strings=("STOP",)))
        assert (figures["ttft_ms"], figures["tpot_ms"]) == (ttft_ms, ttft_ms and 50)


def test_ollama_behind_a_gateway_is_not_taken_for_raw():
    chunk = event({"choices": [{"text": "a"}], "system_fingerprint": "fp_ollama"})
    with pytest.raises(ServerError, match="even a raw prompt"):
        read((100, chunk))


@pytest.mark.parametrize(
    ("line", "words"),
    [(b'{"error":"no memory"}\n', '"no memory"'), (b"<html>\n", "<html>"), (b"", "cut after 1")],
)
def test_ollamas_own_stream_must_be_whole_too(line, words):
    with pytest.raises(ServerError, match=words):
        read((100, b'{"response":"a","done":false}\n'), (110, line), kind="ollama")


def ollama_line(done=False, message=None, **fields):
    return json.dumps({"message": message or {"content": ""}, "done": done, **fields}).encode() + b"\n"


def from_ollama(messages, ending=b""):
    """The first token at 100 ms, and then 50 a second."""
    lines = [(100 + 20 * index, ollama_line(message=message)) for index, message in enumerate(messages)]
    return read(*lines, (100 + 20 * len(messages), ending), kind="ollama")


@pytest.mark.parametrize(
    ("field", "texts", "period"),
    [
        ("content", ["G"] * 31, 1),
        ("content", ["Hello", *["ab"] * 31], 1),
        ("thinking", ["So", "no", *[" no"] * 30], 1),
        ("content", ["\n"] * 30, 1),
        ("content", ["{", *[" ", "\t"] * 15, " "], None),
    ],
)
def test_ollamas_cut_after_a_repeated_token_keeps_the_text_and_the_timing(field, texts, period):
    generation = from_ollama([{field: text} for text in texts])
    figures, output = generation_figures(generation), generation.outputs[0]
    assert (output.finish_reason, output.text, output.end_token_at) == ("repetition", "".join(texts), None)
    assert (figures["ttft_ms"], figures["decode_tok_s"], figures["output_tokens"]) == (100, 50, len(texts))
    assert figures["loop_period"] == period


def test_a_newer_ollamas_error_for_that_cut_keeps_them_too():
    error = b'{"error":"prediction aborted, token repeat limit reached"}\n'
    generation = from_ollama([{"content": "G"}] * 101, error)
    figures, output = generation_figures(generation), generation.outputs[0]
    assert (output.finish_reason, output.text) == ("repetition", "G" * 101)
    assert (figures["decode_tok_s"], figures["output_tokens"]) == (50, 101)
    with pytest.raises(ServerError, match="token repeat limit reached"):
        from_ollama([], error)
    with pytest.raises(ServerError, match="out of memory"):
        from_ollama([{"content": "G"}] * 101, b'{"error":"out of memory"}\n')


def test_fewer_repeats_or_a_last_line_are_no_such_cut():
    with pytest.raises(ServerError, match="cut after 29 chunks"):
        from_ollama([{"content": "G"}] * 29)
    ending = ollama_line(True, done_reason="length", prompt_eval_count=9, eval_count=30)
    assert from_ollama([{"content": "G"}] * 30, ending).outputs[0].finish_reason == "length"
    with pytest.raises(ServerError, match="without an answer") as raised:
        from_ollama([])
    assert "30 tokens in a row that have no text" in raised.value.fix


def test_reasoning_that_ollama_does_not_count_is_counted():
    messages = [{"thinking": " hm"}] * 25 + [{"content": "1"}] * 10
    generation = from_ollama(
        messages, ollama_line(True, done_reason="stop", prompt_eval_count=9, eval_count=11)
    )
    figures = generation_figures(generation)
    assert (figures["output_tokens"], figures["decode_tok_s"], figures["itl_p99_ms"]) == (36, 50, 20)
    assert "output_tokens" in estimated_keys(generation)


@pytest.mark.parametrize(
    ("texts", "reported", "count"),
    [([" word"] * 40, 12, 40), (list("A gateway lets this flow letter by letter."), 9, 9)],
)
def test_more_chunks_than_tokens_are_believed_if_the_text_is_that_long(texts, reported, count):
    generation = spoken(texts, count=reported)
    assert generation.outputs[0].token_count == count
    assert generation.exchange.counts_estimated == (count != reported)


def test_a_special_token_without_text_is_a_step():
    generation = spoken(["a", "", "b", ""])
    assert (generation.step_times_ms, estimated_keys(generation)) == ((100, 110, 120, 130), set())


def test_token_ids_are_kept_only_if_they_are_all_there():
    chunks = ((100, delta(ids=[7], content="")), (110, delta("stop", ids=[8, 2], content="é")))
    whole = read(*chunks, (111, usage(3) + DONE))
    assert (whole.outputs[0].token_ids, whole.step_times_ms, whole.step_tokens) == (
        (7, 8, 2),
        (100, 110),
        (1, 2),
    )
    assert read(*chunks, (111, usage(4) + DONE)).outputs[0].token_ids is None


def test_without_usage_the_counts_are_labelled_and_are_not_the_chunks():
    generation = read((100, delta(content="x" * 20)), (110, delta("stop", content="y" * 20)), (111, DONE))
    assert (generation.input_tokens, generation.outputs[0].token_count) == (10, 10)
    assert estimated_keys(generation) >= {"input_tokens", "output_tokens", "prefill_tok_s", *SPEEDS}


def test_an_answer_that_came_in_one_burst_has_no_speed():
    whole = generation_figures(spoken("abcdefghijk", gap_ms=0.05))
    assert [whole[key] for key in SPEEDS] == [None] * 3
    pairs = [(100 + 20 * (index // 2), delta(content="a")) for index in range(11)]
    assert generation_figures(read(*pairs, (200, delta("length") + usage(11) + DONE)))["tpot_ms"] == 10


def test_a_buffered_stream_has_no_gaps():
    held, free = spoken("abcdefghijk", gap_ms=0.05), spoken("abcdefghijk", gap_ms=1)
    assert (came_in_bursts(held), generation_figures(held)["itl_p50_ms"]) == (True, None)
    assert (came_in_bursts(free), generation_figures(free)["itl_p50_ms"]) == (False, 1)


@pytest.mark.parametrize(
    ("texts", "period"),
    [
        (["Well"] + [" on", " and", " on", ","] * 5, 4),
        ([" over", " and", " over", " aga", "in"] * 4 + [" over", " and", " over", " aga"], 4),
        (list("你好世界" * 4), 4),
        (["The quick brown fox jumps over the lazy dog and runs away"], None),
    ],
)
def test_without_ids_loops_are_found_in_the_words(texts, period):
    assert generation_figures(spoken(texts))["loop_period"] == period


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        (b"", "cut after 1 chunk"),
        (DONE, "cut after 1 chunk"),
        (delta("stop"), "cut after 1 chunk"),
        (delta("stop") + b'data: {"choices": [], "usa', "cut after 1 chunk"),
        (event({"error": {"message": "no memory"}}) + DONE, '"no memory"'),
        (event({"object": "error", "message": "no memory"}), '"no memory"'),
        (b'error: {"code": 500, "message": "no memory"}\n\n', '"no memory"'),
        (b'{"error":"no memory"}', '"no memory"'),
        (b'{\n "error": "no memory"\n}\n' + delta("stop") + DONE, '"no memory"'),
        (b"event: error\ndata: no memory\n\n", '"no memory"'),
        (delta("abort") + usage(1) + DONE, '"abort"'),
        (usage(-1), "not of the protocol"),
        (event({"error": "\x1b[2J"}), r"\x1b"),
    ],
)
def test_a_reply_that_is_not_whole_gives_no_timing(ending, words):
    with pytest.raises(ServerError) as raised:
        read((100, delta(content="a")), (110, ending))
    assert words in raised.value.cause


@given(st.lists(st.text(min_size=1, max_size=4), min_size=1, max_size=6), st.integers(1, 40), st.booleans())
def test_the_text_is_the_same_however_the_bytes_are_cut(texts, size, crlf):
    data = b"".join(delta(content=text) for text in texts) + delta("length") + usage(len(texts)) + DONE
    data = data.replace(b"\n", b"\r\n") if crlf else data
    generation = read(*((start, data[start : start + size]) for start in range(0, len(data), size)))
    assert (generation.outputs[0].text, generation.step_tokens) == ("".join(texts), (1,) * len(texts))


@given(st.lists(st.integers(0, 30), min_size=1, max_size=20).filter(any), st.integers(1, 200), st.booleans())
def test_the_steps_hold_every_token_and_start_at_the_first_text(sizes, count, stopped):
    arrivals = [Arrival(index, size, 0, False) for index, size in enumerate(sizes)] + [
        Arrival(99, 0, 0, True)
    ]
    steps = steps_of(arrivals, count, stopped=stopped)
    assert (sum(steps.tokens), min(steps.tokens) >= 0) == (count, True)
    assert steps.times_ms[0] == next(index for index, size in enumerate(sizes) if size)


@given(st.lists(st.integers(1, 9), min_size=5, max_size=30), st.integers(10, 3000))
def test_a_prompt_is_sized_exactly(word_lengths, wanted):
    starts = [index == 0 for length in word_lengths for index in range(length)]

    def tokens_with(characters):
        whole, rest = divmod(characters, len(starts))
        return 9 + whole * sum(starts) + sum(starts[:rest])

    assert tokens_with(characters_for(wanted, tokens_with, 10)) == wanted


@pytest.mark.parametrize(
    ("text", "tokens", "pieces"),
    [
        ("a cat", ["", "a", " cat"], ["a", " cat"]),
        (" a cat", ["<s>", "a", "cat"], [" a", " cat"]),
        ("a 🦜 b", ["a", " \ufffd", "\ufffd", "\ufffd", " b"], ["a", "", "", " 🦜", " b"]),
        ("a cat", ["a", " dog"], None),
    ],
)
def test_echoed_tokens_are_laid_over_their_text(text, tokens, pieces):
    assert pieces_of(text, tokens) == pieces
