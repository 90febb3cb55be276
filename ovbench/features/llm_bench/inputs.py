"""The prompts, pictures, recordings and documents that llm_bench's flags name."""

# os.path, since pathlib raises on a name that is too long.
# ruff: noqa: PTH112
import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

from ovbench.features.llm_bench.iterations import prompt_id
from ovbench.features.llm_bench.tasks import CHAT, DOCUMENTS, TASKS, VISION
from ovbench.inputs.json_records import json_records
from ovbench.inputs.pictures import describe_picture
from ovbench.inputs.prompts import load_prompts, prompts_from_texts
from ovbench.inputs.records import all_records, checked_text
from ovbench.inputs.text import read_user_text
from ovbench.schema.address import is_address
from ovbench.schema.case import Prompt, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_TURNS
from ovbench.schema.text import counted, excerpt

Item = TypeVar("Item")


def prompts_of(flags: Namespace) -> list[Prompt]:
    chat = flags.task == CHAT
    if flags.prompt_file:
        prompts = [prompt for file in flags.prompt_file for prompt in load_prompts(file, flags.encoding)]
    else:
        prompts = [_typed_prompt(flags)]
    chosen = []
    for index, prompt in _chosen(prompts, flags):
        if len(prompt.turns) > 1 and not chat:
            raise InputError(f"prompt {index} is a list of turns.", f"Add -t {CHAT}.")
        if prompt.history and not is_templated(flags):
            raise InputError(
                f"prompt {index} has a system prompt or earlier messages, which need a chat template.",
                "Add --apply_chat_template, or remove them.",
            )
        if prompt.images and TASKS[flags.task].kind != "vision":
            raise InputError(f"prompt {index} has a picture.", f"Give -t {VISION}, or remove it.")
        chosen.append(prompt.model_copy(update={"id": prompt_id(index, chat=chat)}))
    return chosen


def is_templated(flags: Namespace) -> bool:
    return flags.task in (CHAT, VISION) or bool(flags.apply_chat_template)


def own_workloads(flags: Namespace) -> list[Workload] | None:
    """Where a Plan cannot say it: a language for each recording, or documents that are in no one file."""
    kind = TASKS[flags.task].kind
    if kind == "reranking":
        texts = [record["text"] for _, record in _records(flags.texts_file or (), "text", flags.encoding)]
        documents = tuple(checked_text(text, "a text") for text in texts or flags.texts or DOCUMENTS)
        return [Workload(prompt=one, documents=documents, max_new_tokens=1) for one in prompts_of(flags)]
    return list(_recordings(flags)) if kind == "speech" else None


def _typed_prompt(flags: Namespace) -> Prompt:
    if not 0 < (turns := 1 if flags.chat_iter is None else flags.chat_iter) <= MAX_TURNS:
        raise InputError(f"--chat_iter cannot be {turns}.", f"Give 1 to {MAX_TURNS:,}.")
    pictures = []
    if named := flags.media or flags.images:
        place = _local(named, Path())
        if not (pictures := sorted(place.iterdir()) if os.path.isdir(place) else [place]):
            raise InputError(f"the folder {place} is empty.", "Put pictures into it.")
    default = "Describe image" if pictures else TASKS[flags.task].prompt
    (one,) = prompts_from_texts([default if flags.prompt is None else flags.prompt])
    images = tuple(map(describe_picture, pictures))
    return one.model_copy(update={"turns": one.turns * turns, "images": images})


def _recordings(flags: Namespace) -> Iterator[Workload]:
    from ovbench.pipelines.speech.run import recording_named
    from ovbench.pipelines.speech.sound import describe_recording

    typed = flags.media or str(files("ovbench.pipelines.speech") / "built_in.ogg")
    records = list(_records(flags.prompt_file or (), "media", flags.encoding)) or [(Path(), {"media": typed})]
    for index, (folder, record) in _chosen(records, flags):
        audio = describe_recording(_local(record["media"], folder))
        language = checked_text(record.get("language", "en"), f"the language of recording {index}")
        prompt = recording_named(prompt_id(index, chat=False))
        yield Workload(prompt=prompt, audio=audio, language=language.strip("<|>").lower())


def _records(names: Sequence[str], key: str, encoding: str | None) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Objects with a text under `key`, each with the folder of its file."""
    for path in map(Path, names):
        records = json_records(read_user_text(path, encoding), path)
        for place, record in all_records(records, path, "records", "Add one."):
            if not isinstance(record, dict) or key not in record:
                raise InputError(f'{path}, {place}: "{key}" is missing.', f'Write it as {{"{key}": "..."}}.')
            checked_text(record[key], f'{path}, {place}: "{key}"')
            yield path.parent, record


def _local(name: str, folder: Path) -> Path:
    if is_address(name):
        raise InputError(f"{excerpt(name)} is a web address.", "Download the file, and give its path.")
    return folder / name


def _chosen(items: Sequence[Item], flags: Namespace) -> Iterator[tuple[int, Item]]:
    for index in dict.fromkeys(flags.prompt_index or range(len(items))):
        if not 0 <= index < len(items):
            raise InputError(
                f"-pi/--prompt_index {index} is not among the {counted(len(items), 'prompt')}.",
                f"Give 0 to {len(items) - 1}.",
            )
        yield index, items[index]
