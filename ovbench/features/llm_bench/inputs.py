"""Read the prompts, pictures, recordings and documents that the flags of `ovbench llm-bench` name.

`flags` is the parsed command line, with its `task` already settled.
"""

# os.path, since pathlib raises on a name that is too long.
# ruff: noqa: PTH112
import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ovbench.features.llm_bench.iterations import prompt_id
from ovbench.features.llm_bench.tasks import CHAT, DOCUMENTS, TASKS, VISION
from ovbench.inputs.json_records import json_records
from ovbench.inputs.pictures import describe_picture
from ovbench.inputs.prompts import load_prompts, prompts_from_texts
from ovbench.inputs.records import all_records, checked_text
from ovbench.inputs.text import read_user_text, without_fence
from ovbench.schema.address import is_address
from ovbench.schema.case import Prompt, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_TURNS
from ovbench.schema.text import counted, excerpt

Item = TypeVar("Item")


class _Record(NamedTuple):
    """One object of a JSON Lines file."""

    values: dict[str, Any]
    folder: Path
    """The folder of the file, from which the paths in the object start."""


def prompts_of(flags: Namespace) -> list[Prompt]:
    """Return the prompts that the flags choose, with llm_bench's ids: P0, P1 and so on, or C0 for a chat."""
    is_chat = flags.task == CHAT
    if flags.prompt_file:
        prompts: list[Prompt] = []
        for file in flags.prompt_file:
            prompts += load_prompts(file, flags.encoding)
    else:
        prompts = [_command_line_prompt(flags)]
    chosen = []
    for index, prompt in _choose_by_index(prompts, flags):
        if prompt.tools or prompt.recorded or any(message.tool_calls for message in prompt.history):
            raise InputError(
                f"prompt {index} has tools or recorded turns, which llm_bench's reports have no place for.",
                "Measure it with `ovbench run --prompts FILE`.",
            )
        if len(prompt.turns) > 1 and not is_chat:
            raise InputError(f"prompt {index} is a list of turns.", f"Add -t {CHAT}.")
        if prompt.history and not is_templated(flags):
            raise InputError(
                f"prompt {index} has a system prompt or earlier messages, which need a chat template.",
                "Add --apply_chat_template, or remove them.",
            )
        if prompt.images and TASKS[flags.task].kind != "vision":
            raise InputError(f"prompt {index} has a picture.", f"Give -t {VISION}, or remove it.")
        chosen.append(prompt.model_copy(update={"id": prompt_id(index, chat=is_chat)}))
    return chosen


def is_templated(flags: Namespace) -> bool:
    """Tell whether the prompts go through the model's chat template."""
    return flags.task in (CHAT, VISION) or bool(flags.apply_chat_template)


def workloads_beyond_plan(flags: Namespace) -> list[Workload] | None:
    """Return the workloads of the tasks that a Plan cannot describe, and None for any other task.

    A Plan (the options of `ovbench run`) cannot give each recording its own language, and takes a reranker's
    documents only from a single file.
    """
    kind = TASKS[flags.task].kind
    if kind == "reranking":
        return _reranking_workloads(flags)
    if kind == "speech":
        return list(_speech_workloads(flags))
    return None


def _command_line_prompt(flags: Namespace) -> Prompt:
    """Make the prompt of -p or the default one, with its pictures. --chat_iter N repeats it as N turns."""
    turn_count = 1 if flags.chat_iter is None else flags.chat_iter
    if not 0 < turn_count <= MAX_TURNS:
        raise InputError(f"--chat_iter cannot be {turn_count}.", f"Give 1 to {MAX_TURNS:,}.")
    pictures = _picture_paths(flags.media or flags.images)
    if flags.prompt is not None:
        text = flags.prompt
    elif pictures:
        text = "Describe image"
    else:
        text = TASKS[flags.task].prompt
    (prompt,) = prompts_from_texts([text])
    images = tuple(describe_picture(picture) for picture in pictures)
    return prompt.model_copy(update={"turns": prompt.turns * turn_count, "images": images})


def _picture_paths(name: str | None) -> list[Path]:
    """Return the one picture that is named, or all the files of a folder."""
    if not name:
        return []
    path = _local_path(name, Path())
    if not os.path.isdir(path):
        return [path]
    pictures = sorted(path.iterdir())
    if not pictures:
        raise InputError(f"the folder {path} is empty.", "Put pictures into it.")
    return pictures


def _reranking_workloads(flags: Namespace) -> list[Workload]:
    """Pair each prompt, as the query, with all the documents."""
    records = _read_records(flags.texts_file or (), "text", flags.encoding)
    texts_from_files = [record.values["text"] for record in records]
    texts = texts_from_files or flags.texts or DOCUMENTS
    documents = tuple(checked_text(text, "a text") for text in texts)
    return [Workload(prompt=query, documents=documents, max_new_tokens=1) for query in prompts_of(flags)]


def _speech_workloads(flags: Namespace) -> Iterator[Workload]:
    """Yield a workload for each chosen recording: those of the prompt files, --media, or the built-in one."""
    from ovbench.pipelines.speech.run import recording_named
    from ovbench.pipelines.speech.sound import describe_recording

    records = list(_read_records(flags.prompt_file or (), "media", flags.encoding))
    if not records:
        recording = flags.media or str(files("ovbench.pipelines.speech") / "built_in.ogg")
        records = [_Record({"media": recording}, Path())]
    for index, record in _choose_by_index(records, flags):
        audio = describe_recording(_local_path(record.values["media"], record.folder))
        language = checked_text(record.values.get("language", "en"), f"the language of recording {index}")
        prompt = recording_named(prompt_id(index, chat=False))
        # A language may be given as Whisper's token for it, such as <|en|>.
        yield Workload(prompt=prompt, audio=audio, language=language.strip("<|>").lower())


def _read_records(file_names: Sequence[str], key: str, encoding: str | None) -> Iterator[_Record]:
    """Yield the objects of JSON Lines files, and refuse one that has no text under `key`."""
    for file_name in file_names:
        path = Path(file_name)
        text = without_fence(read_user_text(path, encoding))
        records = json_records(text, path)
        for place, record in all_records(records, path, "records", "Add one."):
            if not isinstance(record, dict) or key not in record:
                raise InputError(f'{path}, {place}: "{key}" is missing.', f'Write it as {{"{key}": "..."}}.')
            checked_text(record[key], f'{path}, {place}: "{key}"')
            yield _Record(record, path.parent)


def _local_path(name: str, folder: Path) -> Path:
    """Return the path that a name has from `folder`, and refuse a web address."""
    if is_address(name):
        raise InputError(f"{excerpt(name)} is a web address.", "Download the file, and give its path.")
    return folder / name


def _choose_by_index(items: Sequence[Item], flags: Namespace) -> Iterator[tuple[int, Item]]:
    """Yield the index and the item for each distinct --prompt_index, or for all items without that flag."""
    indexes = flags.prompt_index or range(len(items))
    for index in dict.fromkeys(indexes):
        if not 0 <= index < len(items):
            raise InputError(
                f"-pi/--prompt_index {index} is not among the {counted(len(items), 'prompt')}.",
                f"Give 0 to {len(items) - 1}.",
            )
        yield index, items[index]
