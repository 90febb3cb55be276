"""The commands `ovbench export` and `ovbench cache`.

A recipe says how a model's weights are stored and compressed. Each command imports its work when it runs,
so that --help stays quick.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import App, Parameter

from ovbench.cli.option_group import help_section
from ovbench.schema.errors import InputError
from ovbench.schema.options import OPTIONS
from ovbench.schema.text import shell_line

if TYPE_CHECKING:
    from ovbench.schema.model import Recipe

cache = App(name="cache", help="List or clear the exported models that ovbench keeps.")


@help_section("Export", 1)
@dataclass(frozen=True, kw_only=True)
class RecipeOptions:
    weights: Literal["fp32", "fp16", "int8", "int4", "int4-npu"] | None = None
    "How to store the weights; int8 unless told. int4-npu is the symmetric int4 that NPUs need."
    group_size: Annotated[int | None, Parameter(allow_leading_hyphen=True)] = None
    "For int4: weights that share one scale, or -1 for a whole output channel. Chosen to fit unless told."
    ratio: float | None = None
    "For int4: the share of weights that become int4, the rest being int8; 1 unless told."
    symmetric: bool = False
    "For int8 and int4: quantize without zero points."
    compression: Literal["plain", "awq", "awq+scale", "gptq", "preset"] | None = None
    "For int4: plain (default) only rounds, and preset is optimum-cli's recipe. The rest fit to a text."
    calibration: Annotated[str | None, Parameter(metavar="FILE", help=OPTIONS["calibration"].help)] = None
    encoding: Annotated[str | None, Parameter(metavar="NAME")] = None
    "Of that file, if it is not Unicode. Without it, one is guessed."
    trust_remote_code: Annotated[bool, Parameter(help=OPTIONS["trust_remote_code"].help)] = False

    def read(self, *, random_weights: bool = False) -> tuple["Recipe | None", str | None]:
        """Check the options, and return the recipe and the text of --calibration.

        The recipe is None if no option was given that affects it. It holds only a hash of the text, which
        is None without --calibration.
        """
        from ovbench.models.recipe import check_recipe, read_calibration
        from ovbench.schema.base import content_id
        from ovbench.schema.model import Recipe

        if self.ratio is not None and not math.isfinite(self.ratio):
            raise InputError(
                f"--ratio {self.ratio} is not a number.", "Give one above 0 and at most 1, such as 0.8."
            )
        text = read_calibration(self.calibration, self.encoding) if self.calibration else None
        text_id = content_id(text) if text else None
        recipe = Recipe(
            weights=self.weights or "int8",
            group_size=self.group_size,
            ratio=self.ratio,
            symmetric=self.symmetric or None,
            compression=self.compression,
            calibration=text_id,
            random_weights=random_weights,
        )
        check_recipe(recipe)
        if not self.weights and recipe == Recipe():
            return None, text
        return recipe, text


def export(
    model: str,
    /,
    *,
    options: RecipeOptions | None = None,
    random_weights: bool = False,
    out: Path | None = None,
    json: bool = False,
) -> int:
    """Make stateful OpenVINO IR of a model, and print its folder.

    Parameters
    ----------
    model
        A Hugging Face id or folder. An IR folder, or a Hub repository of one, is checked and used as it is.
    random_weights
        Fetch only the config and tokenizer, and make up the weights. Such a model is only good for timing.
    out
        Write exactly this folder, which must be new or empty. Otherwise the export stays in the cache.
    json
        Print one JSON object with the folder and what is in it.
    """
    from ovbench.cli.console import print_json, print_text, progress_display
    from ovbench.models.deliver import deliver
    from ovbench.models.resolve import locate, materialize

    options = options or RecipeOptions()
    with progress_display() as progress:
        recipe, calibration_text = options.read(random_weights=random_weights)
        source = locate(
            model,
            trust_remote_code=options.trust_remote_code,
            to_run=False,
            random_weights=random_weights,
            any_kind=True,
            may_be_head=True,
        )
        source = replace(source, calibration=calibration_text)
        if source.format != "ir":
            kind = "a GGUF file" if source.format == "gguf" else "a server"
            raise InputError(
                f"{source.name} is {kind}, which the other commands take as it is, with no export.",
                f"Run it: {shell_line(['ovbench', 'run', model])}\n"
                "For OpenVINO IR, export the original Hugging Face model.",
            )
        exported = deliver(source, recipe, out, progress) if out else materialize(source, recipe, progress)
    if json:
        print_json({"path": str(exported.path), **exported.info.model_dump(mode="json")})
    else:
        print_text(str(exported.path))
    return 0


@cache.default
@cache.command(name="list")
def list_exports(*, json: bool = False) -> int:
    """List the cached exports, newest first.

    Parameters
    ----------
    json
        Print one JSON object, with each export's folder.
    """
    from ovbench.cli.console import print_json, print_table, print_text
    from ovbench.models.cache import entries, received_bytes, total_text
    from ovbench.models.disk import cache_root

    exports = entries()
    if json:
        print_json({"cache": str(cache_root()), "exports": [entry.as_json() for entry in exports]})
        return 0
    if exports:
        lines = [entry.as_row() for entry in exports]
        print_table(["model", "weights", "revision", "size", "exported"], lines)
    print_text(f"{total_text(exports, received_bytes())} in {cache_root()}")
    return 0


@cache.command
def clear(model: str | None = None, /, *, json: bool = False) -> int:
    """Remove cached exports. Hugging Face's own cache of downloads is left alone.

    Parameters
    ----------
    model
        The id, folder or listed name of the model whose exports to remove. Without it, all are removed,
        with the exporter's other transformers and what fleets have sent.
    json
        Print one JSON object with what was removed.
    """
    from ovbench.cli.console import print_json, print_text, progress_display
    from ovbench.models import cache as exports

    # Models that other machines of a fleet have sent here are removed only when the whole cache is.
    received_bytes = exports.received_bytes() if model is None else 0
    with progress_display() as progress:
        removed = exports.clear(model, progress)
    if json:
        print_json({"removed": [entry.as_json() for entry in removed]})
    else:
        print_text(f"removed {exports.total_text(removed, received_bytes)}")
    return 0
