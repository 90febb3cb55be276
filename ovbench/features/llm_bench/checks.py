"""Check the values that were read from another tool's report, and word the errors.

`place` is where the values stand, such as "report.csv, line 3". Each error starts with it.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from ovbench.features.llm_bench.formats import Iteration
from ovbench.schema.errors import InputError
from ovbench.schema.input_limits import MAX_RECORDS
from ovbench.schema.text import excerpt

Model = TypeVar("Model", bound=BaseModel)
AS_WRITTEN = "Give the report as the tool wrote it."
_REPORT_DECIMALS = 5  # Of the times in llm_bench's reports.
_TIME_TOLERANCE = 0.01  # As a share of the whole call's time.


def validated(
    model_class: type[Model], values: Mapping[str, object], place: str, field_name: Callable[[str], str] = str
) -> Model:
    """Build a pydantic model from the values, or raise an InputError about the first one that is wrong.

    `field_name` gives the name that a field has in the user's file.
    """
    try:
        return model_class.model_validate(values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    name = field_name(str(error["loc"][0]))
    if error["type"] == "missing":
        raise InputError(f"{place}: {name} is missing.", AS_WRITTEN)
    value = excerpt(str(error["input"]))
    problem = error["msg"].removeprefix("Input ").split(",")[0]
    raise InputError(f'{place}: {name} is "{value}", but {problem}.', AS_WRITTEN)


def validated_generation(
    values: Mapping[str, object], place: str, field_name: Callable[[str], str] = str
) -> Iteration:
    """Build one line of a report of llm_bench, and refuse it unless its task was to generate text.

    The reports of all tasks have the same columns, so the task shows only in which columns are empty.
    """
    if "input_size" not in values:
        raise not_generation_error(f"{place}: input_size is missing, as in speech to text")
    if "output_size" not in values:
        raise not_generation_error(f"{place}: output_size is missing, as in embedding or reranking")
    line = validated(Iteration, values, place, field_name)
    if line.output_size and line.latency is None and line.first_latency is None:
        raise not_generation_error(f"{place}: the latencies are missing, as in text to speech")
    return line


def not_generation_error(cause: str) -> InputError:
    return InputError(
        f"{cause}, and only reports of text generation can be read.",
        "For speech, embedding or reranking, measure with `ovbench llm-bench` and the same flags, and give "
        "its result folder.",
    )


def check_count(measurements: int, path: Path) -> None:
    """Refuse a file that holds too many measurements."""
    if measurements > MAX_RECORDS:
        raise InputError(
            f"{path} holds more than {MAX_RECORDS:,} measurements.", "Split it into smaller files."
        )


def check_times(
    line: Iteration,
    place: str,
    fix: str,
    *,
    time_decimals: int = _REPORT_DECIMALS,
    latency_decimals: int = _REPORT_DECIMALS,
) -> None:
    """Refuse a line whose figures contradict each other, as they do when a cell was damaged or shifted.

    `fix` is the advice that the error gives. `time_decimals` and `latency_decimals` say how precisely the
    file gives `generation_time` and `latency`, so that their rounding is not taken for a contradiction.
    """
    call_ms = 1000 * line.generation_time
    time_resolution_s = 10.0**-time_decimals
    latency_resolution_ms = 10.0**-latency_decimals
    # Rounding moves a number by up to half its resolution, and `latency` counts once for each token.
    rounding_ms = (1000 * time_resolution_s + line.outputs * latency_resolution_ms) / 2
    slack_ms = _TIME_TOLERANCE * call_ms + rounding_ms

    first_token_ms = line.first_latency or 0
    if line.chat_idx is not None:
        # In a chat, llm_bench divides this time by the input tokens.
        first_token_ms *= line.input_size or 1
    later_tokens_ms = (line.second_avg_latency or 0) * (line.steps - 1)

    if line.input_size % line.batch_size:
        problem = f"{line.input_size} input tokens cannot be a batch of {line.batch_size}"
    elif line.latency and abs(line.latency * line.outputs - call_ms) > slack_ms:
        problem = f"{line.outputs:g} tokens at {line.latency:g} ms do not take {line.generation_time:g} s"
    elif first_token_ms + later_tokens_ms > 2 * (call_ms + slack_ms):
        problem = f"its first and second token latencies do not fit into {line.generation_time:g} s"
    else:
        return
    raise InputError(f"{place} contradicts itself: {problem}.", fix)
