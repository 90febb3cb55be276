"""Multiple choice in its published shapes, as a prompt and as an item to score. The data is model-written."""

from datetime import date, datetime

import openpyxl
import pytest
import xlsxwriter

from ovbench.inputs.choice_items import load_choices
from ovbench.schema.errors import InputError
from tests.inputs.files import prompts_and_notes, saved, with_notes

QUESTION = "Which grows on a tree?"
TEXTS = ["a stone", "a plum", "a nail"]
LISTED = f"{QUESTION}\n\nA. a stone\nB. a plum\nC. a nail"
PAIRS = [{"text": text, "label": label} for label, text in zip("ABC", TEXTS, strict=True)]
SHAPES = {
    "columns": f"question,A,B,C,D,answer\n{QUESTION},a stone,a plum,a nail,,B\n",
    "named columns": f"Question;Option A;Option B;Option C;Answer\n{QUESTION};a stone;a plum;a nail;b\n",
    "list in a cell": f'question,choices,answer\n{QUESTION},"[""a stone"", ""a plum"", ""a nail""]",a plum\n',
    "MMLU": {"question": QUESTION, "choices": TEXTS, "answer": 1},
    "MMLU-Pro": {"question": QUESTION, "options": TEXTS, "answer": "B"},
    "MedQA": {"question": QUESTION, "options": dict(zip("ABC", TEXTS, strict=True)), "answer": "a plum"},
    "ARC": {"question": QUESTION, "choices": {"text": TEXTS, "label": list("ABC")}, "answerKey": "B"},
    "ARC's own file": {"question": {"stem": QUESTION, "choices": PAIRS}, "answerKey": "B"},
    "OpenBookQA": {
        "question_stem": QUESTION,
        "choices": {"text": TEXTS, "label": list("ABC")},
        "answerKey": "B",
    },
    "AQuA": {"question": QUESTION, "options": ["A)a stone", "B)a plum", "C)a nail"], "answer": "B"},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_prompt_has_its_choices_and_not_its_answer(tmp_path, shape):
    (prompt,), notes = prompts_and_notes(tmp_path, SHAPES[shape])
    assert prompt.turns == (LISTED,)
    assert notes in (['one field is not used: "answer".'], ['one field is not used: "answerkey".'])


@pytest.mark.parametrize("shape", SHAPES)
def test_the_same_files_can_be_scored(tmp_path, shape):
    (item,), notes = with_notes(load_choices, saved(tmp_path, SHAPES[shape], "quiz.csv"))
    assert (item.context, list(item.choices), item.answer) == (f"Question: {QUESTION}\nAnswer:", TEXTS, 1)
    assert notes == []


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"article": "It is May.", "question": QUESTION, "options": TEXTS}, f"It is May.\n\n{LISTED}"),
        ({"question": "3 or 5?", "choices": [3, 5]}, "3 or 5?\n\nA. 3\nB. 5"),
        (
            {"question": "The sun, or the moon?", "choices": ["The sun", "the moon"]},
            "The sun, or the moon?\n\nA. The sun\nB. the moon",
        ),
        ({"question": "Which?\n- x\n- y", "choices": ["x", "y"]}, "Which?\n- x\n- y"),
        ({"question": "Which?", "option2": "y", "option1": "x"}, "Which?\n\n1. x\n2. y"),
        ({"question": "Which?", "options": "a ) 1 , b ) 2"}, "Which?\n\na ) 1 , b ) 2"),
        (
            {"prompt": "Which?\n(A) x\n(B) y\n(C) z", "A": "x", "B": "y", "C": "z"},
            "Which?\n(A) x\n(B) y\n(C) z",
        ),
        ({"question": "Add 2 and 3.", "a": 2, "b": 3}, "Add 2 and 3."),
        ({"prompt": "Why?", "choices": [{"index": 0, "text": "So."}, {"index": 1, "text": "Thus."}]}, "Why?"),
    ],
)
def test_what_is_sent_of_other_forms(tmp_path, record, text):
    (prompt,), _ = prompts_and_notes(tmp_path, record)
    assert prompt.turns == (text,)


def test_a_named_field_is_sent_without_its_choices(tmp_path):
    (prompt,), notes = prompts_and_notes(tmp_path, SHAPES["MMLU"], field="question")
    assert (prompt.turns, notes) == ((QUESTION,), ['these fields are not used: "choices", "answer".'])


def test_an_item_keeps_its_own_context_and_names_what_is_not_scored(tmp_path):
    context = f"Q: {QUESTION}\nA:"
    record = {"context": context, "question": QUESTION, "choices": TEXTS, "answer": 1, "system": "Be brief."}
    (item,), notes = with_notes(load_choices, saved(tmp_path, record))
    assert (item.context, notes) == (context, ['one field is not used: "system".'])


def test_an_answers_own_label_counts_before_a_text_that_looks_like_one(tmp_path):
    groups = {"A": "O", "B": "A", "C": "B"}
    record = {"question": "Which blood group?", "options": groups, "answer": "B", "answer_idx": "C"}
    (item,), _ = with_notes(load_choices, saved(tmp_path, record, "quiz.jsonl"))
    assert item.answer == 2
    with pytest.raises(InputError, match="mean different choices"):
        load_choices(saved(tmp_path, record | {"answer": "O"}, "quiz.jsonl"))


def test_an_items_passage_stands_before_its_question(tmp_path):
    (item,) = load_choices(saved(tmp_path, SHAPES["MMLU"] | {"context": "It is May."}))
    assert item.context == f"It is May.\nQuestion: {QUESTION}\nAnswer:"


def test_a_date_in_a_workbook_gains_no_time(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["question", "option 1", "option 2", "answer"])
    book.active.append(["When?", date(2020, 1, 2), datetime(2020, 1, 2, 9, 30), 1])
    book.save(tmp_path / "quiz.xlsx")
    (item,) = load_choices(tmp_path / "quiz.xlsx")
    assert item.choices == ("2020-01-02", "2020-01-02 09:30:00")


def test_items_in_a_workbook_with_numbered_choices(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "quiz.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["Question", "Choice 1", "Choice 2", "Answer"])
        sheet.write_row(1, 0, ["Two and two?", 4, 1, 1])
    (item,) = load_choices(tmp_path / "quiz.xlsx")
    assert (item.choices, item.answer) == (("4", "1"), 0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("question,A,B,C,answer\nWhich?,x,y,z,1\n", '"answer" is "1"'),
        ("question,A,B,C,answer\nWhich?,x,y,z,D\n", "or one of A to C"),
        ("query,A,B,C,answer\nWhich?,x,y,z,A\n", 'no "question" column'),
        ({"question": "Which blood group?", "choices": ["B", "A"], "answer": "A"}, '"answer" is "A"'),
        ({"question": "Which?", "choice1": "x", "choice2": "y", "answer": 0}, "numbered from 1 to 2"),
        (SHAPES["MMLU"] | {"tools": [{"type": "function"}]}, 'has "tools"'),
    ],
)
def test_an_item_in_doubt_is_refused(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        load_choices(saved(tmp_path, content, "quiz.csv"))
