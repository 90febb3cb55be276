"""Many requests at once, on ContinuousBatchingPipeline."""

from pathlib import Path

from ovbench.backends.genai.prompting import Prompter
from ovbench.schema.backend import Demand
from ovbench.schema.case import Case


class BatchingSubmitter:
    def __init__(self, case: Case, path: Path, prompter: Prompter, demand: Demand) -> None:
        raise NotImplementedError
