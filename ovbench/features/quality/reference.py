"""Find and open the --reference, the model that each case is compared with.

The reference's next-token distributions are too large for memory, so they are spooled: written to temporary
files, which each case's worker then reads. This file also provides their folder.
"""

import contextlib
import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from ovbench.devices import EXACT
from ovbench.features.quality.session import ScoringSession
from ovbench.features.quality.spans import Windows
from ovbench.features.quality.worker import FLOAT32_BYTES
from ovbench.host.extras import install_on_demand
from ovbench.host.files import scratch_folder
from ovbench.host.installer import install_hint
from ovbench.models import config as configs
from ovbench.models.disk import MOVE_CACHE, Need, cache_root, hash_files, require_space
from ovbench.models.resolve import materialize
from ovbench.models.source import Source, weight_files
from ovbench.schema.backend import Demand
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError, OvbenchError
from ovbench.schema.model import LocalModel, ModelInfo
from ovbench.schema.progress import Progress
from ovbench.worker import calls
from ovbench.worker.supervisor import Worker

_TRANSFORMERS_RUNTIME = "ovbench.features.quality.original"


def find_reference(source: Source, progress: Progress) -> LocalModel:
    """Return the reference as a local model, downloaded if need be. It is never exported."""
    if not source.runs_in_worker:
        raise InputError(
            "a server gives no logits, so it cannot be the --reference.",
            "Give the original Hugging Face model, an IR folder or a GGUF file.",
        )
    if source.needs_export:
        return _published_model(source, progress)
    return materialize(source, None, progress)


@contextlib.contextmanager
def open_reference(
    model: LocalModel, runtime: str, timeout_s: float, progress: Progress, *, trust_remote_code: bool
) -> Iterator[ScoringSession]:
    """Open the reference in a worker of its own, to compute in float32.

    A Hugging Face model runs in transformers. Any other runs in `runtime`, the module that a worker loads.
    """
    in_transformers = model.info.format == "transformers"
    properties = EXACT
    if in_transformers:
        runtime = _TRANSFORMERS_RUNTIME
        properties = {"trust_remote_code": trust_remote_code}
    progress.status(f"loading the reference {model.info.name}")
    with Worker(runtime) as worker:
        try:
            case = Case(label="reference", model=model.info, properties=properties)
            session = ScoringSession(worker, case, model.location, timeout_s, progress)
            if in_transformers:
                # Only loading shows whether the checkpoint is whole, which is to be known before any trial.
                worker.within(timeout_s).call(calls.load_model, Demand(shapes=()))
        except OvbenchError as error:
            raise InputError(
                f"the reference {model.info.source} does not load: {error.cause}", error.fix
            ) from None
        yield session


def require_spool_room(model: LocalModel, windows: Windows) -> None:
    """Raise an error unless the cache's disk has room for the model's distribution at every token."""
    size_bytes = FLOAT32_BYTES * len(windows.ids) * (model.info.vocab_size or 0)
    fix = f"Score fewer windows with --limit. Or: {MOVE_CACHE}"
    require_space(Need("storing the reference's logits", cache_root(), size_bytes, fix))


@contextlib.contextmanager
def spool_folder() -> Iterator[Path]:
    """Provide a temporary folder for the reference's distributions.

    It is in the cache if that can be written to, since the system's temporary folder may be held in RAM.
    """
    with contextlib.suppress(OSError):
        cache_root().mkdir(parents=True, exist_ok=True)
    parent = cache_root() if os.access(cache_root(), os.W_OK) else None
    with scratch_folder(parent) as folder:
        yield folder


def _published_model(source: Source, progress: Progress) -> LocalModel:
    """Fetch and describe a Hugging Face model as it was published, to be run in transformers."""
    install_on_demand("export")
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
