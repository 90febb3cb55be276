import pytest

from ovbench.inputs.plan_file import read_plan


@pytest.mark.parametrize("key", ["image", "audio", "transcript", "documents", "json_schema"])
def test_an_input_is_found_beside_the_plan(tmp_path, key):
    (tmp_path / "input.bin").touch()
    (plan := tmp_path / "plan.toml").write_text(f'models = ["m"]\n{key} = "input.bin"', encoding="utf-8")
    path = str(tmp_path / "input.bin")
    assert getattr(read_plan(plan, {}), key) == (path if key == "documents" else (path,))
