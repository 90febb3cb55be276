"""WhisperPipeline."""

from typing import Any

import openvino_genai as genai

from ovbench.pipelines.calls.backend import CallBackend
from ovbench.pipelines.text.backend import step_times_ms
from ovbench.schema.case import Case
from ovbench.schema.errors import InputError
from ovbench.schema.text import excerpt, listed


class Transcriber(CallBackend):
    def open_pipeline(self, settings: dict[str, Any]) -> Any:
        return genai.WhisperPipeline(self.path, self.case.device, **settings)

    def language_token(self, language: str) -> str | None:
        """None for a model that knows only English, and takes no token for it."""
        known = self.settings_in("generation_config.json").get("lang_to_id") or {}
        if (token := f"<|{language}|>") not in (known or ["<|en|>"]):
            codes = (
                listed((one.strip("<|>") for one in sorted(known, key=known.__getitem__)), 12) or "only en"
            )
            raise InputError(
                f'{self.case.model.name} has no language "{excerpt(language)}".', f"It takes {codes}."
            )
        return token if known else None

    def text_and_steps(self, result: Any) -> tuple[str, tuple[float, ...]]:
        return result.texts[0].strip(), step_times_ms(result.perf_metrics)


def open_backend(case: Case, location: str) -> Transcriber:
    return Transcriber(case, location)
