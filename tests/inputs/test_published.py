"""The shapes of published sets, --prompt-field, --sample, workbooks and response_format."""

import gzip
import json

import openpyxl
import pytest
import xlsxwriter
from hypothesis import given, seed
from hypothesis import strategies as st

from ovbench import Plan
from ovbench.cli.main import main
from ovbench.inputs import json_records, prompts
from ovbench.inputs.prompts import load_prompts
from ovbench.pipelines.text.workloads import expand_workloads
from ovbench.schema.case import Message, Prompt
from ovbench.schema.errors import InputError, InputWarning
from ovbench.schema.options import OPTIONS

# test_fields checks the note about unused fields.
pytestmark = pytest.mark.filterwarnings(
    "error::ovbench.schema.errors.InputWarning", "ignore:.* not used:ovbench.schema.errors.InputWarning"
)
BRIEF = (Message(role="system", content="Be brief."),)
NUMBERED = [f"Say {number}." for number in range(1, 51)]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")

    def load(content, name="f.json", **options):
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        (folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return load_prompts(str(folder / name), **options)

    return load


def one(*turns, name="p1", **more):
    return (Prompt(id=name, turns=turns, **more),)


def talk(*messages):
    return {
        "conversations": [dict(zip(("from", "value"), each.split(":"), strict=True)) for each in messages]
    }


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            talk("human:Why?", "gpt:So.", "human:And?", "gpt:") | {"id": "a_0"},
            one("Why?", "And?", name="a_0"),
        ),
        (talk("system:Be brief.", " User :Why?", "bing:So."), one("Why?", history=BRIEF)),
        ({"conversations": [{"role": "user", "content": "Why?", "text": "Why"}]}, one("Why?")),
        ({"instruction": "Why?", "input": "", "output": "So."}, one("Why?")),
        ({"instruction": "Sort.", "input": "b, a", "output": "a, b"}, one("Sort.\n\nb, a")),
        ({"instruction": "Sort.", "context": "b, a", "response": "a, b"}, one("Sort.\n\nb, a")),
        ({"instruction": "Why?", "output": "So.", "text": "### Why?\n### So."}, one("Why?")),
        ({"instruction": "Sort.", "instances": [{"input": "b, a", "output": "a, b"}]}, one("Sort.\n\nb, a")),
        ({"question": "Why?", "answer": "So."}, one("Why?")),
        ({"text": "Why?", "task_id": 0}, one("Why?", name="0")),
        (
            {"task_id": "Set/0", "prompt": "def f():\n", "canonical_solution": "pass"},
            one("def f():\n", name="Set/0"),
        ),
        (
            {"question_id": 81, "turns": ["Why?", "And?"], "reference": ["So."]},
            one("Why?", "And?", name="81"),
        ),
        ({"system": "Be brief.", "user": "Why?", "assistant": "So."}, one("Why?", history=BRIEF)),
        (
            {"question": "Why?", "context": "It rains.", "answers": {"text": ["So."]}},
            one("It rains.\n\nWhy?"),
        ),
        ({"question": "is it wet", "passage": "It rains.", "answer": True}, one("It rains.\n\nis it wet")),
        (
            {"prompt": "Why?", "context": ["It rains.", "It is cold."]},
            one("It rains.\n\nIt is cold.\n\nWhy?"),
        ),
        ({"turns": [{"content": "Why?"}, {"content": "And?"}]}, one("Why?", "And?")),
        (
            {"question": "Why?", "context": [["Rain", ["It falls.", " It is wet."]], ["Ice", ["It melts."]]]},
            one("Rain\nIt falls. It is wet.\n\nIce\nIt melts.\n\nWhy?"),
        ),
        (
            {"question": "Why?", "context": {"title": ["Rain"], "sentences": [["It falls.", " It is wet."]]}},
            one("Rain\nIt falls. It is wet.\n\nWhy?"),
        ),
        ({"input": "Why?", "context": "It rains.", "answers": ["So."]}, one("It rains.\n\nWhy?")),
        ({"input": "", "context": "It rains.", "answers": ["Rain."]}, one("It rains.")),
        ({"prompt": "今天下雨了。为什么", "context": "今天下雨了。"}, one("今天下雨了。为什么")),
        ({"prompt": "北京在哪里", "context": "北京"}, one("北京\n\n北京在哪里")),
        (
            {"instruction": "And?", "system": "Be brief.", "history": [["Why?", "So."]]},
            one(
                "And?",
                history=(
                    *BRIEF,
                    Message(role="user", content="Why?"),
                    Message(role="assistant", content="So."),
                ),
            ),
        ),
    ],
)
def test_each_shape_gives_its_question_and_no_answer(load, record, expected):
    assert load([record]) == load(record, "f.jsonl.gz") == expected


@pytest.mark.parametrize(
    "text",
    [
        "question\nWhy?",
        "My set,\n\nText,answer\nWhy?,So.",
        "instruction,input,output\nWhy?,,So.",
        "Question\nid,prompt\np1,Why?",
    ],
)
def test_so_does_a_table(load, text):
    assert load(text, "f.csv") == load(text, "f.csv.gz") == one("Why?")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"instruction": "Add 1.", "input": 2}, '"input" is 2, not text'),
        ({"instruction": "Add 1.", "instances": [{"input": "1"}, {"input": "2"}]}, "not a list of one"),
        ({"text": "Why? So.", "output": "So."}, '"text" holds a stored answer'),
        ({"text": "So.", "role": "assistant"}, '"text" holds a stored answer'),
        ({"user": "ann", "post": "Why?"}, "with --prompt-field"),
        ({"user": "ann", "content": "Why?"}, "with --prompt-field"),
        ("query,kind\nWhy?,text\nHow?,code", "with --prompt-field"),
        ("Why?,text\nHow?,code", "with --prompt-field"),
        ([talk(), talk("gpt:So.")], "no conversation that can be used. See line 1, item 1"),
        ({"prompt_files": True, "prompts": ["a.md"]}, "item 1: .*a.md"),
        ({"prompt": "Why?", "response_format": {"type": "json"}}, '"response_format" cannot be'),
        ({"prompt": "Why?", "response_format": {"type": "json_schema"}}, '"response_format" cannot be'),
        ({"prompt": "Why?", "response_format": {"type": "json_object", "schema": {}}}, "cannot be"),
    ],
)
def test_refusals(load, content, cause):
    with pytest.raises(InputError, match=cause):
        load(content, "f.csv")


def test_squads_own_file_gives_each_question_with_its_paragraph(load):
    questions = [
        {"id": "a", "question": "Why?", "answers": [{"text": "rain"}]},
        {"id": "b", "question": "Where?", "answers": []},
    ]
    file = {
        "version": "1",
        "data": [{"title": "T", "paragraphs": [{"context": "It rains.", "qas": questions}]}],
    }
    assert load(file) == one("It rains.\n\nWhy?", name="a") + one("It rains.\n\nWhere?", name="b")
    assert load(file, field="question") == one("Why?", name="a") + one("Where?", name="b")


def test_a_passage_counts_towards_the_limit_for_each_of_its_questions(load, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_WORKLOAD_CHARS", 1000)
    article = {"paragraphs": [{"context": "x" * 100, "qas": [{"question": "Why?"}] * 10}]}
    with pytest.raises(InputError, match="more than 1,000 characters together"):
        load(article)
    assert len(load(article, sample=2)) == 2


def test_a_line_of_text_is_no_header_for_holding_such_a_word(load):
    assert [each.turns for each in load("Why?\nDefine: word, text", "f.txt")] == [
        ("Why?",),
        ("Define: word, text",),
    ]


def test_unusable_conversations_are_counted_and_never_drawn(load):
    bad = [
        talk("gpt:So.", "human:And?"),
        talk(),
        talk("human: "),
        talk("human:Hi", "tool:1"),
        {"conversations": 1},
    ]
    said = "left out 5 of 6 conversations as unusable, such as line 1, item 1: it starts with an answer"
    for sample in (None, 1):
        with pytest.warns(InputWarning, match=said):
            assert load([*bad, talk("human:Why?")], sample=sample) == one("Why?", name="p6")


@pytest.mark.parametrize(("prompt", "raw"), [({"user": "Why?"}, False), ("Why?", True)])
def test_mlperf_clients_length_is_used_and_its_other_settings_are_named(load, prompt, raw):
    file = {"model_config": {"search": {"max_length": 256, "top_k": 1}}, "prompts": [prompt]}
    with pytest.warns(InputWarning, match='one field is not used: "model_config.search.top_k"'):
        assert load(file) == one("Why?", max_new_tokens=256, raw=raw)


def test_a_named_field(load):
    expected = one("Why?", history=BRIEF)
    assert load({"Problem": "Why?", "system": "Be brief.", "answer": "So."}, field="PROBLEM") == expected
    assert load("Title\nsystem;My problem\nBe brief.;Why?", "f.csv", field="My problem") == expected
    with pytest.warns(InputWarning, match='not used: "prompt", "context"'):
        assert load({"prompt": "Why?", "german": "Wieso?", "context": "x"}, field="german") == one("Wieso?")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"prompt": "Why?"}, r'no "problem" among the fields \["prompt"\]'),
        ("Why?\nHow?", 'no "problem" column'),
        ("problem,problem\na,b", "two columns"),
        ({"problem": "Why?", "tools": [{"type": "function"}]}, '"tools" holds something that is no function'),
    ],
)
def test_a_named_field_that_cannot_be_used(load, content, cause):
    with pytest.raises(InputError, match=cause):
        load(content, "f.txt", field="problem")


def test_a_seed_gives_the_same_sample_everywhere(load):
    assert [each.id for each in load(NUMBERED, sample=4)] == ["p26", "p36", "p41", "p47"]
    assert [each.id for each in load(NUMBERED, sample=1, seed=1)] == ["p14"]


@seed(1)
@given(st.integers(1, 49), st.integers(0, 2**32 - 1))
def test_a_sample_is_a_part_of_the_next_larger_with_the_files_order_and_ids(load, count, chosen):
    drawn = load(NUMBERED, sample=count, seed=chosen)
    assert len(drawn) == count
    assert set(drawn) < set(load(NUMBERED, sample=count + 1, seed=chosen))
    assert list(drawn) == [each for each in load(NUMBERED) if each in drawn]


def test_a_sample_larger_than_its_file_is_said(load):
    with pytest.warns(InputWarning, match="only 50 prompts, so --sample 51 takes all"):
        assert load(NUMBERED, sample=51) == load(NUMBERED)


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(prompts, "MAX_FILE_BYTES", 100)
    monkeypatch.setattr(prompts, "_PIECE_BYTES", 13)
    monkeypatch.setattr(json_records, "MAX_STREAMED_RECORD_CHARS", 60)


RECORDS = [{"Prompt": f"Größe 🙂 [{number}],"} for number in range(50)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("f.json", json.dumps(RECORDS)),
        (
            "f.json.gz",
            "\ufeff" + json.dumps(RECORDS, indent=2, ensure_ascii=False).replace("\n", "\r\n") + "\n",
        ),
        ("f.json", LINES),
        ("f.jsonl.gz", '["a", "b"]\n' * 50),
    ],
    ids=range(4),
)
def test_a_large_file_needs_a_sample_and_gives_that_of_a_small_one(load, request, name, text):
    expected = [load(text, name, sample=count) for count in (7, 50)]
    request.getfixturevalue("small_limits")
    assert [load(text, name, sample=count) for count in (7, 50)] == expected
    with pytest.raises(InputError, match="Draw some of its prompts with --sample N"):
        load(text, name)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(RECORDS)[:-1], "line 1, item 51: not valid JSON"),
        (json.dumps(RECORDS) + "\n[]", "line 1, item 51: not valid JSON"),
        (LINES + '{"prompt": "a', "line 51: not valid JSON"),
        (LINES + json.dumps("a" * 99), "line 51: not valid JSON, or over 60 characters"),
        (LINES + '{"prompt": "a", "Prompt": "b"}', 'line 51: one object has "prompt" twice'),
        (LINES + '{"prompt": ""}', "line 51: the prompt is empty"),
        ("Why?\n" * 50, "save it as JSON Lines"),
    ],
    ids=range(7),
)
@pytest.mark.usefixtures("small_limits")
def test_a_damaged_large_file(load, text, cause):
    with pytest.raises(InputError, match=cause):
        load(text, sample=1)


def test_the_plans_options_reach_the_file(load, tmp_path):
    (file := tmp_path / "f.json").write_text(json.dumps([{"problem": text} for text in NUMBERED]))
    plan = Plan(models="m", prompts=str(file), prompt_field="problem", sample=3, seed=5, mode="eos")
    assert tuple(each.prompt for each in expand_workloads(plan)) == load(NUMBERED, sample=3, seed=5)
    for key in ("prompt_field", "sample", "seed"):
        assert {"embedding", "reranking"} <= set(OPTIONS[key].kinds)


@pytest.mark.parametrize("words", ["--sample 2", "-p Hi --prompt-field a", "--prompts chat --prompt-field a"])
def test_either_option_needs_a_file(capsys, scripted_ir, words):
    assert main(["run", str(scripted_ir), *words.split()]) == 2
    assert "is for a prompt file" in capsys.readouterr().err


def test_a_schema_keeps_its_names_and_their_order(load):
    schema = {
        "properties": {"Text": {}, "text": {"maxLength": 5}, "System Prompt": {}, "Größe": {}},
        "$id": "a",
    }
    formats = [
        {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        {"type": "json_object"},
    ]
    read = load([{"prompt": "Why?", "response_format": each} for each in (*formats, {"type": "text"}, None)])
    written = json.dumps(schema, ensure_ascii=False)
    assert [each.json_schema for each in read] == [written, '{"type": "object"}', None, None]


def workbook(folder, *rows):
    with xlsxwriter.Workbook(folder / "f.xlsx") as book:
        sheet = book.add_worksheet()
        for number, row in enumerate(rows):
            sheet.write_row(number, 1, row)
    return str(folder / "f.xlsx")


def test_a_workbook(tmp_path):
    rows = [
        ["My set"],
        [],
        ["ID", "Question", "System"],
        [7, " Why? "],
        [],
        ["b", "  if a:\r\n    b", "Be brief."],
    ]
    expected = one("Why?", name="7") + one("  if a:\n    b", name="b", history=BRIEF)
    assert load_prompts(workbook(tmp_path, *rows)) == expected
    assert load_prompts(workbook(tmp_path, ["Red, or blue?"])) == one("Red, or blue?")
    assert load_prompts(workbook(tmp_path, ["Problem"], ["Why?"]), field="problem") == one("Why?")


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([], "holds no prompts"),
        ([["id", "problem"], [1, "Why?"]], 'line 1: the table has no "prompt" column'),
        ([["id", "prompt"], [], [1]], "line 3: the prompt is empty"),
        ([["prompt"], ["Why?", "How?"]], "Give each column a name"),
    ],
)
def test_a_workbook_that_is_refused(tmp_path, rows, cause):
    with pytest.raises(InputError, match=cause):
        load_prompts(workbook(tmp_path, *rows))


def test_several_sheets_a_formula_without_a_result_and_a_cut_off_workbook(tmp_path):
    book, file = openpyxl.Workbook(), tmp_path / "f.xlsx"
    book.active.append(["Read me first."])
    sheet = book.create_sheet("Data")
    sheet["A1"], sheet["A2"] = "prompt", "Why?"
    book.save(file)
    with pytest.warns(InputWarning, match='of its 2 sheets, only "Data" is read'):
        assert load_prompts(str(file)) == one("Why?")
    sheet["A3"] = "=A2"
    book.save(file)
    with (
        pytest.warns(InputWarning),
        pytest.raises(InputError, match="the formula in A3 has no stored result"),
    ):
        load_prompts(str(file))
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(InputError, match="a damaged workbook"):
        load_prompts(str(file))
