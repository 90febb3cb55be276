"""The reference that models are compared with, and the raw scores of one model beside it."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path

from ovbench.devices import EXACT
from ovbench.features.quality.session import ScoringSession, Windows, checked
from ovbench.host.files import scratch_folder
from ovbench.host.machine import install_hint
from ovbench.inputs.choice_items import Item
from ovbench.models import config as configs
from ovbench.models.disk import MOVE_CACHE, Need, cache_root, hash_files, require_space
from ovbench.models.resolve import materialize
from ovbench.models.source import Source, weight_files
from ovbench.pipelines.text.protocols import Span
from ovbench.schema.backend import Demand
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError, OvbenchError, UnavailableError
from ovbench.schema.model import LocalModel, ModelInfo
from ovbench.schema.progress import Progress
from ovbench.schema.quality import (
    ChoiceScore,
    Continuations,
    Divergence,
    GreedyOutputs,
    ScoredItem,
    TextScore,
)
from ovbench.schema.trial import Output
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker

_GREEDY_OPENINGS, _GREEDY_TOKENS = 8, 32
_TRANSFORMERS_RUNTIME = "ovbench.features.quality.original"


@dataclass(frozen=True)
class ReferenceOutput:
    """What the reference made of the text, once for all cases."""

    log_probs: list[float]
    files: list[str]
    """Its log-probabilities of the whole vocabulary, in one file for each window."""
    continuations: list[tuple[tuple[int, ...], Output]] = field(default_factory=list)


def find_reference(source: Source, progress: Progress) -> LocalModel:
    if not source.runs_in_worker:
        raise InputError(
            "a server gives no logits, so it cannot be the --reference.",
            "Give the original Hugging Face model, an IR folder or a GGUF file.",
        )
    return _original(source, progress) if source.needs_export else materialize(source, None, progress)


@contextlib.contextmanager
def open_reference(
    model: LocalModel, runtime: str, timeout_s: float, progress: Progress, *, trust_remote_code: bool
) -> Iterator[ScoringSession]:
    properties = EXACT
    if model.info.format == "transformers":
        runtime, properties = _TRANSFORMERS_RUNTIME, {"trust_remote_code": trust_remote_code}
    progress.status(f"loading the reference {model.info.name}")
    with Worker(runtime) as worker:
        try:
            case = Case(label="reference", model=model.info, properties=properties)
            session = ScoringSession(worker, case, model.location, timeout_s, progress)
            if model.info.format == "transformers":
                # Only loading shows whether the checkpoint is whole, which is to be known before any trial.
                worker.within(timeout_s).call(calls.load_model, Demand(shapes=()))
        except OvbenchError as error:
            raise InputError(
                f"the reference {model.info.source} does not load: {error.cause}", error.fix
            ) from None
        yield session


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


def spool_text(reference: ScoringSession, windows: Windows, folder: Path) -> ReferenceOutput:
    log_probs, files = list[float](), list[str]()
    for number, span in enumerate(windows, start=1):
        reference.show("reading the text", len(log_probs), len(windows.ids))
        files.append(str(folder / f"{number}.f32"))
        log_probs += checked(reference.spool(span, files[-1]), f"window {number} of the text")
    return ReferenceOutput(log_probs, files)


def run_reference(
    reference: ScoringSession, windows: Windows, folder: Path, limit: int | None
) -> ReferenceOutput:
    spooled = spool_text(reference, windows, folder)
    continuations, openings = [], _openings(windows, limit)
    for done, ids in enumerate(openings):
        reference.show("continuing the text", done, len(openings))
        continuations.append((ids, reference.generate(ids, _greedy_tokens(windows))))
    return replace(spooled, continuations=continuations)


def score_text(session: ScoringSession, windows: Windows, reference: ReferenceOutput | None) -> TextScore:
    log_probs: list[float] = []
    for number, values in enumerate(session.score(windows, "perplexity"), start=1):
        log_probs += checked(values, f"window {number} of the text")
    return _text_score(log_probs, windows, reference)


def score_choices(session: ScoringSession, items: Sequence[Item], spans: Sequence[Span]) -> ChoiceScore:
    scores = session.score(spans, "choices")
    return ChoiceScore(
        items=tuple(
            ScoredItem(
                answer=item.answer,
                log_likelihoods=tuple(round(sum(checked(next(scores), item.place)), 6) for _ in item.choices),
                characters=tuple(map(len, item.choices)),
            )
            for item in items
        )
    )


def score_by_logits(
    session: ScoringSession, windows: Windows, reference: ReferenceOutput
) -> tuple[TextScore, Divergence]:
    log_probs, kl, same_top = list[float](), list[float](), list[bool]()
    for number, (span, file) in enumerate(zip(windows, reference.files, strict=True), start=1):
        session.show("divergence", len(kl), len(windows.ids))
        diverged = session.diverge(span, file)
        log_probs += checked(diverged.log_probs, f"window {number} of the text")
        kl += checked(diverged.kl, f"window {number} of the text")
        same_top += diverged.same_top
    return _text_score(log_probs, windows, reference), Divergence(kl=tuple(kl), same_top=tuple(same_top))


def continue_openings(session: ScoringSession, windows: Windows, reference: ReferenceOutput) -> GreedyOutputs:
    outputs: list[Continuations] = []
    for opening, theirs in reference.continuations:
        session.show("greedy output", len(outputs), len(reference.continuations))
        ours = session.generate(opening, _greedy_tokens(windows))
        if ours.token_ids is None:
            raise UnavailableError("the server returns no token ids.")
        outputs.append(
            Continuations(
                opening=session.decode(opening),
                text=ours.text,
                token_ids=ours.token_ids,
                reference_text=theirs.text,
                reference_token_ids=theirs.token_ids or (),
            )
        )
    return GreedyOutputs(outputs=tuple(outputs))


def _original(source: Source, progress: Progress) -> LocalModel:
    """A Hugging Face model as it was published, to be run in transformers."""
    if not (find_spec("transformers") and find_spec("torch")):
        raise InputError(
            f"{source.typed} runs in transformers, which is not installed.",
            f"{install_hint('export')}\nOr give an IR folder or a GGUF file.",
        )
    folder = source.folder
    if folder is None:
        from ovbench.models import hub

        require_space(hub.download_need(source))
        folder = hub.download(source, source.files, progress)
        hub.keep_for_offline(source)
    info = ModelInfo(
        source=source.typed,
        name=source.name,
        format="transformers",
        content_hash=hash_files(folder, source.files),
        revision=source.revision,
        architecture=configs.model_type(source.config),
        size_bytes=sum(source.files[name] for name in weight_files(source.files)),
        context_length=source.context_length,
        vocab_size=configs.vocab_size(source.config),
    )
    return LocalModel(folder, info)


def _openings(windows: Windows, limit: int | None) -> list[tuple[int, ...]]:
    """Passages from all over the text."""
    length, ids = _greedy_tokens(windows), windows.ids[len(windows.start) :]
    count = max(1, min(_GREEDY_OPENINGS, limit or _GREEDY_OPENINGS, len(ids) // length))
    starts = (number * len(ids) // count for number in range(count))
    return [(*windows.start, *ids[start : start + length])[:length] for start in starts]


def _greedy_tokens(windows: Windows) -> int:
    return min(_GREEDY_TOKENS, windows.window // 2)


def _text_score(log_probs: Sequence[float], windows: Windows, reference: ReferenceOutput | None) -> TextScore:
    return TextScore(
        log_probs=tuple(log_probs),
        reference_log_probs=tuple(reference.log_probs) if reference else None,
        scored_bytes=windows.scored_bytes,
        window=windows.window,
        stride=windows.stride,
        tokens_hash=windows.tokens_hash,
    )
