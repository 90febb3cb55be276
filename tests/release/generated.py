"""Write the parts of the manual that come from the code: python -m tests.release.generated"""

import inspect
import re
import textwrap
from collections import defaultdict
from pathlib import Path

from ovbench import registry
from ovbench.analysis.catalogue import trial_metrics
from ovbench.analysis.metrics import PROCESS_METRICS
from ovbench.schema.axes import AXES, CASE_AXES, WORKLOAD_AXES
from ovbench.schema.options import OPTIONS, option_name
from tests.release.commands import commands, option_groups
from tests.release.surface import all_codes

DOCS = Path(__file__).parents[2] / "docs" / "reference"
_BLOCK = re.compile(r"(?<=<!-- generated: )(\w+) ([\w ]+) -->\n.*?(?=<!-- end -->)", re.DOTALL)
_INTRODUCTION = """\
# Options

This page is [generated](../../CONTRIBUTING.md#generated-files) from the code, and says what
`ovbench COMMAND --help` says. A value that ends in `,...` may be a comma list, which in most makes a
[sweep](sweeps.md). With `--debug`, any command shows an error's traceback."""
_LLM_BENCH = "Its flags are in [Coming from llm_bench](llm-bench.md#flags)."
_LINE_WIDTH = 120
# These axes are no key of a row. Each holds several settings, which get keys of their own.
_AXES_OF_MANY_KEYS = ("set", "scheduler_config")


def pages():
    """Every page as it should be. A block between the two marks of `_BLOCK` is made anew."""
    makers = {"findings": _findings, "metrics": _metrics, "axes": _axes, "gate": _gate}

    def made(block):
        return f"{block[1]} {block[2]} -->\n{makers[block[1]](block[2])}\n"

    texts = {page: _BLOCK.sub(made, page.read_text(encoding="utf-8")) for page in DOCS.glob("*.md")}
    return texts | {DOCS / "options.md": _options_page()}


def _findings(symptom):
    codes = sorted((code for code in all_codes() if code.symptom == symptom), key=lambda code: code.name)
    lines = [(f"`{code.name}`", code.severity, code.cause, code.cure) for code in codes]
    return _markdown(("Code", "Severity", "Cause", "What to do"), lines)


def _metrics(kind):
    metrics = {"trial": trial_metrics(), "process": PROCESS_METRICS}.get(kind)
    metrics = metrics or (trial_metrics(kind) if kind in registry.PIPELINES else None)
    metrics = metrics or registry.load(f"features.{kind}.report:PART").metrics
    lines = [(f"`{one.key}`", one.unit, one.meaning) for one in metrics if one.meaning]
    return _markdown(("Key", "Unit", "Meaning"), lines)


def _axes(form):
    """List the axes as the "options" that sweep them, or as the "keys" that they have in a row."""
    if form == "keys":
        keys = [f"`{key}`" for key in AXES if key not in _AXES_OF_MANY_KEYS]
        return textwrap.fill(", ".join(keys), _LINE_WIDTH)
    lines = []
    for varied, axes in (("The case", CASE_AXES), ("The workload", WORKLOAD_AXES)):
        flags = [f"`{option_name(axis.key)}`" for axis in axes if OPTIONS[axis.key].is_list]
        lines.append((varied, ", ".join(flags)))
    return _markdown(("What varies", "Options"), lines)


def _gate(_):
    """List the findings and the figures by which the gate tells that output has become wrong."""
    names = sorted(code.name for code in all_codes() if code.spoils_output)
    lines = [(", ".join(f"`{name}`" for name in names), "The finding is new")]
    for kind in registry.PIPELINES:
        for metric in trial_metrics(kind):
            if metric.tolerance is not None:
                direction = "falls" if metric.better == "higher" else "rises"
                lines.append((f"`{metric.key}`", f"It {direction} by more than {metric.tolerance:g}"))
    return _markdown(("Finding or figure", "The gate fails if"), dict.fromkeys(lines))


def _markdown(headings, lines):
    rows = [headings, ["---"] * len(headings), *lines]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)


def _options_page():
    found = dict(commands())
    groups = {name: option_groups(command) for name, command in found.items() if name != "llm-bench"}
    shared = _shared(groups)
    parts = [_INTRODUCTION, "## Commands"]
    for name, command in found.items():
        about = inspect.getdoc(command.default_command).partition("\nParameters\n")[0]
        parts += [f"### {name}", " ".join(about.split())]
        if name not in groups:
            parts.append(_LLM_BENCH)
            continue
        own = [one for key, group in groups[name].items() if shared.get(key) != group for one in group]
        links = [_link(key) for key, group in groups[name].items() if shared.get(key) == group]
        parts += [_table(own), links and f"Also: {', '.join(links)}."]
    parts.append("## Shared options")
    for heading, options in shared.items():
        parts += [f"### {heading} options", _table(options)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _shared(groups):
    """The groups that several commands have alike."""
    users = defaultdict(list)
    for name, own in groups.items():
        for heading, options in own.items():
            users[heading, options].append(name)
    return {heading: options for (heading, options), names in users.items() if heading and len(names) > 1}


def _link(heading):
    return f"[{heading.lower()}](#{heading.lower().replace(' ', '-')}-options)"


def _table(options):
    lines = [
        (f"`{' '.join([', '.join(one.names), one.value]).strip()}`", one.help.replace("<", "&lt;"))
        for one in options
    ]
    return _markdown(("Option", "Meaning"), lines) if options else ""


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8", newline="\n")
