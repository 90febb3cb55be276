"""Small input files for the tests of this folder."""

import json
import warnings

from ovbench.inputs.prompts import load_prompts


def saved(folder, content, name="file"):
    text = content if isinstance(content, str) else json.dumps(content)
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


def with_notes(read, *arguments, **options):
    """Gives what was read, and each note without its file's name."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = read(*arguments, **options)
    return result, [str(warning.message).split(": ", 1)[-1] for warning in caught]


def prompts_and_notes(folder, content, **options):
    return with_notes(load_prompts, str(saved(folder, content)), **options)
