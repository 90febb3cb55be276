"""The function `ovbench.compare` of the Python API."""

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
    verdict_options = {key: options[key] for key in Criteria.model_fields if key in options}
    plan_fields = {key: value for key, value in options.items() if key not in Criteria.model_fields}
    for key in plan_fields:
        if key not in Plan.model_fields:
            nearest = nearest_key(key, [*Criteria.model_fields, *Plan.model_fields])
            raise InputError(f"compare has no option {key}.", f"The nearest one is {nearest}.")
    out_folder = None if out is None else Path(out)
    side_names = [os.fspath(side) for side in sides]
    criteria = parse_settings(Criteria, verdict_options)
    compared, folder = compare_sides(side_names, plan_fields, criteria, out_folder)
    # The round trip turns tuples into lists, as a reader of the JSON gets them.
    json_text = json.dumps(comparison_json(compared, folder))
    return dict(json.loads(json_text))
