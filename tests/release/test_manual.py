"""The manual agrees with the code, and with itself."""

import functools
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from ovbench.inputs.plan_file import read_plan
from ovbench.schema.axes import AXES
from ovbench.schema.options import option_name
from ovbench.schema.plan import Plan
from tests.release import generated
from tests.release.commands import commands, option_groups
from tests.release.surface import all_codes

ROOT = Path(__file__).parents[2]
DOCS = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *DOCS]


def short(page):
    return page.relative_to(ROOT).as_posix()


def text(page):
    return page.read_text(encoding="utf-8")


@functools.cache
def blocks(page):
    return MarkdownIt().enable("table").parse(text(page))


def links(page):
    spans = [span for block in blocks(page) for span in block.children or ()]
    return [address for span in spans if (address := span.attrs.get("href") or span.attrs.get("src"))]


def anchors(page):
    parsed = blocks(page)
    titles = [parsed[at + 1].content for at, block in enumerate(parsed) if block.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def flags(command):
    return {name for group in option_groups(command).values() for option in group for name in option.names}


def test_what_is_generated_is_current():
    stale = [page.name for page, made in generated.pages().items() if text(page) != made]
    assert stale == [], "run: python -m tests.release.generated"


def test_every_finding_code_is_listed():
    assert [
        code.name
        for code in all_codes()
        if f"| `{code.name}` |" not in text(ROOT / "docs/reference/troubleshooting.md")
    ] == []


@pytest.mark.parametrize("axis", AXES.values(), ids=AXES)
def test_an_axis_has_a_field_of_the_plan_and_an_option_that_takes_a_list(axis):
    is_swept = isinstance(Plan.model_fields[axis.key].default, tuple)
    options = [one for group in option_groups(dict(commands())["run"]).values() for one in group]
    takes_a_list = any(option_name(axis.key) in one.names and "," in one.value for one in options)
    assert takes_a_list == (is_swept or axis.key == "set")


@pytest.mark.parametrize("page", PAGES, ids=short)
def test_every_link_leads_somewhere(page):
    broken = []
    for link in map(urlsplit, links(page)):
        target = page.parent / unquote(link.path) if link.path else page
        if not link.scheme and not (
            target.exists() and (not link.fragment or link.fragment in anchors(target))
        ):
            broken.append(link.geturl())
    assert broken == []


@pytest.mark.parametrize("page", DOCS, ids=short)
def test_a_page_is_in_its_index(page):
    index = ROOT / "docs/reference/README.md"
    if page == index or page.parent != index.parent:
        index = ROOT / "README.md"
    assert page.relative_to(index.parent).as_posix() in links(index)


def test_every_command_that_is_shown_has_those_options():
    known = {name: flags(command) for name, command in commands() if name != "llm-bench"}
    shown = re.findall(rf"\bovbench ({'|'.join(known)})\b([^`#>\n]*)", "\n".join(map(text, PAGES)))
    used = {(name, flag) for name, rest in shown for flag in re.findall(r" (--?[a-z][a-z-]*)", rest)}
    assert len(used) > 30
    assert {(name, flag) for name, flag in used if flag not in {*known[name], "--help"}} == set()


def test_a_plan_key_is_an_option_or_is_described():
    options, page = flags(dict(commands())["run"]), text(ROOT / "docs/reference/sweeps.md")
    others = [key for key in Plan.model_fields if option_name(key) not in options]
    assert [key for key in others if not re.search(rf"`\[*{key}\]*`", page)] == []


def test_the_plan_that_is_shown_is_valid(tmp_path):
    (shown,) = [block.content for block in blocks(ROOT / "docs/reference/sweeps.md") if block.info == "toml"]
    (tmp_path / "plan.toml").write_text(shown, encoding="utf-8")
    assert read_plan(tmp_path / "plan.toml").weights == ("int8", "int4")
