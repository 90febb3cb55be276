"""Load a Hugging Face checkpoint only if it holds the whole model.

transformers fills every tensor that it does not find with random numbers, and only logs that it did.
"""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from ovbench.schema.errors import InputError
from ovbench.schema.model import Kind
from ovbench.schema.text import counted, listed

_MOST_NAMES = 3


def load_whole(
    from_pretrained: Callable[..., Any],
    typed: str,
    kind: Kind,
    may_lack: tuple[str, ...] = (),
    **options: Any,
) -> Any:
    """Call transformers' loader, and refuse weights that are missing, misshapen or left out of the model.

    `typed` is the model as the user named it, for messages. `may_lack` has the ends of the names of tensors
    that are never used.
    """
    # Wrong shapes are refused below, since transformers' own error does not name the tensors.
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        model, report = from_pretrained(**options)
    except FileNotFoundError as error:
        name = Path(error.filename or str(error)).name
        raise InputError(f"{typed} is incomplete: {name} is missing.", "Fetch the model again.") from error

    lacking = [name for name in report["missing_keys"] if not name.endswith(may_lack)]
    missing = sorted(name for name in lacking if _is_needed(name, kind))
    if missing:
        raise _missing_tensors_error(typed, missing, report["unexpected_keys"])
    misshapen = sorted(_mismatched_name(entry) for entry in report["mismatched_keys"])
    if misshapen:
        raise InputError(
            f"the weights of {typed} do not fit its config.json: the shape differs for "
            f"{counted(len(misshapen), 'tensor')} ({listed(misshapen, _MOST_NAMES)}).",
            "Use the config.json that was saved with them. After adding tokens, check its vocab_size.",
        )
    dropped = sorted(name for name in report["unexpected_keys"] if _would_change_output(model, name))
    if dropped:
        raise InputError(
            f"the weights of {typed} do not fit its config.json, which has no place for "
            f"{counted(len(dropped), 'tensor')} of its layers ({listed(dropped, _MOST_NAMES)}). "
            "The model would run without them.",
            "Use the config.json that was saved with them, and check its number of layers and its biases. "
            "If they are meant to go, load the model with transformers and save it again.",
        )
    return model


def _mismatched_name(entry: str | tuple[str, Any, Any]) -> str:
    # transformers 5 gives each name together with its two shapes, and some releases of 4 the name alone.
    return entry if isinstance(entry, str) else entry[0]


def _would_change_output(model: Any, name: str) -> bool:
    """Tell whether a tensor that the model did not load would have changed its output.

    The bias of a linear layer or a further layer would. A spare head or a stored buffer would not.
    """
    import torch

    *path, leaf = name.split(".")
    # Names start with a prefix such as "model" in a model with a head, and lack it in a bare model. The
    # checkpoint and the loaded model may be one of each.
    prefix = model.base_model_prefix
    if path and path[0] == prefix and not hasattr(model, prefix):
        path = path[1:]
    module = model
    if path and not hasattr(model, path[0]):
        module = model.base_model
    for part in path:
        if isinstance(module, torch.nn.ModuleList) and part.isdigit() and int(part) >= len(module):
            # The layers of multi-token prediction only draft further tokens, and are stored after the others.
            draft_layers = getattr(model.config, "num_nextn_predict_layers", None) or 0
            return int(part) >= len(module) + draft_layers
        module = getattr(module, part, None)
    return leaf == "bias" and isinstance(module, torch.nn.Linear)


def _is_needed(name: str, kind: Kind) -> bool:
    """Tell whether the model would be wrong if this tensor were missing from its checkpoint."""
    # An embedding is made from the token vectors, so many embedders are saved without BERT's pooler.
    if kind == "embedding" and name.startswith("pooler."):
        return False
    # Rotary frequencies are computed from the config.
    return not name.endswith(".inv_freq")


def _missing_tensors_error(typed: str, missing: list[str], unused: Collection[str]) -> InputError:
    cause = (
        f"the weights of {typed} lack {counted(len(missing), 'tensor')} of the model "
        f"({listed(missing, _MOST_NAMES)}), which would be filled with random numbers."
    )
    if prefix := _extra_prefix(missing, unused):
        return InputError(
            f'{cause} Its names start with "{prefix}", as when a model is saved inside a wrapper such as '
            "torch.compile.",
            "Remove that prefix from the names, or call save_pretrained on the unwrapped model.",
        )
    if unused:
        cause += f" It holds others, which the model does not use ({listed(sorted(unused), _MOST_NAMES)})."
    return InputError(
        cause,
        "Give the whole model as save_pretrained writes it, with its head and its own config.json.",
    )


def _extra_prefix(missing: list[str], unused: Collection[str]) -> str | None:
    """Find a prefix by which an unused tensor's name differs from a missing one's, or return None."""
    wanted = set(missing)
    for name in sorted(unused):
        parts = name.split(".")
        for cut in range(1, len(parts)):
            if ".".join(parts[cut:]) in wanted:
                return ".".join(parts[:cut]) + "."
    return None
