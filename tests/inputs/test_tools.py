"""Tools, calls, results and recorded conversations are read from each form that they come in."""

import json
import sys

import pytest

from ovbench.inputs.plan_file import read_plan
from ovbench.inputs.prompts import load_prompts
from ovbench.schema.case import Message, Prompt
from ovbench.schema.errors import InputError
from tests.agents import ANSWERED, ASKED, ASKED_AGAIN, CALL, CALLED, ONE_REQUEST, RECORDING, RESULT, TOOL
from tests.inputs.files import prompts_and_notes, saved

TOOLS_TEXT = json.dumps([TOOL], ensure_ascii=False)
QUESTION = Message(**ASKED)
CALLS_TEXT = json.dumps([CALL], ensure_ascii=False)


def only_prompt(folder, content):
    (prompt,), notes = prompts_and_notes(folder, content)
    assert not notes
    return prompt


def test_messages_that_end_in_a_result_are_one_request(tmp_path):
    prompt = only_prompt(tmp_path, ONE_REQUEST)
    called = Message(role="assistant", content="", tool_calls=CALLS_TEXT, has_null_content=True)
    assert (prompt.tools, prompt.turns) == (TOOLS_TEXT, ("14:05",))
    assert [*prompt.history, *prompt.messages_after([])] == [QUESTION, called, Message(**RESULT)]
    assert Prompt.model_validate_json(prompt.model_dump_json()) == prompt


@pytest.mark.parametrize(
    "content",
    [
        {"prompt": "Why?", "functions": [TOOL["function"]]},
        {"prompt": "Why?", "Tools": TOOLS_TEXT},
        {"prompts": ["Why?"], "tools": [TOOL]},
        {"body": {"input": "Why?", "tools": [{"type": "function", **TOOL["function"]}]}},
        {"conversations": [{"from": "human", "value": "Why?"}], "tools": json.dumps([TOOL["function"]])},
        'prompt,tools\nWhy?,"{}"\n'.format(TOOLS_TEXT.replace('"', '""')),
    ],
)
def test_each_form_of_tools_keeps_the_case_and_order_of_its_keys(tmp_path, content):
    assert only_prompt(tmp_path, content) == Prompt(id="p1", turns=("Why?",), tools=TOOLS_TEXT)


def test_the_older_form_of_a_call_and_its_result_share_an_id(tmp_path):
    called = {"role": "assistant", "function_call": CALL["function"]}
    prompt = only_prompt(tmp_path, [ASKED, called, {"role": "function", "name": "tide", "content": ""}])
    assert json.loads(prompt.history[1].tool_calls) == [CALL | {"id": "call00002"}]
    assert prompt.recorded == (Message(role="tool", content="", tool_call_id="call00002", name="tide"),)


def test_the_calls_of_the_responses_api_join_into_one_message(tmp_path):
    calls = [{"type": "function_call", "call_id": name, **CALL["function"]} for name in "ab"]
    results = [{"type": "function_call_output", "call_id": name, "output": name} for name in "ab"]
    prompt = only_prompt(tmp_path, {"body": {"input": [ASKED, *calls, *results]}})
    assert [message.role for message in prompt.history] == ["user", "assistant", "tool"]
    assert json.loads(prompt.history[1].tool_calls) == [CALL | {"id": "a"}, CALL | {"id": "b"}]
    assert prompt.recorded == (Message(role="tool", content="b", tool_call_id="b"),)


@pytest.mark.parametrize("names", [["reasoning_content"], ["thinking"], ["reasoning", "reasoning_content"]])
def test_recorded_thought(tmp_path, names):
    prompt = only_prompt(tmp_path, [ASKED, ANSWERED | dict.fromkeys(names, "Hm."), ASKED_AGAIN])
    assert prompt.history[1] == Message(**ANSWERED, thought="Hm.")


def test_what_steers_or_judges_a_call_is_named_as_unused(tmp_path):
    record = {"prompt": "Why?", "tools": [TOOL], "tool_choice": "required", "function": "def f(): ..."}
    assert prompts_and_notes(tmp_path, record)[1] == ['these fields are not used: "tool_choice", "function".']


def test_a_finished_recording_is_replayed_with_its_own_answers(tmp_path):
    prompt = only_prompt(tmp_path, RECORDING)
    assert prompt.turns == (ASKED["content"], "14:05", ASKED_AGAIN["content"])
    new_answer = Message(role="assistant", content="Something else.")
    turns = [prompt.messages_after([new_answer] * count) for count in range(3)]
    assert [len(messages) for messages in turns] == [1, 3, 5]
    assert turns[2][3] == Message(**ANSWERED)


def test_other_messages_are_replayed_only_on_request(tmp_path):
    messages = [ASKED, ANSWERED, ASKED_AGAIN]
    history = (QUESTION, Message(**ANSWERED))
    assert only_prompt(tmp_path, messages) == Prompt(
        id="p1", turns=(ASKED_AGAIN["content"],), history=history
    )
    replayed = only_prompt(tmp_path, {"messages": messages, "replay": True})
    assert (len(replayed.turns), replayed.history, replayed.recorded[:2]) == (2, (), history)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"prompt": "a", "tools": "a hammer"}, "not a JSON list"),
        ({"prompt": "a", "tools": [{"type": "web_search"}]}, "no function in OpenAI's form"),
        ({"prompt": "a", "tools": [{"name": "tide", "input_schema": {}}]}, "no function in OpenAI's form"),
        ({"prompt": "a", "tools": [{"name": "tide", "default": float("nan")}]}, "such as NaN"),
        ({"prompt": "a", "tools": [{"name": "\ud800"}]}, "half a character"),
        ([ASKED, {"role": "assistant", "tool_calls": [{"id": "1"}]}, RESULT], "names no function"),
        ([ASKED | {"tool_calls": [CALL]}], "calls a tool, but is from the user"),
        ([ASKED, CALLED, RESULT | {"content": {"at": 14}}], "not text"),
        ([ASKED, {"role": "assistant", "content": None}, ASKED], "is null, not text"),
        ([{"role": "user", "content": [{"type": "tool_result"}]}], "Anthropic's form"),
        (RECORDING | {"replay": False}, "last message is from the assistant"),
        ({"question": [[ASKED]], "involved_classes": ["MathAPI"]}, "math_api.json, which is missing"),
        ({"question": [[ASKED], []], "missed_function": {"1": ["a"]}}, "tools change from turn to turn"),
        ({"prompt_files": True, "prompts": ["../a.md"]}, "in the same folder"),
    ],
)
def test_refusals(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        load_prompts(str(saved(tmp_path, content)))


def test_a_record_in_bfcl_s_form_gets_the_types_of_json_schema(tmp_path):
    def function(whole, many, real, other):
        properties = {"type": {"type": many, "items": {"type": real}}, "Dict": {"type": other}}
        return {"name": "sea.tide", "parameters": {"type": whole, "properties": properties}}

    system = {"role": "system", "content": "Be brief."}
    record = {
        "id": "a_0",
        "question": [[system, ASKED]],
        "function": [function("dict", "tuple", "float", "any")],
    }
    tools = [{"type": "function", "function": function("object", "array", "number", "string")}]
    expected = Prompt(
        id="a_0", turns=(ASKED["content"],), history=(Message(**system),), tools=json.dumps(tools)
    )
    assert only_prompt(tmp_path, record) == expected


def test_bfcl_s_conversations_have_their_tools_in_other_files(tmp_path):
    (tmp_path / "multi_turn_func_doc").mkdir()
    saved(tmp_path / "multi_turn_func_doc", TOOL["function"], "posting_api.json")
    prompt = only_prompt(tmp_path, {"question": [[ASKED], [ASKED_AGAIN]], "involved_classes": ["TwitterAPI"]})
    assert prompt == Prompt(id="p1", turns=(ASKED["content"], ASKED_AGAIN["content"]), tools=TOOLS_TEXT)


def test_a_scenario_in_mlperf_client_s_form(tmp_path):
    for name in ("warm", "rules", "ask", "act", "seen", "done"):
        saved(tmp_path, f"{name}\n", f"{name}.md")
    items = [{"system": "warm.md"}, {"system": "rules.md", "user": "ask.md"}, {"agent": "act.md"}]
    items += [{"user": "seen.md"}, {"agent": "done.md"}]
    scenario = {"model_config": {"search": {"max_length": 9}}, "prompt_files": True, "prompts": items}
    (prompt,), notes = prompts_and_notes(tmp_path, scenario)
    assert (prompt.turns, prompt.max_new_tokens, prompt.raw) == (("ask\n", "seen\n"), 9, False)
    assert prompt.history == (Message(role="system", content="rules\n"),)
    assert prompt.recorded[1] == Message(role="assistant", content="act\n")
    assert [note.split(".")[0] for note in notes] == ["the first item is left out"]


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
def test_a_scenario_cannot_reach_out_of_its_folder_through_a_link(tmp_path):
    (tmp_path / "private.md").write_text("secret")
    folder = tmp_path / "scenario"
    folder.mkdir()
    (folder / "ask.md").symlink_to(tmp_path / "private.md")
    with pytest.raises(InputError, match="in the same folder"):
        prompts_and_notes(folder, {"prompt_files": True, "prompts": ["ask.md"]})


def test_a_plan_s_own_prompt_is_read_as_a_file_s(tmp_path):
    plan = """
        models = ["any"]
        [[prompt]]
        id = "p1"
        tools = [{ name = "tide" }]
        messages = [
            { role = "user", content = "When?" },
            { role = "assistant", tool_calls = [{ function = { name = "tide", arguments = { Port = 1 } } }] },
            { role = "tool", content = "14:05" },
        ]
    """
    (prompt,) = read_plan(saved(tmp_path, plan, "plan.toml")).prompt
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "tide", "arguments": {"Port": 1}}}]}
    messages = [{"role": "user", "content": "When?"}, called, {"role": "tool", "content": "14:05"}]
    assert prompt == only_prompt(tmp_path, {"tools": [{"name": "tide"}], "messages": messages})
