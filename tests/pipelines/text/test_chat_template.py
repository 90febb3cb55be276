"""Templates are rendered as transformers renders them."""

import json
import shutil

import pytest

from ovbench.features.doctor.repairs import set_template
from ovbench.pipelines.text.chat_template import render
from ovbench.schema.case import Message
from ovbench.schema.errors import InputError
from tests.commands import ovbench, ovbench_json

MESSAGES = [Message(role="user", content="\u3000Größe <b> "), Message(role="assistant", content="好")]
JOINED = (
    "{% for m in messages %}{{ '<|im_' 'start|>' ~ m.role ~ '\\n' ~ m.content ~ '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>' 'assistant\\n' }}{% endif %}"
)
# GenAI's engine refuses or misreads most of these.
TEMPLATES = {
    JOINED: "<|im_start|>user\n\u3000Größe <b> <|im_end|>\n"
    "<|im_start|>assistant\n好<|im_end|>\n<|im_start|>assistant\n",
    "{{ '%s=%d' % ('a', 7) }} {{ 7 / 2 }}": "a=7 3.5",
    "{{ messages[0].content | trim | upper }} {{ messages[1].content | length }}": "GRÖSSE <B> 1",
    "{{ messages[1] | tojson }}": '{"role": "assistant", "content": "好"}',
    "{% for m in messages %}\n  {% generation %}x{% endgeneration %}\n{% break %}{% endfor %}": "x",
    "{{ bos_token }}{{ unk_token }}{{ tools is none }}{{ unset }}": "<|im_start|><|endoftext|>True",
}
NAMED = {"bos_token": "<|im_start|>", "unk_token": "<|endoftext|>"}


@pytest.mark.parametrize("source", TEMPLATES)
def test_rendering(source):
    assert render(source, MESSAGES, NAMED) == TEMPLATES[source]


def test_transformers_and_the_backend_give_those_texts(tiny_hf, tiny_ir):
    import openvino_genai
    from transformers import AutoTokenizer

    from ovbench.pipelines.text.tokenizer import Prompter
    from ovbench.schema.case import Formatting

    theirs, ours = (
        AutoTokenizer.from_pretrained(tiny_hf),
        Prompter(openvino_genai.Tokenizer(tiny_ir), folder=tiny_ir),
    )
    turns = [message.model_dump(exclude_defaults=True) for message in MESSAGES]
    for source, text in TEMPLATES.items():
        options = {"chat_template": source, "add_generation_prompt": True, "tokenize": False}
        assert theirs.apply_chat_template(turns, **options) == text
        assert ours.render(Formatting(chat_template=source), MESSAGES) == text


def test_a_template_that_takes_only_parts():
    source = (
        "{% for m in messages %}{% for part in m.content | selectattr('type', 'eq', 'text') %}{{ part.text }}"
    )
    assert render(source + "{% endfor %}{% endfor %}", MESSAGES[1:], {}) == "好"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'pyproject.toml' %}", "no loader"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for %}", "Expected an expression"),
        ("{{ '\\ud800' }}", "surrogates"),
    ],
)
def test_refusals(source, reason):
    with pytest.raises(InputError, match=f"the chat template failed: .*{reason}"):
        render(source, MESSAGES, {})


def test_the_date_is_fixed_and_recorded(tiny_ir, tmp_path):
    assert render("{{ strftime_now('%d %b %Y') }}", MESSAGES, {}) == "01 Jan 2026"
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + JOINED, encoding="utf-8")
    brief = ("-p", "Hi", "--max-new-tokens", 2, "--rounds", 1, "--repeats", 1, "--mode", "fixed")
    ran = ovbench_json("run", tiny_ir, "--chat-template", "dated.jinja", *brief, cwd=tmp_path)
    assert [row["template_date"] for row in ran["rows"]] == ["2026-01-01"]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (JOINED, "cannot run it"),
        (
            JOINED.replace("' '", "").replace("m.content", "m.content ~ (m.content | length)"),
            "renders it differently",
        ),
    ],
)
def test_doctor_blames_the_engine(tiny_ir, tmp_path, source, words):
    folder = shutil.copytree(tiny_ir, tmp_path / "model")
    set_template(folder, source)
    findings = {
        one["code"]: one for one in json.loads(ovbench("doctor", folder, "--json").stdout)["findings"]
    }
    assert "wrong-chat-template" not in findings
    assert (
        f"is valid, but OpenVINO GenAI's template engine {words}" in findings["template-conflict"]["message"]
    )
