"""Loading a GenAI pipeline that needs no KV cache of ours."""

import abc
from pathlib import Path
from typing import Any

from ovbench.devices import auto_properties
from ovbench.models.config import Config, read_json_object
from ovbench.pipelines.genai.loading import (
    compile_cache_settings,
    memory_in_use_mb,
    recording_settings,
    turn_off_driver_cache,
)
from ovbench.schema.backend import Demand
from ovbench.schema.case import Case
from ovbench.schema.description import Description
from ovbench.schema.errors import BrokenModelError


class CallBackend(abc.ABC):
    def __init__(self, case: Case, location: str) -> None:
        self.case = case
        self.path = Path(location)
        self.pipeline: Any = None
        self.description = Description(backend="genai")

    @abc.abstractmethod
    def open_pipeline(self, settings: dict[str, Any]) -> Any: ...

    def describe(self) -> Description:
        return self.description

    def load(self, demand: Demand) -> None:
        case, driver_cache = self.case, turn_off_driver_cache(self.case.device, demand)
        properties = auto_properties(case.device) | case.properties
        properties |= {"INFERENCE_NUM_THREADS": case.threads} if case.threads else {}
        with recording_settings() as effective:
            self.pipeline = self.open_pipeline(properties | compile_cache_settings(case.device, demand))
        self.description = self.description.model_copy(
            update={
                "execution_devices": tuple(effective.get("EXECUTION_DEVICES", "").split()),
                "threads": int(effective.get("INFERENCE_NUM_THREADS", 0)) or None,
                "requested": properties,
                "effective": effective,
                "driver_cache": driver_cache,
            }
        )

    def device_memory_mb(self) -> float | None:
        return memory_in_use_mb((self.description.execution_devices or (self.case.device,))[0])

    def settings_in(self, name: str) -> Config:
        """Those of one of the model's files, which may be absent."""
        try:
            return read_json_object(self.path / name) if (self.path / name).is_file() else {}
        except ValueError as error:
            raise BrokenModelError(
                f"{name} of {self.case.model.source} {error}.", "Fetch it again."
            ) from None
