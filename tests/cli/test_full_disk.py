import errno
import os

from ovbench.cli.main import main


def test_a_full_disk_is_explained_wherever_it_is_met(monkeypatch, capsys):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "scratch")

    monkeypatch.setattr("ovbench.cli.main._command_name", fail)
    assert main(["list"]) == 1
    assert capsys.readouterr().err.startswith(
        "error: cannot write to scratch: No space left on device.\nMake room"
    )
