"""What needs a process of its own (Case), and what is asked of it once loaded (Workload)."""

from typing import Literal

from ovbench.schema.base import Frozen, content_id
from ovbench.schema.model import ModelInfo
from ovbench.schema.prompt import Prompt

Mode = Literal["fixed", "eos"]
Scalar = bool | int | float | str


class Case(Frozen):
    label: str
    model: ModelInfo
    device: str = "CPU"
    threads: int | None = None
    properties: dict[str, Scalar] = {}
    """OpenVINO properties, as given to the pipeline."""
    prefix_cache: bool = False

    @property
    def id(self) -> str:
        """The same for the same label, settings and model content, wherever the files lie."""
        settings = self.model_dump(mode="json", exclude={"model"}, exclude_defaults=True)
        return content_id(settings, self.model.content_hash or self.model.source)


class Formatting(Frozen):
    """How messages become the text that is tokenized."""

    raw: bool = False
    system: str | None = None
    chat_template: str | None = None
    """Jinja source that stands in for the model's own."""
    variables: dict[str, Scalar] = {}
    """Given to the template, such as enable_thinking."""


class Sampling(Frozen):
    """Temperature 0 is greedy. Nothing is inherited from the model's generation_config.json."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    repetition_penalty: float = 1.0
    seed: int = 0


class Workload(Frozen):
    prompt: Prompt
    input_tokens: int | None = None
    """Repeat or cut the prompt's text to exactly this many tokens, template included."""
    mode: Mode = "eos"
    max_new_tokens: int = 128
    batch: int = 1
    formatting: Formatting = Formatting()
    sampling: Sampling = Sampling()
    stop_tokens: tuple[str, ...] = ()
    """End tokens beside the model's own, each as its text or its id."""
    stop_strings: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        return content_id(self)

    @property
    def is_conversation(self) -> bool:
        return len(self.prompt.turns) > 1
