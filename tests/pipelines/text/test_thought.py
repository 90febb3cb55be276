"""Thought is told from answer in the same way, whether it comes as text, as tokens or as chunks."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovbench.pipelines.text.thought import Delta, divide_stream, divide_text, divide_tokens

CHAT = "<|im_start|>assistant\n"
HARMONY_THOUGHT = "<|channel|>analysis<|message|>Easy.<|end|><|start|>assistant"
OUTPUTS = [
    (CHAT, "Paris.", "", "Paris."),
    (CHAT, " I think it is Rome", "", " I think it is Rome"),
    (CHAT, "Tags like <think> and </think> mark it.", "", "Tags like <think> and </think> mark it."),
    (CHAT, "<think>\nEasy.\n</think>\n\nParis.", "Easy.", "Paris."),
    (CHAT, "\n<think>Easy.</think>Say </think>.", "Easy.", "Say </think>."),
    (CHAT, "<think>\n\n</think>\n\nParis.", "", "Paris."),
    (CHAT, "<think>\nLet me", "Let me", ""),
    (CHAT, "<think>Easy.</think>\n\n", "Easy.", ""),
    (CHAT + "<think>\n", "Easy.\n</think>\nParis.", "Easy.", "Paris."),
    (CHAT + "<think>\n", '{"city": "Paris"}', '{"city": "Paris"}', ""),
    (CHAT + "<think>\n\n</think>\n\n", "Paris.", "", "Paris."),
    ("Explain <think> tags.\n" + CHAT, "They mark thought.", "", "They mark thought."),
    ("<|turn>model\n", "<|channel>thought\nEasy.<channel|>Paris.", "Easy.", "Paris."),
    ("[/INST]", "[THINK]Easy.[/THINK]Paris.", "Easy.", "Paris."),
    ("<|start|>assistant", HARMONY_THOUGHT + "<|channel|>final<|message|>Paris.", "Easy.", "Paris."),
    ("<|start|>assistant", HARMONY_THOUGHT + "<|channel|>commentary to=f<|message|>{}", "Easy.", "{}"),
    ("<|start|>assistant", HARMONY_THOUGHT + "<|channel|>final", "Easy.", ""),
    ("<|start|>assistant", "<|channel|>analysis<|message|>Let me", "Let me", ""),
    (
        "<|start|>assistant",
        " to=self<|message|>Easy.<|eom|><|start|>assistant to=user<|message|>Hi",
        "Easy.",
        "Hi",
    ),
    ("<|start|>assistant", " to=user<|message|>Paris.", "", "Paris."),
    (CHAT, "to=5 is the default.", "", "to=5 is the default."),
    (CHAT, "Here is my thought process: Easy. Here is my response: Paris.", "Easy.", "Paris."),
    ("<|start|>assistant", "<|channel|>final<|message|>Paris.", "", "Paris."),
]


@pytest.mark.parametrize(("prompt", "text", "thought", "answer"), OUTPUTS)
def test_text_is_divided_at_its_marks(prompt, text, thought, answer):
    division = divide_text(text, prompt)
    assert (division.thought, division.answer) == (thought, answer)
    assert division.answer_start == (len(text) - len(answer) if answer else None)


@given(st.sampled_from(OUTPUTS), st.sets(st.integers(1, 90)))
def test_wherever_tokens_or_chunks_are_cut_the_answer_starts_in_the_piece_with_its_first_letter(known, cuts):
    prompt, text, thought, answer = known
    bounds = sorted({0, len(text)} | {cut for cut in cuts if cut < len(text)})
    pieces = [text[start:stop] for start, stop in itertools.pairwise(bounds)]
    first_piece = None
    if answer:
        first_piece = sum(bound <= len(text) - len(answer) for bound in bounds) - 1
    vocabulary = [*pieces, prompt]

    def decode(ids, special_tokens=False):
        return "".join(vocabulary[token] for token in ids)

    expected = (thought, answer, first_piece)
    assert divide_tokens(range(len(pieces)), [len(pieces)], decode) == expected
    assert divide_stream([Delta("", piece) for piece in pieces], prompt) == expected


def test_a_servers_own_field_is_the_thought_and_white_space_is_no_answer_yet():
    deltas = [Delta("Ea", ""), Delta("sy.", ""), Delta("", "\n\n"), Delta("", "Paris"), Delta("", ".")]
    assert divide_stream(deltas, None) == ("Easy.", "Paris.", 3)
    assert divide_stream(deltas[:3], None) == ("Easy.", "", None)


def test_where_the_prompt_is_unknown_a_closing_mark_shows_that_it_opened_a_thought():
    assert divide_text("Easy.\n</think>\nParis.", None)[:2] == ("Easy.", "Paris.")
    for plain in ("It ends with `</think>`.", "Good question.\nHere is my response: Paris."):
        assert divide_text(plain, None) == ("", plain, 0)
