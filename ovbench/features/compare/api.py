"""ovbench.compare"""

import json
import os
from pathlib import Path
from typing import Any

from ovbench.features.compare.gate import Criteria
from ovbench.features.compare.report import comparison_json
from ovbench.features.compare.run import compare_sides
from ovbench.schema.errors import InputError
from ovbench.schema.plan import Plan, nearest_key, parse_settings


def compare(
    *sides: str | os.PathLike[str], out: str | os.PathLike[str] | None = None, **options: object
) -> dict[str, Any]:
    """Compare two models or results as `ovbench compare` does, and return what its --json prints.

    `options` are its options, spelled as in a Plan: fail_slower="5%", threads=[1, 2].
    """
    verdict = {key: options.pop(key) for key in Criteria.model_fields if key in options}
    for key in options.keys() - Plan.model_fields.keys():
        nearest = nearest_key(key, [*Criteria.model_fields, *Plan.model_fields])
        raise InputError(f"compare has no option {key}.", f"The nearest one is {nearest}.")
    folder = None if out is None else Path(out)
    compared = comparison_json(
        *compare_sides(
            [os.fspath(side) for side in sides], options, parse_settings(Criteria, verdict), folder
        )
    )
    # With lists where it has tuples, as a reader of the JSON gets it.
    return dict(json.loads(json.dumps(compared)))
