"""Damage that shows in the .bin file, without running the model."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

from ovbench.features.doctor.tensors import damaged_tensors
from ovbench.models.resolve import locate, materialize
from ovbench.schema.model import Recipe
from ovbench.schema.progress import Progress
from tests.features.doctor import damage
from tests.tiny_models import SMOL


def test_a_sound_export_has_none(smol_ir: Path, tiny_ir: Path) -> None:
    assert damaged_tensors(smol_ir) == damaged_tensors(tiny_ir) == {}


def test_each_kind_of_damage_is_named(smol_ir: Path, tmp_path: Path) -> None:
    folder = damage.copy_of(smol_ir, tmp_path / "model")
    cases: dict[str, tuple[Callable[[np.ndarray], object], str]] = {
        "layers.3.mlp.up_proj*/scale": (lambda values: values.put(5, np.nan), "1 NaN or infinite value"),
        "layers.4.self_attn.q_proj*/scale": (lambda values: values.put([5, 6], -np.inf), "2 NaN or infinite"),
        "layers.5.mlp.up_proj*/scale": (lambda values: values.fill(0), "blank"),
        "layers.6.mlp.up_proj*weight": (lambda values: values.fill(0), "blank"),
        "layers.7.mlp.up_proj*weight": (lambda values: values[:400].fill(0), "do not fit their scales"),
        "layers.8.mlp.down_proj*weight": (damage.shuffle, "do not fit their scales"),
        "layers.9.mlp.down_proj*weight": (damage.shuffle_rows, "do not fit their zero points"),
    }
    for pattern, (change, _) in cases.items():
        damage.edit_weights(folder, pattern, change)
    found = damaged_tensors(folder)
    assert len(found) == len(cases)
    for pattern, (_, fault) in cases.items():
        (name,) = (name for name in found if pattern.partition("*")[0] in name)
        assert fault in found[name]


@pytest.mark.usefixtures("smol_hf")
def test_a_shuffled_float_matrix_is_noise(tmp_path: Path) -> None:
    model = materialize(locate(SMOL), Recipe(weights="fp16"), Progress())
    folder = damage.copy_of(model.path, tmp_path / "model")
    damage.edit_weights(folder, "layers.15.mlp.down_proj*weight", damage.shuffle)
    ((name, fault),) = damaged_tensors(folder).items()
    assert "layers.15.mlp.down_proj" in name
    assert "noise" in fault
