"""A field is sent, or one note names it."""

import pytest

from ovbench.inputs.prompts import load_prompts
from ovbench.schema.case import Message, Prompt
from ovbench.schema.errors import InputError
from tests.inputs.files import prompts_and_notes, saved

BRIEF = (Message(role="system", content="Be brief."),)
ASKED = {"role": "user", "content": "Why?"}


def as_record_and_column(name, value):
    return [{"prompt": "Summarize this.", name: value}, f"prompt,{name}\nSummarize this.,{value}\n"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "The ferry is late.") for name in ("input", "instruction", "text", "Background", "hint")),
        *((name, "And?") for name in ("question", "follow_up", "history", "suffix", "answer", "Größe")),
        *((name, ["x"]) for name in ("stop", "image_url", "video")),
        ("guided_json", {"type": "object"}),
        ("temperature", 0),
        ("enable_thinking", False),
        ("max_length", 50),
    ],
)
def test_a_field_that_is_not_sent_is_named(tmp_path, name, value):
    for content in as_record_and_column(name, value):
        prompts, notes = prompts_and_notes(tmp_path, content)
        assert prompts == (Prompt(id="p1", turns=("Summarize this.",)),)
        assert notes == [f'one field is not used: "{name.lower()}".']


def test_one_note_names_the_fields_of_all_records_and_of_their_messages(tmp_path):
    records = [
        {"prompt": "Why?", "topic": "sky", "empty": "", "options": {"top_k": 1}},
        {"messages": [ASKED | {"name": "ann"}], "topic": "sea", "context": "It rains."},
        {"conversations": [{"from": "human", "value": "Why?", "weight": 0}]},
    ]
    prompts, notes = prompts_and_notes(tmp_path, records)
    assert [prompt.turns for prompt in prompts] == [("Why?",)] * 3
    assert notes == [
        'these fields are not used: "topic", "options", "context", "messages.name", "conversations.weight".'
    ]


def test_a_system_prompt_and_a_length_beside_the_list_are_for_each_prompt(tmp_path):
    own = {"prompt": "b", "max_tokens": 9}
    file = {"prompts": ["a", own], "System Message": "Be brief.", "max_tokens": 5, "id": "set"}
    prompts, notes = prompts_and_notes(tmp_path, file)
    assert prompts == (
        Prompt(id="p1", turns=("a",), history=BRIEF, max_new_tokens=5),
        Prompt(id="p2", turns=("b",), history=BRIEF, max_new_tokens=9),
    )
    assert notes == ['one field is not used: "id".']


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("prompt,context,context\na,b,\n", 'two columns are named "context"'),
        ("question,A,B,C,C\nWhich?,w,x,y,z\n", 'two columns are named "c"'),
        ('{"instruction": "a", "input": "b", "Input": ""}', 'has "input" twice'),
    ],
)
def test_a_field_that_may_be_sent_cannot_come_twice(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        load_prompts(str(saved(tmp_path, content)))


@pytest.mark.parametrize(
    "name", ["System Message", "systemPrompt", "system-instruction", "System (optional)"]
)
def test_a_system_prompt_is_used_under_its_other_names(tmp_path, name):
    for content in as_record_and_column(name, "Be brief."):
        (prompt,) = load_prompts(str(saved(tmp_path, content)))
        assert prompt.history == BRIEF


def test_empty_fields_and_what_the_prompt_holds_already_change_nothing(tmp_path):
    text = "The ferry is late. Is it (a) a boat, or (b) a bus?"
    record = {
        "question_id": "7",
        "prompt": text,
        "input": "",
        "tools": [],
        "max_tokens": None,
        "context": "The ferry is late.",
        "choices": ["a boat", "a bus"],
    }
    assert prompts_and_notes(tmp_path, record) == ((Prompt(id="7", turns=(text,)),), [])
