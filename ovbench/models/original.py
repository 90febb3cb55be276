"""A Hugging Face model as it was published, for transformers to load."""

from importlib.util import find_spec

from ovbench.host.extras import install_hint
from ovbench.models import config as configs
from ovbench.models.disk import hash_files, require_space
from ovbench.models.source import Source, weight_files
from ovbench.schema.errors import InputError
from ovbench.schema.model import LocalModel, ModelInfo
from ovbench.schema.progress import Progress


def original(source: Source, progress: Progress) -> LocalModel:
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
