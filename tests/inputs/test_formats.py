"""Prompt files as people save them give the clean file's prompts, or the line and the cause."""

import json

import pytest

from ovbench.inputs.prompts import load_prompts
from ovbench.schema.case import Message, Prompt
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_RECORDS

CLEAN = (Prompt(id="p1", turns=("Why?",)), Prompt(id="p2", turns=("Red, or blue?",)))
USER = '{"role": "user", "content": "Hi"}'


@pytest.fixture
def load(tmp_path):
    def load(name: str, text: str) -> tuple[Prompt, ...]:
        path = tmp_path / name
        path.write_bytes(text.encode())
        return load_prompts(str(path))

    return load


@pytest.mark.parametrize("name", ["f.jsonl", "f.JSON", "f.CSV", "f.tsv", "f.txt", "f"])
@pytest.mark.parametrize(
    "text",
    [
        '{"prompt": "Why?"}\n{"prompt": "Red, or blue?"}',
        '\n{"Prompt": "Why?", "topic": 1},\n\n// second\n{"turns": ["Red, or blue?"], "id": null}\n',
        '# My prompts\n{"prompt": "Why?"}\n"Red, or blue?"\n',
        '["Why?"]\n["Red, or blue?"]\n',
        '{\n "prompt": "Why?"\n}\n{\n "prompt": "Red, or blue?"\n}\n',
        '[\n "Why?",\n "Red, or blue?"\n]',
        '[{"prompt": "Why?"}, {"messages": [{"role": "user", "content": "Red, or blue?"}]}]',
        '{"prompts": ["Why?", "Red, or blue?"]}',
        '```json\n{"prompt": "Why?"}\n{"prompt": "Red, or blue?"}\n```\n',
        'prompt\nWhy?\n"Red, or blue?"\n',
        "Prompts\n\nWhy?\nRed, or blue?\n",
        "```csv\nprompt\nWhy?\nRed, or blue?\n```",
        'topic, Prompt\na, Why?\nb, "Red, or blue?"\n',
        ',prompt\n0,Why?\n1,"Red, or blue?"\n',
        "sep=;\nPROMPT;topic;;\nWhy?;a;;\n;;;\nRed, or blue?;b;;\n",
        "Prompts;\n;\nid;prompt\np1;Why?\nid;prompt\n;Red, or blue?\n",
        "Questions, March\n\ntopic\tprompt\na\tWhy?\nb\tRed, or blue?\n",
        "Why?\n\n  Red, or blue? \n",
    ],
)
def test_any_format_under_any_extension(load, name, text):
    assert load(name, text) == CLEAN


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("f.jsonl", '"Why?"\n"Red, or blue?"\n'),
        ("f.json", '["Why?", "Red, or blue?"]'),
        ("f.csv", 'Why?\n"Red, or blue?"\n'),
        ("f.csv", "My questions\nPrompt\nWhy?\nRed, or blue?\n"),
    ],
)
def test_the_extension_settles_what_content_cannot(load, name, text):
    assert load(name, text) == CLEAN


@pytest.mark.parametrize(
    "line",
    [
        "[INST] Hello [/INST]",
        "{name} is here",
        '"Hello" means what?',
        "# Not a comment",
        "one\u2028two\x0cthree\x85four",
        "Which of these words is closest to fast: slow, prompt, late?",
    ],
)
def test_text_lines_are_taken_as_written(load, line):
    assert [prompt.turns for prompt in load("f.txt", f"{line}\nWhy?\n")] == [(line,), ("Why?",)]


@pytest.mark.parametrize("text", ['["a", "b"]\n', '{"prompt": ["a", "b"]}\n'])
def test_turns(load, text):
    assert load("f.jsonl", text) == (Prompt(id="p1", turns=("a", "b")),)


@pytest.mark.parametrize("wrap", [lambda m: {"messages": m}, lambda m: {"prompt": m}, lambda m: m])
def test_messages_before_the_last_become_history(load, wrap):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hello"},
        {"role": "user", "content": parts},
    ]
    history = (
        Message(role="system", content="Be brief."),
        Message(role="user", content="Hi"),
        Message(role="assistant", content="Hello"),
    )
    expected = (Prompt(id="p1", turns=("One\nTwo",), history=history),)
    assert load("f.json", json.dumps(wrap(messages), indent=2)) == expected


def test_table_with_ids_a_system_column_and_a_cell_of_several_lines(load):
    text = 'ID,System,Prompt\r\n007,Be brief.,"  if x:\r\n\r\n    say(""a"")"\r\nb,,Why?\r\n'
    system = Message(role="system", content="Be brief.")
    assert load("f.csv", text) == (
        Prompt(id="007", turns=('  if x:\n\n    say("a")',), history=(system,)),
        Prompt(id="b", turns=("Why?",)),
    )


def test_json_keeps_space_and_numbers_prompts_by_position(load):
    assert load("f.jsonl", '{"id": 0, "prompt": " a "}\n\n"b"') == (
        Prompt(id="0", turns=(" a ",)),
        Prompt(id="p2", turns=("b",)),
    )


def test_a_cell_may_pass_the_csv_modules_default_limit(load):
    assert load("f.csv", "id,prompt\na," + "x" * 200_000)[0].turns == ("x" * 200_000,)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("f.txt", " \n\n", "holds no prompts"),
        ("f.json", "[]", "holds no prompts"),
        ("f.csv", "id,prompt\n", "holds no prompts"),
        ("f.yaml", "- prompt: Why?", ".yaml is not a prompt format"),
        (
            "f.jsonl",
            '"a"\n{"prompt": "b"\n"c"',
            "line 3: not valid JSON at column 1, in the value that starts",
        ),
        ("f.txt", "{'prompt': 'a'}", "line 1: not valid JSON at column 2"),
        ("f.txt", 'Title\n{"prompt": "a"}', "line 1: not valid JSON"),
        ("f.json", '[\n"a",\n"b",\n]', "line 3: JSON allows no comma before a closing bracket"),
        ("f.jsonl", '"a","b"\n', "line 1: more text follows the closing quote"),
        ("f.jsonl", '"a"\n{"query": "b"}', 'line 2: there is no "prompt" or "messages" among the fields'),
        ("f.jsonl", '{"prompt": null}', "line 1: the prompt is null, not text"),
        ("f.json", '[\n"a",\n" "\n]', "line 3, item 2: the prompt is empty"),
        ("f.jsonl", '{"prompt": ["a", 5]}', "line 1: turn 2 is 5, not text"),
        ("f.jsonl", '"\\ud83d"', "line 1: the prompt holds U+D83D"),
        ("f.jsonl", '{"prompt": "a", "Prompt": "b"}', 'line 1: one object has "prompt" twice'),
        ("f.jsonl", f'{{"prompt": "a", "messages": [{USER}]}}', 'has both "prompt" and "messages"'),
        ("f.jsonl", '"a"\n#REF!\n"b"', "line 2: not valid JSON"),
        ("f.jsonl", '{"prompt": "a", "id": true}', "line 1: true cannot be an id"),
        ("f.jsonl", '{"messages": "a"}', 'line 1: "messages" is "a", not a list'),
        (
            "f.jsonl",
            f'[{USER}, {{"role": "assistant", "content": "a"}}]',
            "last message is from the assistant",
        ),
        ("f.jsonl", f'[{{"role": "tool", "content": "a"}}, {USER}]', "result comes before any message"),
        ("f.jsonl", '[{"role": "user", "content": [{"type": "image_url"}]}]', "a part that is not text"),
        ("f.jsonl", '{"id": "p2", "prompt": "a"}\n"b"', 'line 2: the id "p2" is already used by line 1'),
        ("f.csv", 'id,prompt\na,"x\ny"\na,z', 'line 4: the id "a" is already used by line 2'),
        (
            "f.csv",
            "id,prompt\na,Red, or blue?",
            "line 2: the row has 3 cells, but the header on line 1 has 2",
        ),
        ("f.csv", "prompt,id\nFirst half\nsecond half,a", "line 2: the row has 1 cell,"),
        ("f.csv", 'id,prompt\na,"Why?\nb,How?\n', "line 2: a cell opens with a quote"),
        ("f.csv", "id,prompt\na,\n", "line 2: the prompt is empty"),
        ("f.csv", "prompt\nWhy?\nPROMPT", "line 3: this line could be the header again or a prompt"),
        ("f.csv", "prompt,Prompt\na,b", 'line 1: two columns are named "prompt"'),
        ("f.csv", "query\nWhy?", 'line 1: the table has no "prompt" column'),
        ("f.csv", "1,Why?\n2,How?", 'line 1: the table has no "prompt" column'),
        ("f.txt", "id,query\n1,Why?", 'line 1: the table has no "prompt" column'),
        ("f.txt", "1\tWhy?\n2\tHow?", 'line 1: the table has no "prompt" column'),
        ("f.txt", "Why?\nprompt\nHow?", "line 2: this line could be a column's header or a prompt"),
        ("f.txt", '"Why?"\n"How?"', "line 1: every line is in quotes"),
        ("f.txt", '["a", "b"]', "line 1: this list could be several prompts or the turns of one"),
    ],
)
def test_refusals_name_the_file_the_line_and_a_fix(load, name, text, cause):
    with pytest.raises(InputError) as refusal:
        load(name, text)
    assert name in refusal.value.cause
    assert cause in refusal.value.cause
    assert refusal.value.fix


@pytest.mark.parametrize("depth", [100, 100_000])
def test_nesting_limit(load, depth):
    def nested(levels):
        return '{"prompt": "a", "extra": ' + "[" * levels + "]" * levels + "}"

    assert load("f.json", nested(99))[0].turns == ("a",)
    with pytest.raises(InputError, match="line 1: a value is nested more than 100 levels"):
        load("f.json", nested(depth))


def test_huge_number(load):
    with pytest.raises(InputError, match="line 1: a number has too many digits"):
        load("f.json", '{"prompt": "a", "n": ' + "9" * 5000 + "}")


@pytest.mark.slow
def test_prompt_count_limit(load):
    with pytest.raises(InputError, match="more than 100,000 prompts"):
        load("f.txt", "Why?\n" * (MAX_RECORDS + 1))
