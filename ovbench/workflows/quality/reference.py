"""The model that the others are held against. It runs once, and its logits wait on disk."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from ovbench.host.scratch import scratch_folder
from ovbench.models.disk import MOVE_CACHE, Need, cache_root, require_space
from ovbench.models.original import original
from ovbench.models.resolve import Source, materialize
from ovbench.schema.case import Case, Scalar
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.model import LocalModel
from ovbench.schema.progress import Progress
from ovbench.schema.text import excerpt
from ovbench.schema.trial import Output
from ovbench.worker.supervisor import Worker
from ovbench.workflows.quality.spans import Windows
from ovbench.workflows.quality.subject import Subject, checked

GREEDY_OPENINGS, GREEDY_TOKENS = 8, 32
_TRANSFORMERS_RUNTIME = "ovbench.backends.original"
# With the runtime's defaults, a case that shared their rounding would look better than one without it.
EXACT: dict[str, Scalar] = {
    "INFERENCE_PRECISION_HINT": "f32",
    "KV_CACHE_PRECISION": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
}


@dataclass(frozen=True)
class Answers:
    """What the reference made of the text."""

    log_probs: list[float]
    files: list[str]
    """One for each window."""
    continuations: list[tuple[tuple[int, ...], Output]] = field(default_factory=list)


def find_reference(source: Source, progress: Progress) -> LocalModel:
    if source.format == "server":
        raise InputError(
            "a server gives no logits, so it cannot be the --reference.",
            "Give the original Hugging Face model, an IR folder or a GGUF file.",
        )
    return original(source, progress) if source.needs_export else materialize(source, None, progress)


@contextlib.contextmanager
def open_reference(
    model: LocalModel, runtime: str, timeout_s: float, progress: Progress, *, trust_remote_code: bool
) -> Iterator[Subject]:
    properties = EXACT
    if model.info.format == "transformers":
        runtime, properties = _TRANSFORMERS_RUNTIME, {"trust_remote_code": trust_remote_code}
    progress.status(f"loading the reference {model.info.name}")
    with Worker(runtime) as worker:
        try:
            case = Case(label="reference", model=model.info, properties=properties)
            subject = Subject(worker, case, model.location, timeout_s, progress)
        except OvbenchError as error:
            raise InputError(
                f"the reference {model.info.source} does not load: {error.cause}", error.fix
            ) from None
        yield subject


def require_spool_room(model: LocalModel, windows: Windows) -> None:
    size = 4 * len(windows.ids) * (model.info.vocab_size or 0)
    fix = f"Score fewer windows with --limit. Or: {MOVE_CACHE}"
    require_space(Need("storing the reference's logits", cache_root(), size, fix))


@contextlib.contextmanager
def spool_folder() -> Iterator[Path]:
    """In the cache, since the system's temporary folder may be memory."""
    with contextlib.suppress(OSError):
        cache_root().mkdir(parents=True, exist_ok=True)
    parent = cache_root() if os.access(cache_root(), os.W_OK) else None
    with scratch_folder(parent) as folder:
        yield folder


def spool_text(reference: Subject, windows: Windows, folder: Path) -> Answers:
    log_probs, files = list[float](), list[str]()
    for number, span in enumerate(windows, start=1):
        reference.show("reading the text", len(log_probs), len(windows.ids))
        files.append(str(folder / f"{number}.f32"))
        log_probs += checked(reference.spool(span, files[-1]), f"window {number} of the text")
    return Answers(log_probs, files)


def take_answers(reference: Subject, windows: Windows, folder: Path) -> Answers:
    spooled = spool_text(reference, windows, folder)
    continuations, openings = [], _openings(windows)
    for done, ids in enumerate(openings):
        reference.show("continuing the text", done, len(openings))
        continuations.append((ids, reference.generate(ids, greedy_tokens(windows))))
    return replace(spooled, continuations=continuations)


def greedy_tokens(windows: Windows) -> int:
    return min(GREEDY_TOKENS, windows.window // 2)


def first_difference(subject: Subject, ours: Windows, theirs: Windows) -> str | None:
    """Where two tokenizers first split the text differently."""
    if ours.ids == theirs.ids:
        return None
    at = len(os.path.commonprefix([ours.ids, theirs.ids]))  # noqa: RUF071 - these are ids, not paths
    return f'at token {at + 1:,}, near "{excerpt(subject.decode(ours.ids[max(0, at - 3) : at + 4]), 40)}"'


def _openings(windows: Windows) -> list[tuple[int, ...]]:
    """Passages from all over the text."""
    length, ids = greedy_tokens(windows), windows.ids[len(windows.start) :]
    count = max(1, min(GREEDY_OPENINGS, len(ids) // length))
    starts = (number * len(ids) // count for number in range(count))
    return [(*windows.start, *ids[start : start + length])[:length] for start in starts]
