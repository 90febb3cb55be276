"""report.html in Chromium, offline."""

import subprocess
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

from ovbench import read_results
from ovbench.analysis.analyse import analyse
from ovbench.report.contents import Report
from ovbench.report.page import render_page
from ovbench.schema.finding import Finding
from ovbench.schema.trial import Output
from tests.builders import case, generation, save, stored, timed, workload
from tests.commands import program
from tests.report.samples import (
    FIXED,
    HOSTILE,
    LOOPING,
    VARIANTS,
    hostile,
    quality,
    speeds,
    sweep,
    under_load,
)

A4_PIXELS = round((210 - 2 * 14) / 25.4 * 96)

pytestmark = pytest.mark.charts


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, or a store's page without its charts. Any error or request fails the test."""
    context, events = browser.new_context(offline=True), []

    def opened(source):
        path = source if hasattr(source, "as_uri") else tmp_path / "page.html"
        if path is not source:
            path.write_text(render_page(Report(analyse(source)), []), encoding="utf-8")
        page = context.new_page()
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda what: events.append(str(what)))
        page.on("request", lambda request: request.url != path.as_uri() and events.append(request.url))
        page.goto(path.as_uri())
        return page

    yield opened
    context.close()
    assert events == []


def column(table, heading):
    number = table.locator("th").all_text_contents().index(heading) + 1
    return table.locator(f"td:nth-child({number})").all_text_contents()


def test_the_page_is_whole_when_it_is_sent_alone(show, tmp_path):
    result = speeds({"a": 20, "b": 50})
    record = result.record.model_copy(update={"command": ("ovbench", "run", "my model")})
    folder = save(replace(result, record=record), tmp_path / "r")
    read_results(folder).write_report()
    page = show((folder / "report.html").rename(tmp_path / "sent.html"))
    sections = page.locator("section").evaluate_all("all => all.map(one => one.id)")
    # Its only chart stands with the conclusion.
    assert sections == ["conclusion", "overview", "findings", "tables", "outputs", "method"]
    assert "b generates fastest" in page.inner_text("#conclusion")
    widths = page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth)")
    assert len(widths) == len(list(folder.glob("plots/*.png")))
    assert min(widths) >= 1600
    page.click("nav >> text=How it was measured")
    assert page.locator("#method").evaluate("it => it.getBoundingClientRect().top < innerHeight")
    assert "Some CPU" in page.inner_text("#method")
    assert "openvino 2026.4.1" in page.inner_text("#method")
    assert page.inner_text(".command") == "ovbench run 'my model'"


def test_a_click_sorts_by_the_figure_and_what_has_none_comes_last(show):
    rates = {"m10": 1000, "m9": 9, "m2": 80}
    entries = [entry for label, rate in rates.items() for entry in timed(case(label), FIXED, rate, noise=0)]
    table = show(stored([*entries, (case("one"), FIXED, generation(ids=(1,)))])).locator(".table").last
    table.get_by_role("button", name="tok/s").click()
    assert column(table, "tok/s") == ["9.00", "80.0", "1,000", "-"]
    table.get_by_role("button", name="tok/s").press("Enter")
    assert column(table, "tok/s") == ["1,000", "80.0", "9.00", "-"]
    table.get_by_role("button", name="case").click()
    assert column(table, "case") == ["m2", "m9", "m10", "one"]


def test_filter_and_sort_reach_the_rows_that_are_not_shown(show):
    page = show(speeds({f"m{number}": number for number in range(1, 131)}, rounds=1, repeats=1, noise=0))
    table = page.locator(".table").last
    assert (len(column(table, "case")), table.locator(".count").inner_text()) == (100, "100 of 130 rows")
    page.fill("#filter", "M129 fixed")
    assert column(table, "case") == ["m129"]
    page.fill("#filter", "")
    table.get_by_role("button", name="TTFT ms").click()
    assert column(table, "case")[0] == "m130"
    table.get_by_role("button", name="Show more").click()
    assert len(column(table, "case")) == 130


def test_end_token_tail_and_loop_are_highlighted(show):
    text = {
        "text": "Paris. So la la la la",
        "answer": "Paris.",
        "tail": " So la la la la",
        "end_token": "<|end|>",
    }
    said = Output(token_ids=LOOPING, token_count=len(LOOPING), finish_reason="length", end_token_at=4, **text)
    written = show(stored([(case(), FIXED, generation(ids=LOOPING, outputs=[said]))])).locator(".text")
    marked = {
        mark: "".join(written.locator(f".{mark}").all_text_contents()) for mark in ("end", "tail", "loop")
    }
    assert marked == {"end": "<|end|>", "tail": " So la la la la", "loop": " la la la la"}
    colours = written.locator("span").evaluate_all(
        "all => all.map(it => getComputedStyle(it).backgroundColor)"
    )
    assert len(set(colours)) == 3


def test_only_the_marks_that_occur_are_explained(show):
    said = Output(token_ids=(5, 2), token_count=2, finish_reason="stop", end_token_at=2, text="a", answer="a")
    page = show(stored([(case(), workload(), generation(ids=(5, 2), outputs=[said]))]))
    assert page.locator("#outputs > p span").all_text_contents() == ["End token"]


@pytest.mark.parametrize("text", [HOSTILE, '</script><img src=x onerror="console.log(1)"><!--<script>'])
def test_no_markup_runs(show, text):
    page = show(hostile(text))
    page.locator("th").first.click()
    assert page.locator("img, [onerror]").count() == 0
    shown = text.replace("\x1b", "\\x1b").replace("\r", "\\x0d")
    for place in ("#conclusion", ".finding", "td", "blockquote", ".text", "dd"):
        assert any(shown in own.replace("\\r", "\\x0d") for own in page.locator(place).all_text_contents()), (
            place
        )


def wide():
    works = [workload("a-long-prompt-name", mode="fixed", batch=batch, depth=16000) for batch in (1, 8)]
    return sweep(VARIANTS, (1, 16), works, "A-Rather-Long-Model-Name-7B-Instruct-v0.3")


@pytest.mark.parametrize("make", [wide, under_load, lambda: quality(with_speed=True)])
def test_tables_fit_on_paper(show, make):
    page = show(make())
    page.emulate_media(media="print")
    page.set_viewport_size({"width": A4_PIXELS, "height": 1000})
    assert page.evaluate("document.documentElement.scrollWidth") <= A4_PIXELS
    assert not page.is_visible("#filter")


def test_a_long_table_has_its_headings_on_every_sheet(show):
    printed = show(speeds({f"m{number}": 10 for number in range(90)}, rounds=1, repeats=1)).pdf(format="A4")
    read = subprocess.run(
        [program("pdftotext"), "-layout", "-", "-"], input=printed, capture_output=True, check=True
    )
    sheets = [sheet for sheet in read.stdout.decode().split("\f") if "past 8" in sheet]
    assert len(sheets) > 1
    assert all("mode" in sheet.partition("past 8")[0] for sheet in sheets)


def test_what_is_folded_is_printed_and_folded_again(show):
    findings = [Finding(code="c", severity="info", message=f"Number {number}.") for number in range(12)]
    page = show(stored([(case(), FIXED, generation())], findings=findings))
    last = page.get_by_text("Number 11.")
    seen = [last.is_visible()]
    for event in ("beforeprint", "afterprint"):
        page.evaluate("event => dispatchEvent(new Event(event))", event)
        seen.append(last.is_visible())
    assert seen == [False, True, False]
