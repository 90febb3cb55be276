"""Text is stored as it is. Credentials and the home directory are not stored."""

import json
from pathlib import Path

import pytest

from ovbench.host.privacy import is_credential, without_home
from ovbench.report.provenance import reproduction
from ovbench.schema.errors import InputError
from ovbench.schema.text import shell_line
from ovbench.store.reader import read_store
from tests.builders import case, generation, save, stored, workload

HOME = Path.home().as_posix()
TEXTS = [
    "Why is postgres measured?",
    "set token=5",
    "Is https://ann:pw@example.com a login?",
    "hf_" + "a" * 34,
    f"{HOME}/notes is a folder",
    "~/bin",
]


@pytest.mark.parametrize("text", TEXTS)
def test_prompts_outputs_and_format_words_are_stored_as_they_are(monkeypatch, tmp_path, text):
    monkeypatch.setenv("DB_PASSWORD", "measured")
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    asked = workload(text=text)
    command = ("ovbench", "run", "m", "-p", text, f"--system={text}")
    read = read_store(save(stored([(case(), asked, generation(text=text))], command=command), tmp_path / "r"))
    assert (read.record.workloads[asked.id], read.record.command) == (asked, command)
    assert (read.trials[0].phase, read.trials[0].payload.outputs[0].text) == ("measured", text)
    assert reproduction(read.record)["Command"] == shell_line(command)


def test_paths_and_messages_lose_the_home_directory():
    def data(home):
        return {
            "command": ["ovbench", "run", f"a={home}/m", "--out", f"{home}/r"],
            "plan": {"models": [f"{home}/m"]},
            "payload": {"message": f"no {home}/m in {HOME}ward or /srv{HOME}"},
        }

    assert without_home(data(HOME)) == data("~")


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("AUTH_TOKEN", "a", True),
        ("OV_API_KEY", 1, True),
        ("CACHE_DIR", "smb://ann:pw@nas/cache", True),
        ("NPUW_WHISPER_EOS_TOKEN", 2, False),
        ("NPUW_LLM_MAX_GENERATION_TOKEN_LEN", 8, False),
        ("OMP_NUM_THREADS", "2", False),
    ],
)
def test_credentials_are_known_by_name_or_login(name, value, expected):
    assert is_credential(name, value) == expected


def test_a_credential_is_kept_out_of_settings_and_variables(run_scripted, monkeypatch, tmp_path):
    with pytest.raises(InputError, match="the setting PASSWORD holds a credential") as refusal:
        run_scripted(set={"PASSWORD": "zq"})
    assert "zq" not in str(refusal.value)
    assert not (tmp_path / "out").exists()
    monkeypatch.setenv("OV_API_KEY", "zq")
    monkeypatch.setenv("OV_MARK", "kept")
    record = json.loads((run_scripted(mode="eos").folder / "run.json").read_bytes())
    ((_, environment),) = record["environments"].items()
    assert (environment["variables"]["OV_MARK"], environment["variables"].get("OV_API_KEY")) == ("kept", None)
