"""What can be shown of Windows on another system."""

import sys

import pytest

from ovbench.schema.text import shell_line


@pytest.mark.parametrize(
    ("word", "written"),
    [
        (r"C:\models\smol", r"C:\models\smol"),
        (r"C:\my models\smol", r'"C:\my models\smol"'),
        ("C:\\my models\\", r'"C:\my models\\"'),
        ("<|im_end|>", '"<|im_end|>"'),
        ("nncf>=3.4", '"nncf>=3.4"'),
        ('say "a & b"', '"say ""a & b"""'),
        ("", '""'),
    ],
)
def test_a_command_to_paste_is_quoted_for_cmd(monkeypatch, word, written):
    monkeypatch.setattr(sys, "platform", "win32")
    assert shell_line(["ovbench", word]) == f"ovbench {written}"
