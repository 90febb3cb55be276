"""Write the `profile` command that looks into a slowdown, for `compare` and `history` to print."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ovbench.analysis.rows import SpeedRow
from ovbench.devices import kind_of
from ovbench.schema.axes import AXES, NAMED_PROPERTIES
from ovbench.schema.case import Case
from ovbench.schema.options import option_name
from ovbench.schema.plan import Plan
from ovbench.schema.text import shell_line

# These options of an export take one value for all cases, which is B's where the sides differ.
_EXPORT_KEYS = ("group_size", "ratio", "calibration")
_EXPORT_SWITCHES = ("symmetric", "random_weights", "trust_remote_code")
_CURRENT = "current"
_PLACEHOLDER = "PYTHON_A"


class Setup(NamedTuple):
    """What it takes to run one side of a slowdown again."""

    case: Case
    plan: Plan
    chosen: dict[str, object]
    """What the runtime chose where the case did not, by an option's key or an OpenVINO property."""
    openvino_version: str | None
    input_tokens: int
    batch: int


class Advice(NamedTuple):
    lead: str
    command: str


def setup_of(row: SpeedRow) -> Setup | None:
    """Return the setup of a row, or None if `profile` could not do the same work."""
    plan = row.record.plan
    case = row.case
    description = row.description
    # Only a language model has samples.
    if not (plan and description and row.samples and row.runs_in_worker):
        return None
    if kind_of(case.device) not in ("CPU", "GPU"):
        return None
    has_more_than_steps = case.lora or case.speculation or case.prefix_cache or case.scheduler_config
    if has_more_than_steps or row.workload.image_count or row.workload.beams > 1:
        return None
    chosen = {key: row[key] for key in ("threads", "attention", "kv_precision")} | description.effective
    return Setup(case, plan, chosen, row["openvino_version"], round(row["input_tokens"]), row["batch"])


def advice_on(a: Setup | None, b: Setup | None) -> Advice | None:
    """Return the command that profiles both sides, with a few words to stand before it."""
    if not (a and b):
        return None
    sides = (a, b)
    models = list(dict.fromkeys(side.case.model.source for side in sides))
    values_by_option = {**dict(_export_options(sides)), **dict(_device_options(sides))}
    lead = "To see which part of the model makes the difference"

    if a.case.python or b.case.python:
        values_by_option["--python"] = [*(a.plan.python or [_CURRENT]), *(b.plan.python or [_CURRENT])]
    elif a.openvino_version != b.openvino_version:
        values_by_option["--python"] = [_PLACEHOLDER, _CURRENT]
        lead += f", with an environment that has OpenVINO {a.openvino_version} as {_PLACEHOLDER}"

    words = ["ovbench", "profile", *models]
    has_two_cases = len(models) > 1
    for option, values in values_by_option.items():
        distinct = list(dict.fromkeys(_as_typed(option, value) for value in values))
        has_two_cases = has_two_cases or len(distinct) > 1
        words += _option_words(option, distinct)
    words += ["--input-tokens", str(b.input_tokens)]
    if b.batch > 1:
        words += ["--batch", str(b.batch)]
    if not has_two_cases:
        lead = "To see where the time goes"
    return Advice(f"{lead}:", shell_line(words))


def _export_options(sides: Sequence[Setup]) -> Iterator[tuple[str, list[object]]]:
    """Yield the options with which the runs exported their models."""
    for key in ("weights", "compression"):
        # Where one run left it to the default, the same model needs that default spelled out.
        sources = {side.case.model.source for side in sides if getattr(side.plan, key)}
        values = [AXES[key].value_in(side.case) for side in sides if side.case.model.source in sources]
        if any(values):
            yield option_name(key), [value for value in values if value]
    for side in sides:
        for key in _EXPORT_KEYS:
            if getattr(side.plan, key) is not None:
                yield option_name(key), [getattr(side.plan, key)]
        for key in _EXPORT_SWITCHES:
            if getattr(side.plan, key):
                yield option_name(key), []


def _device_options(sides: Sequence[Setup]) -> Iterator[tuple[str, list[object]]]:
    """Yield each setting that either side gave. For a side that did not, the runtime's choice stands in."""
    devices: list[object] = [side.case.device for side in sides]
    if set(devices) != {"CPU"}:
        yield "--device", devices

    for key in ("threads", *NAMED_PROPERTIES):
        asked = [AXES[key].value_in(side.case) for side in sides]
        yield from _with_chosen(option_name(key), key, asked, sides)
    properties = dict.fromkeys(name for side in sides for name in side.case.properties)
    for name in properties:
        if name not in NAMED_PROPERTIES.values():
            asked = [side.case.properties.get(name) for side in sides]
            yield from _with_chosen(f"--set {name}", name, asked, sides)


def _with_chosen(
    option: str, key: str, asked: Sequence[object], sides: Sequence[Setup]
) -> Iterator[tuple[str, list[object]]]:
    if all(value is None for value in asked):
        return
    values = []
    for value, side in zip(asked, sides, strict=True):
        values.append(side.chosen.get(key) if value is None else value)
    yield option, [value for value in values if value is not None]


def _as_typed(option: str, value: object) -> str:
    if not isinstance(value, bool):
        return str(value)
    if option.startswith("--set"):
        return "YES" if value else "NO"
    return "on" if value else "off"


def _option_words(option: str, values: Sequence[str]) -> list[str]:
    """Write an option with its values. `option` may be "--set NAME", and a switch has no values."""
    flag, _, name = option.partition(" ")
    if not values:
        return [flag]
    joined = ",".join(values)
    return [flag, f"{name}={joined}" if name else joined]
