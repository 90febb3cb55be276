"""Merged cells, error values and formulas, in a workbook and in its export."""

import openpyxl
import pytest
import xlsxwriter

from ovbench.inputs.prompts import load_prompts
from ovbench.schema.errors import InputError
from tests.inputs.files import prompts_and_notes, saved, with_notes


def workbook(folder, rows, merged=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(folder / "f.xlsx")
    return str(folder / "f.xlsx")


def systems_and_texts(file):
    return [
        (prompt.history[0].content if prompt.history else None, prompt.turns[0])
        for prompt in load_prompts(file)
    ]


def test_a_merged_system_prompt_reaches_all_of_its_rows_and_no_others(tmp_path):
    rows = [
        ["My set"],
        ["prompt", "system"],
        ["a", "Be brief."],
        ["b"],
        [],
        ["c"],
        ["d"],
        ["e", "Rhyme."],
        ["f"],
    ]
    assert systems_and_texts(workbook(tmp_path, rows, ["A1:B1", "B3:B6", "B8:C9"])) == [
        *(("Be brief.", text) for text in "abc"),
        (None, "d"),
        *(("Rhyme.", text) for text in "ef"),
    ]


def test_a_merged_prompt_is_sent_once_for_each_row_that_has_something_of_its_own(tmp_path):
    rows = [["prompt", "system"], ["a", "Be brief."], [None, "Rhyme."], ["b"], []]
    expected = [("Be brief.", "a"), ("Rhyme.", "a"), (None, "b")]
    assert systems_and_texts(workbook(tmp_path, rows, ["A2:A3", "A4:A5"])) == expected


def test_a_merged_header_never_becomes_a_prompt(tmp_path):
    rows = [["prompt", "score"], [None, "mean"], ["a", 1]]
    with pytest.raises(InputError, match="line 2: the prompt is empty"):
        load_prompts(workbook(tmp_path, rows, ["A1:A2"]))


@pytest.mark.parametrize(
    "error",
    ["#REF!", "#DIV/0!", "#N/A", "#NAME?", "#VALUE!", "#SPILL!", "#BEZUG!", "#¡REF!", "#ССЫЛКА!", "Err:502"],
)
def test_an_error_value_is_never_sent(tmp_path, error):
    for file in (
        workbook(tmp_path, [["prompt"], ["Why?"], [error]]),
        saved(tmp_path, f"prompt,id\nWhy?,a\n{error},b\n", "first.csv"),
        saved(tmp_path, f"prompt;system\nWhy?;\nHow?;{error}\n", "system.csv"),
        saved(tmp_path, f"question,A,B,C\nWhy?,x,y,z\nHow?,x,{error},z\n", "choice.csv"),
        saved(tmp_path, f"Why?\nHow?\n{error}\n", "column.txt"),
    ):
        with pytest.raises(InputError, match=r"line 3: .* a formula that failed") as refusal:
            load_prompts(str(file))
        assert error in refusal.value.cause


def test_other_text_that_starts_with_a_hash_is_a_prompt(tmp_path):
    texts = ["#1 or #2?", "#REF! means what?", "# Title", "#travel"]
    prompts, _ = prompts_and_notes(tmp_path, "\n".join(["prompt,id", *(f"{text}," for text in texts)]))
    assert [prompt.turns[0] for prompt in prompts] == texts


def test_errors_and_formulas_in_a_column_that_is_not_sent_do_no_harm(tmp_path):
    file = workbook(tmp_path, [["prompt", "score"], ["Why?", "#DIV/0!"], ["How?", "=LEN(A3)"]])
    assert with_notes(systems_and_texts, file) == (
        [(None, "Why?"), (None, "How?")],
        ['one field is not used: "score".'],
    )


def test_a_formula_gives_its_stored_result_but_not_a_librarys_placeholder(tmp_path):
    def with_formula(**stored):
        with xlsxwriter.Workbook(tmp_path / "f.xlsx") as book:
            sheet = book.add_worksheet()
            sheet.write("A1", "prompt")
            sheet.write_formula("A2", '="Why"&"?"', **stored)
        return str(tmp_path / "f.xlsx")

    assert systems_and_texts(with_formula(value="Why?")) == [(None, "Why?")]
    with pytest.raises(InputError, match="line 2: the formula in A2 has no stored result"):
        load_prompts(with_formula())
    with pytest.raises(InputError, match='line 2: "prompt" is #REF!'):
        load_prompts(with_formula(value="#REF!"))
