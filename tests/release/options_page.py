"""Write docs/options.md from the command line's own help: python -m tests.release.options_page"""

import inspect
from collections import defaultdict
from pathlib import Path

from tests.release.commands import commands, option_groups

PAGE = Path(__file__).parents[2] / "docs/options.md"
_INTRODUCTION = """\
# Options

This page is [generated](../CONTRIBUTING.md#generated-files) from the code, and says what
`ovbench COMMAND --help` says. A value that ends in `,...` may be a comma list, which in most makes a
[sweep](sweeps.md). With `--debug`, any command shows an error's traceback."""
_LLM_BENCH = "Its flags are in [Coming from llm_bench](llm-bench.md#flags)."


def page():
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
    lines = ["| Option | Meaning |", "|---|---|"]
    for option in options:
        typed = f"{', '.join(option.names)} {option.value}".strip()
        cells = (f"`{typed}`", option.help.replace("<", "&lt;"))
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines) if options else ""


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
