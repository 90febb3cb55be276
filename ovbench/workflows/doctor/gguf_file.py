"""What a GGUF file states, and what the runtime will make of it."""

from ovbench.analysis.diagnosis.facts import Declared
from ovbench.models.gguf.header import wanted_bos
from ovbench.models.gguf.model import Gguf, read_gguf
from ovbench.models.gguf.support import misreadings, serve_instead
from ovbench.models.gguf.vocabulary import added_tokens
from ovbench.schema.finding import Finding
from ovbench.schema.model import LocalModel

TEMPLATE_KEY = "tokenizer.chat_template"
PRE_TOKENIZER_KEY = "tokenizer.ggml.pre"
EOS_KEY = "tokenizer.ggml.eos_token_id"


def declared_in(model: Gguf) -> Declared:
    def text(key: str) -> str | None:
        token = model.get(key, int)
        return model.tokens[token] if token is not None and 0 <= token < len(model.tokens) else None

    return Declared(
        added_tokens=added_tokens(model),
        bos_token=text("tokenizer.ggml.bos_token_id"),
        eos_token=text(EOS_KEY),
        adds_bos=wanted_bos(model.metadata) is not None,
    )


def misreading_findings(model: LocalModel) -> list[Finding]:
    """Empty for a model that is no GGUF file."""
    if model.info.format != "gguf":
        return []
    file = read_gguf(model.path, model.info.source)
    found = list(misreadings(file))
    if not found:
        return []
    return [
        Finding(
            code="gguf-misread",
            severity="warning",
            message="OpenVINO GenAI " + ". It also ".join(one.what for one in found) + ". "
            "The timings hold, but its text and scores are not this file's true ones.",
            evidence={"misread": [one.key for one in found]},
            remedy=serve_instead(file),
        )
    ]
