"""A field that changes the question is used, or refused by its name. Metadata is harmless."""

import json

import pytest

from ovbench.features.quality.inputs import load_choices
from ovbench.inputs.prompts import load_prompts
from ovbench.schema.case import Message, Prompt
from ovbench.schema.errors import InputError

ITEM = {"context": "Question: What is ice?\nAnswer:", "choices": ["frozen water", "sand"], "answer": 0}


def saved(folder, content):
    (folder / "file").write_text(content if isinstance(content, str) else json.dumps(content))
    return folder / "file"


def as_record_and_column(name, value):
    return [{"prompt": "Summarize this.", name: value}, f"prompt,{name}\nSummarize this.,{value}\n"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "The ferry is late.") for name in ("context", "input", "instruction", "passage", "text")),
        *(
            (name, "Ferry")
            for name in ("Context 1", "input_text", "retrieved-contexts", "Context (optional)")
        ),
        *((name, "And?") for name in ("question", "follow_up", "prompt_2", "chat_history", "suffix")),
        *((name, 5) for name in ("max_tokens", "Max New Tokens", "maxOutputTokens", "top_k")),
        *((name, ["x"]) for name in ("stop", "tools", "functions", "images", "image_url", "choices")),
        *((name, {"type": "json"}) for name in ("guided_json", "generation_config", "options")),
        ("temperature", 0),
        ("enable_thinking", False),
    ],
)
def test_what_would_be_left_out_is_refused_by_its_name(tmp_path, name, value):
    for content in as_record_and_column(name, value):
        with pytest.raises(InputError) as refusal:
            load_prompts(str(saved(tmp_path, content)))
        assert f': "{name.lower()}" would' in refusal.value.cause


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"prompts": ["a"], "max_tokens": 5}, '"max_tokens" stands beside "prompts"'),
        ({"prompts": ["a"], "System Message": "b"}, '"system" stands beside "prompts"'),
        ("prompt,context,context\na,b,\n", 'two columns are named "context"'),
        ('{"prompt": "a", "input": "b", "Input": ""}', 'has "input" twice'),
        ({"prompt": "Add 12 and 3.", "input": "2"}, '"input" would'),
        *(
            ({"messages": [{"role": "user", "content": "a", name: "b"}]}, f'"{name}" in message 1 would')
            for name in ("name", "images", "function_call", "reasoning_content", "context", "system")
        ),
    ],
)
def test_so_is_one_elsewhere_in_the_file(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        load_prompts(str(saved(tmp_path, content)))


@pytest.mark.parametrize(
    "name", ["System Message", "systemPrompt", "system-instruction", "System (optional)"]
)
def test_a_system_prompt_is_used_under_its_other_names(tmp_path, name):
    for content in as_record_and_column(name, "Be brief."):
        (prompt,) = load_prompts(str(saved(tmp_path, content)))
        assert prompt.history == (Message(role="system", content="Be brief."),)


def test_metadata_empty_fields_and_what_the_prompt_holds_already_are_harmless(tmp_path):
    text = "The ferry is late. Is it a boat or a bus?"
    record = {
        **dict.fromkeys(("category", "source", "answer", "output", "response", "reference", "name"), "x"),
        **dict.fromkeys(("model", "context_length", "input_tokens", "image_id", "question_id"), "7"),
        "prompt": text,
        "input": "",
        "tools": [],
        "max_tokens": None,
        "metadata": {"context": "x"},
        "context": "The ferry is late.",
        "choices": ["a boat", "a bus"],
    }
    assert load_prompts(str(saved(tmp_path, record))) == (Prompt(id="7", turns=(text,)),)


@pytest.mark.parametrize("name", ["question", "passage", "prompt", "system", "image", "target_delimiter"])
def test_a_multiple_choice_item_loses_no_part_of_its_question(tmp_path, name):
    with pytest.raises(InputError, match=f'line 1: "{name}" would'):
        load_choices(saved(tmp_path, ITEM | {name: "Why?"}))
    (item,) = load_choices(saved(tmp_path, ITEM | {"question": "What is ice?", "subject": "physics"}))
    assert item.context == ITEM["context"]
