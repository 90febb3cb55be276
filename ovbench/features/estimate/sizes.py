"""Make sure that a config states the sizes that an estimate rests on.

A config may leave out whatever is its family's default, as those of Gemma 3 and LLaVA do. Only transformers
knows those defaults, and a child process asks it, since it imports torch.
"""

import json
import sys
from pathlib import Path

from ovbench.features.estimate.layers import language_section, with_language_section
from ovbench.host.children import exit_with_parent, run_child
from ovbench.host.extras import install_on_demand
from ovbench.host.files import scratch_folder
from ovbench.models import config as configs
from ovbench.models.config import Config
from ovbench.models.layers import DEPTH_KEYS, HEAD_KEYS
from ovbench.schema.errors import InputError
from ovbench.schema.text import excerpt

# Each size by the keys that families have for it, the usual one first.
_SIZES = (DEPTH_KEYS, configs.WIDTH_KEYS, configs.VOCABULARY_KEYS, HEAD_KEYS)


def with_all_sizes(config: Config, typed: str) -> Config:
    """Return the config with the family's default for each size that it leaves out, or raise InputError."""
    section = language_section(config)
    _refuse_wrong_sizes(section, typed)
    if not _missing_keys(section):
        return config
    completed = _default_sizes(config) | {key: value for key, value in section.items() if value is not None}
    if missing := _missing_keys(completed):
        raise InputError(
            f"config.json of {typed} has no {missing[0]}, and transformers gave no default for it.",
            "Add it to a copy of the config, and give that folder.",
        )
    return with_language_section(config, section | completed)


def _refuse_wrong_sizes(section: Config, typed: str) -> None:
    for keys in _SIZES:
        for key in keys:
            size = section.get(key)
            # transformers cannot build a layer of 8192.0.
            is_usable = type(size) is int and size > 0
            if size is not None and not is_usable:
                raise InputError(
                    f"config.json of {typed} has {excerpt(json.dumps(size))} for {key}.",
                    "Write a whole number above 0, without quotes or a decimal point.",
                )


def _missing_keys(section: Config) -> list[str]:
    return [keys[0] for keys in _SIZES if not configs.positive_int(section, keys)]


def _default_sizes(config: Config) -> Config:
    """Return the language model's sizes as transformers reads them, or none if it cannot."""
    install_on_demand("export")
    with scratch_folder() as folder, (folder / "log").open("wb") as log:
        file = folder / "config.json"
        file.write_text(json.dumps(config), encoding="utf-8")
        if run_child(__name__, [str(file)], log) != 0:
            return {}
        return configs.read_json_object(file)


def _replace_by_sizes(file: Path) -> None:
    import transformers

    config = transformers.AutoConfig.from_pretrained(file.parent, trust_remote_code=False)
    settings = config.get_text_config().to_dict()
    sizes = {key: value for key, value in settings.items() if type(value) is int and not key.endswith("_id")}
    file.write_text(json.dumps(sizes), encoding="utf-8")


if __name__ == "__main__":
    exit_with_parent()
    _replace_by_sizes(Path(sys.argv[1]))
