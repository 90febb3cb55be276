"""Converts a folder's tokenizer in a process of its own, since that imports transformers."""

import sys
from pathlib import Path

from ovbench.host.children import exit_with_parent


def main(folder: Path) -> None:
    import openvino
    from openvino_tokenizers import convert_tokenizer
    from transformers import AutoTokenizer

    exit_with_parent()
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    models = convert_tokenizer(tokenizer, with_detokenizer=True)
    for model, part in zip(models, ("tokenizer", "detokenizer"), strict=True):
        openvino.save_model(model, folder / f"openvino_{part}.xml")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
