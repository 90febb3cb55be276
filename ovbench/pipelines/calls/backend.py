"""The base class of backends for a GenAI pipeline whose KV cache ovbench does not have to size."""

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
    """Holds one case's model in the worker process. A subclass opens the pipeline and makes the calls."""

    def __init__(self, case: Case, location: str) -> None:
        self.case = case
        self.path = Path(location)
        self.pipeline: Any = None
        self.description = Description(backend="genai")

    @abc.abstractmethod
    def open_pipeline(self, settings: dict[str, Any]) -> Any:
        """Create the GenAI pipeline with these OpenVINO properties."""

    def describe(self) -> Description:
        return self.description

    def load(self, demand: Demand) -> None:
        """Open the pipeline, and record in `description` what was asked of the device and what it chose."""
        case = self.case
        driver_cache = turn_off_driver_cache(case.device, demand)
        properties = auto_properties(case.device) | case.properties
        if case.threads:
            properties["INFERENCE_NUM_THREADS"] = case.threads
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
        """Return the MiB in use on the GPU or NPU that the model runs on, or None if that is not known."""
        devices = self.description.execution_devices or (self.case.device,)
        return memory_in_use_mb(devices[0])

    def settings_in(self, name: str) -> Config:
        """Read the JSON file `name` of the model's folder. An absent file gives an empty dict."""
        file = self.path / name
        if not file.is_file():
            return {}
        try:
            return read_json_object(file)
        except ValueError as error:
            raise BrokenModelError(
                f"{name} of {self.case.model.source} {error}.", "Fetch it again."
            ) from None
