"""What a model is scored on, and the raw scores."""

from typing import Literal

from ovbench.schema.base import Frozen


class Exam(Frozen):
    name: str


class Score(Frozen):
    kind: Literal["score"] = "score"
