"""OpenAI's batch files, for each endpoint that takes text."""

import json

import pytest

from ovbench import Plan
from ovbench.pipelines.text.workloads import expand_workloads
from ovbench.schema.case import Message, Prompt
from ovbench.schema.errors import InputError
from tests.inputs.files import prompts_and_notes, saved

BRIEF = (Message(role="system", content="Be brief."),)
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a fruit."}]
PARTS = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Name a fruit."}]}]


def request(endpoint, **body):
    return {"custom_id": "fruit", "method": "POST", "url": f"/v1/{endpoint}", "body": body}


@pytest.mark.parametrize(
    "line",
    [
        request("chat/completions", model="any", messages=MESSAGES, max_completion_tokens=9),
        request("responses", model="any", input=MESSAGES, max_output_tokens=9),
        request("responses", model="any", input=PARTS, instructions="Be brief.", max_output_tokens=9),
        request(
            "responses", model="any", input="Name a fruit.", instructions="Be brief.", max_output_tokens=9
        ),
        {"custom_id": "fruit", "body": {"model": "any", "messages": MESSAGES, "max_tokens": 9}},
    ],
)
def test_a_request_is_one_prompt_with_its_system_message_and_its_length(tmp_path, line):
    prompts, notes = prompts_and_notes(tmp_path, line)
    assert prompts == (Prompt(id="fruit", turns=("Name a fruit.",), history=BRIEF, max_new_tokens=9),)
    assert notes == ['one field is not used: "model".']


@pytest.mark.parametrize(("endpoint", "name"), [("embeddings", "input"), ("completions", "prompt")])
def test_a_list_of_texts_is_several_prompts(tmp_path, endpoint, name):
    prompts, _ = prompts_and_notes(tmp_path, request(endpoint, **{name: ["plum", "pear"]}))
    assert [(prompt.id, prompt.turns) for prompt in prompts] == [
        ("fruit/1", ("plum",)),
        ("fruit/2", ("pear",)),
    ]


def test_only_a_completion_is_sent_without_a_chat_template(tmp_path):
    lines = [request("completions", prompt="A plum is"), {"body": {"messages": MESSAGES[1:]}}]
    file = str(saved(tmp_path, lines))
    completion, chat = expand_workloads(Plan(models="m", prompts=file, mode="eos"))
    assert (completion.formatting.raw, chat.formatting.raw) == (True, False)
    typed = Plan(models="m", prompt=Prompt(id="fruit", turns=("A plum is",)), raw=True, mode="eos")
    assert expand_workloads(typed) == [completion]
    with_system, _ = expand_workloads(Plan(models="m", prompts=file, mode="eos", system="Be brief."))
    assert (with_system.formatting.raw, with_system.formatting.system) == (False, "Be brief.")


def test_a_responses_schema_keeps_its_names(tmp_path):
    schema = {"properties": {"Name": {}, "name": {}}}
    text = {"format": {"type": "json_schema", "name": "fruit", "schema": schema}, "verbosity": "low"}
    (prompt,), notes = prompts_and_notes(tmp_path, request("responses", input="Name a fruit.", text=text))
    assert (json.loads(prompt.json_schema), notes) == (schema, ['one field is not used: "text.verbosity".'])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (request("images/generations", prompt="A plum"), 'is for "/v1/images/generations"'),
        (request("embeddings", input=[5, 6]), r'"input" is \[5, 6\], not text'),
        (request("chat/completions", model="any"), '"body" has no "messages"'),
    ],
)
def test_refusals(tmp_path, line, cause):
    with pytest.raises(InputError, match=cause):
        prompts_and_notes(tmp_path, line)
