import json

import pytest

from ovbench.cli.main import main
from tests.features.nights import save_night


@pytest.fixture
def history(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ovbench.features.history.page._chart", lambda *_: None)

    def run(*words, speeds=()):
        for number, tok_s in enumerate(speeds):
            save_night(tmp_path, number, tok_s)
        code = main(["history", str(tmp_path), "--json", *words])
        return code, json.loads(capsys.readouterr().out)

    return run
