"""Tools, calls, results and thought reach a local model in transformers' tokens, or the prompt is refused."""

import json
import shutil
from argparse import Namespace

import pytest

from ovbench.features.llm_bench.inputs import prompts_of
from ovbench.models.config import TOOL_TEMPLATE
from ovbench.pipelines.retrieval.run import PIPELINE as RETRIEVAL
from ovbench.pipelines.text.chat_template import render
from ovbench.pipelines.text.conversation import answer_message, first_question
from ovbench.pipelines.text.prompting import Prompting
from ovbench.schema.case import Formatting, Message
from ovbench.schema.errors import InputError
from ovbench.schema.plan import parse_plan
from ovbench.schema.trial import Output
from tests.agents import (
    ARGUMENTS,
    ASKED,
    CALL,
    CALLED,
    ONE_REQUEST,
    RECORDING,
    RESULT,
    TEMPLATE,
    TOOL,
    saved_record,
    workload_of,
)
from tests.commands import ovbench, ovbench_json

CALL_WITH_OBJECT = CALL | {"function": {"name": "tide", "arguments": ARGUMENTS}}
FOR_TRANSFORMERS = [ASKED, CALLED | {"tool_calls": [CALL_WITH_OBJECT]}, RESULT]


class Letters(Prompting):
    """A model with this template, whose tokens are characters."""

    def __init__(self, source):
        self.source = source

    def encode(self, text, *, add_special_tokens=False):
        return list(map(ord, text))

    def decode(self, ids, *, special_tokens=False):
        return "".join(map(chr, ids))

    def has_template(self, formatting):
        return bool(self.source) and not formatting.raw

    def render(self, formatting, messages, *, reply=True):
        return render(self.source, messages, {}, tools=formatting.tools, reply=reply)


def sent_text(source, workload):
    prompter = Letters(source)
    return prompter.decode(prompter.prepare(workload, first_question(workload)).token_ids)


def genai_ids(folder, workload):
    import openvino_genai

    from ovbench.pipelines.text.tokenizer import Prompter

    prompter = Prompter(openvino_genai.Tokenizer(folder), folder=folder)
    return list(prompter.prepare(workload, first_question(workload)).token_ids)


def transformers_ids(folder, **options):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    options |= {"tools": [TOOL], "add_generation_prompt": True, "return_dict": False}
    return tokenizer.apply_chat_template(FOR_TRANSFORMERS, **options)


@pytest.mark.parametrize("source", [TEMPLATE, "{{ tools | tojson }}{{ messages | tojson }}"])
def test_the_tokens_are_transformers(tiny_hf, tiny_ir, tmp_path, source):
    (tmp_path / "chat.jinja").write_text(source, encoding="utf-8")
    for messages in (ONE_REQUEST["messages"], FOR_TRANSFORMERS):
        record = ONE_REQUEST | {"messages": messages}
        workload = workload_of(tmp_path, record, chat_template=str(tmp_path / "chat.jinja"))
        assert genai_ids(tiny_ir, workload) == transformers_ids(tiny_hf, chat_template=source)


@pytest.mark.parametrize("is_listed", [False, True])
def test_the_template_named_tool_use_is_taken_for_tools_only(tiny_ir, tmp_path, is_listed):
    from ovbench.models.deliver import staged_copy

    folder = shutil.copytree(tiny_ir, tmp_path / "model")
    source = f"For tools: {TEMPLATE}"
    if is_listed:
        settings = json.loads((folder / "tokenizer_config.json").read_text(encoding="utf-8"))
        default = (folder / "chat_template.jinja").read_text(encoding="utf-8")
        (folder / "chat_template.jinja").unlink()
        templates = [{"name": "default", "template": default}, {"name": "tool_use", "template": source}]
        (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": templates}))
    else:
        (folder / TOOL_TEMPLATE).parent.mkdir()
        (folder / TOOL_TEMPLATE).write_text(source, encoding="utf-8")
    with staged_copy(folder, tmp_path / "copy"):
        pass
    assert genai_ids(tmp_path / "copy", workload_of(tmp_path, ONE_REQUEST)) == transformers_ids(folder)
    without_tools = workload_of(tmp_path, [ASKED])
    assert genai_ids(folder, without_tools) == genai_ids(tiny_ir, without_tools)


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        ("messages[1].content is none", "True"),
        ("'<' + messages[1].content + '>'", "<>"),
        ("messages[1].tool_calls[0].function.arguments.Port", "Brest"),
        ("'=' + messages[1].tool_calls[0].function.arguments", '={"Port": "Brest", "Day": "Mañana"}'),
    ],
)
def test_a_template_gets_a_call_in_a_form_that_it_takes(tmp_path, expression, text):
    messages = first_question(workload_of(tmp_path, ONE_REQUEST))
    assert render("{{ " + expression + " }}", messages, {}) == text


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (TEMPLATE.replace("if tools", "if false"), {}, "drops the tools"),
        (TEMPLATE.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"), {}, "drops a tool call"),
        (TEMPLATE.replace("in messages", "in messages if m.role != 'tool'"), {}, "drops a tool's result"),
        (TEMPLATE, {"raw": True}, "no place for the tools"),
        ("", {}, "no place for the tools"),
    ],
)
def test_a_prompt_that_would_lose_a_part_is_refused(tmp_path, source, options, cause):
    record = {"tools": [TOOL], "messages": [ASKED, CALLED | {"tool_calls": [CALL, CALL]}, RESULT, RESULT]}
    with pytest.raises(InputError, match=cause):
        sent_text(source, workload_of(tmp_path, record, **options))


def test_depth_goes_between_the_tools_and_the_question(tmp_path):
    plain = sent_text(TEMPLATE, workload_of(tmp_path, ONE_REQUEST))
    deep = sent_text(TEMPLATE, workload_of(tmp_path, ONE_REQUEST, depth=[50]))
    start = plain.index(ASKED["content"])
    assert deep[:start] + deep[start + 50 :] == plain


def test_tools_and_recorded_answers_are_part_of_the_work(tmp_path):
    reordered = {"function": TOOL["function"], "type": "function"}
    other_answer = [ASKED, CALLED | {"content": "Wait."}, *RECORDING["messages"][2:]]
    changes = [{}, {"tools": []}, {"tools": [reordered]}, {"messages": other_answer}]
    assert len({workload_of(tmp_path, RECORDING | change).id for change in changes}) == 4
    assert workload_of(tmp_path, {"prompt": "a", "tools": []}).formatting == Formatting()


@pytest.mark.parametrize("name", ["reasoning_content", "thinking", "reasoning"])
def test_the_template_decides_about_earlier_thought(name):
    output = Output.model_construct(answer="Paris.", thought="Hm.")
    messages = [Message(**ASKED), answer_message(output)]
    source = "{% for m in messages %}{{ m.NAME is defined }} {{ m.NAME }}{{ m.content }}|{% endfor %}"
    assert render(source.replace("NAME", name), messages, {}) == f"False {ASKED['content']}|True Hm.Paris.|"


def test_a_call_with_text_and_thought_reaches_a_template_that_has_room_for_only_one():
    source = (
        "{% for m in messages %}{% if m.tool_calls and m.content and m.thinking %}"
        "{{ raise_exception('both') }}"
        "{% endif %}{{ m.content }}{% endfor %}"
    )
    called = Message(role="assistant", content="One moment.", thought="Hm.", tool_calls=json.dumps([CALL]))
    assert render(source, [Message(role="user", content="Tide? "), called], {}) == "Tide? One moment."


def test_a_replay_shows_what_the_prefix_cache_gains(tiny_ir, tmp_path):
    (tmp_path / "chat.jinja").write_text(TEMPLATE, encoding="utf-8")
    options = ["--prompts", saved_record(tmp_path, RECORDING), "--chat-template", tmp_path / "chat.jinja"]
    options += ["--prefix-cache=off,on", "--mode", "fixed", "--max-new-tokens", 4, "--repeats", 2]
    rows = ovbench_json("run", tiny_ir, *options, "--out", tmp_path / "out")["rows"]
    rows = [row for row in rows if row["turn"]]
    assert [row["cache"] for row in rows if not row["prefix_cache"]] == ["cold"] * 3
    assert [row["cache"] for row in rows if row["prefix_cache"]] == ["cold", "warm", "warm"]
    one_request = workload_of(tmp_path, ONE_REQUEST, chat_template=str(tmp_path / "chat.jinja"))
    assert {row["input_tokens"] for row in rows if row["turn"] == 2} == {len(genai_ids(tiny_ir, one_request))}
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "[With 1 tool: tide]" in page
    assert "and with the prefix cache after" in page


def test_an_export_keeps_the_template_for_tools(tiny_hf, tmp_path):
    checkpoint = shutil.copytree(tiny_hf, tmp_path / "with-tools")
    (checkpoint / TOOL_TEMPLATE).parent.mkdir()
    (checkpoint / TOOL_TEMPLATE).write_text(TEMPLATE, encoding="utf-8")
    done = ovbench("export", checkpoint, "--out", tmp_path / "ir")
    assert done.returncode == 0, done.stderr
    assert genai_ids(tmp_path / "ir", workload_of(tmp_path, ONE_REQUEST)) == transformers_ids(checkpoint)


def test_commands_that_have_no_place_for_tools_refuse_them(tmp_path):
    file = saved_record(tmp_path, {"prompt": "Why?", "tools": [TOOL]})
    with pytest.raises(InputError, match="has tools or recorded turns"):
        prompts_of(Namespace(task="text_gen", prompt_file=[file], encoding=None, prompt_index=None))
    with pytest.raises(InputError, match="tools or a picture"):
        RETRIEVAL.workloads(parse_plan({"models": ["any"], "prompts": [file]}), ["embedding"])
