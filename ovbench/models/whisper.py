"""What WhisperPipeline needs of a model's generation_config.json."""

from pathlib import Path

from ovbench.models.config import read_json_object
from ovbench.schema.errors import BrokenModelError
from ovbench.schema.text import listed


def check_generation_config(folder: Path, source: str) -> None:
    """Refuse a generation_config.json that does not name Whisper's special tokens.

    Many fine-tuned models still have that old form of the file. `source` names the model in messages.
    """
    try:
        settings = read_json_object(folder / "generation_config.json")
    except FileNotFoundError:
        settings = {}
    except ValueError as error:
        raise BrokenModelError(f"generation_config.json of {source} {error}.", "Fetch it again.") from None
    needed = ["no_timestamps_token_id"]
    if settings.get("is_multilingual") is not False:
        needed += ["lang_to_id", "task_to_id"]
    missing = [key for key in needed if not settings.get(key)]
    if missing:
        raise BrokenModelError(
            f"{source} has an outdated generation_config.json, or none: OpenVINO GenAI needs its "
            f"{listed(missing)}.",
            "Put the generation_config.json of the Whisper model that it was made from, such as "
            "openai/whisper-small, into a local copy of it.",
        )
