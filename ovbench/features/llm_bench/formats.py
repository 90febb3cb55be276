"""One line of an llm_bench report, for reading such reports and for writing them."""

from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt

from ovbench.schema.base import Frozen

Size = Annotated[int, Field(ge=0, lt=2**50)]
Width = Annotated[int, Field(gt=0, lt=2**31)]
# A time that is next to nothing would give a speed without end.
Time = Annotated[float, Field(ge=0, lt=1e12), AfterValidator(lambda time: time if time > 1e-12 else 0.0)]


class Iteration(Frozen):
    """A field has the name of its key in the JSON report. Times are in ms unless they say otherwise."""

    iteration: NonNegativeInt
    """0 is the warm-up."""
    model: str
    framework: str = ""
    device: str
    precision: str = ""
    """The name of a folder on the model's path."""
    num_beams: Width = 1
    batch_size: Width
    prompt_idx: NonNegativeInt
    """In a chat, the turn."""
    chat_idx: NonNegativeInt | None = None

    input_size: Size
    """Over the whole batch. In a chat, only what this turn added."""
    output_size: Size
    """Over the whole batch."""
    infer_count: Size | None = None
    generation_time: Time
    """In seconds."""
    latency: Time | None = None
    first_latency: Time | None = None
    """In a chat, divided by `input_size`, as is `first_infer_latency`."""
    second_avg_latency: Time | None = None
    first_infer_latency: Time | None = None
    second_infer_avg_latency: Time | None = None
    tokenization_time: Time | None = None
    detokenization_time: Time | None = None
    result_md5: tuple[str, ...] = ()
    start: str = ""
    end: str = ""
    max_rss_mem: NonNegativeFloat | None = None
    max_increase_rss_mem: NonNegativeFloat | None = None

    compile_time: Time | None = None
    """In seconds. It and the rest stand only in the first line of a process."""
    initial_rss_mem: NonNegativeFloat | None = None
    compile_max_rss_mem: NonNegativeFloat | None = None
    compile_max_increase_rss_mem: NonNegativeFloat | None = None

    @property
    def outputs(self) -> float:
        """The tokens of one sequence."""
        return self.output_size / self.batch_size

    @property
    def steps(self) -> float:
        """With prompt lookup, `infer_count` is the number of steps. In a batch it is far more."""
        return min(self.infer_count or self.outputs, self.outputs)


Run = list[Iteration]
"""The lines of one process."""


def column_name(field: str) -> str:
    """The heading of an Iteration's field in the CSV report."""
    if field in ("generation_time", "compile_time"):
        return field.replace("compile", "pretrain") + "(s)"
    if field.endswith("latency"):
        return field.replace("first", "1st").replace("second", "2nd") + "(ms)"
    return f"{field}(MiB)" if field.endswith("_mem") else field
