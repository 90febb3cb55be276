"""--encoding reaches every reader, and a guess is said once."""

import json

import pytest

from ovbench import InputError, Plan, read_results
from ovbench.cli.main import main
from ovbench.features.llm_bench.flags import parse_flags
from ovbench.features.llm_bench.translate import to_plan
from ovbench.features.quality.inputs import read_inputs
from ovbench.inputs.plan_file import read_plan
from ovbench.pipelines.text.workloads import expand_workloads
from ovbench.schema.errors import GuessedEncodingWarning
from ovbench.schema.progress import Progress
from tests.features.llm_bench.reports import csv_text, one_run
from tests.stub_ir import stub_ir

pytestmark = pytest.mark.filterwarnings("error::ovbench.schema.errors.GuessedEncodingWarning")
CZECH = "Proč mají zebry pruhy, řekneš mi to?"
COMMANDS = [
    "run ir --prompts czech.csv --prompts ./czech.csv --max-new-tokens 1000000",
    "sweep plan.toml",
    "compare ir ir --prompts czech.csv --max-new-tokens 1000000",
    "load m --prompts czech.csv",
    "chat m --chat-template czech.csv",
    "quality m --text czech.csv",
    "llm-bench -m m -pf czech.csv",
    "report czech.csv",
    "compare czech.csv czech.csv",
]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    item = {"context": CZECH, "choices": ["ano", "ne"], "answer": 0}
    for name, text in {
        "czech.csv": f"prompt\n{CZECH}\n",
        "choices.jsonl": json.dumps(item, ensure_ascii=False),
        "report.csv": csv_text(one_run(model="český")),
        "czech.toml": f'models = "m"\nprompt = "{CZECH}"',
        "plan.toml": 'models = "ir"\nprompts = "czech.csv"\nmax_new_tokens = 1000000',
    }.items():
        (tmp_path / name).write_bytes(text.encode("cp1250"))
    (tmp_path / "unicode.txt").write_bytes(CZECH.encode())
    # An empty folder is refused as a model, after the files were read.
    (tmp_path / "m").mkdir()
    # Commands that take any kind of model look at it first. They refuse the length last.
    stub_ir(tmp_path / "ir")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_guess_is_one_note_and_the_option_overrules_it(command, capsys):
    assert main(command.split()) == 2
    said = capsys.readouterr().err
    assert said.count("note: czech.csv is not Unicode, and was read as ") == 1
    assert 'Line 2 reads "Pro' in said
    assert main([*command.split(), "--encoding", "cp1250"]) == 2
    assert capsys.readouterr().err == said.split("UTF-8.\n", 1)[1]
    assert main([*command.split(), "--encoding", "czech"]) == 2
    assert 'there is no encoding "czech"' in capsys.readouterr().err


def test_tune_which_opens_its_model_first_takes_the_option_too(capsys):
    assert main(["tune", "m", "--encoding", "czech"]) == 2
    assert 'there is no encoding "czech"' in capsys.readouterr().err


def test_every_file_of_a_plan_is_read_in_its_encoding():
    plan = Plan(
        models="m",
        prompts=["czech.csv", "unicode.txt"],
        chat_template="czech.csv",
        text="czech.csv",
        choices="choices.jsonl",
        mode="eos",
        encoding="Windows-1250",
    )
    workloads, inputs = expand_workloads(plan), read_inputs(plan, Progress())
    assert [one.prompt.turns for one in workloads] == [(CZECH,), (CZECH,)]
    assert workloads[0].formatting.chat_template == inputs.text == f"prompt\n{CZECH}\n"
    assert inputs.items[0].context == CZECH


def test_a_plan_file_and_the_prompts_of_llm_bench(tmp_path):
    assert read_plan(tmp_path / "czech.toml", {"encoding": "cp1250"}).prompt == (CZECH,)
    flags = parse_flags(["-m", "m", "-pf", "czech.csv", "--encoding", "cp1250"])
    assert to_plan(flags).prompt[0].turns == (CZECH,)


def test_the_python_api():
    with pytest.warns(GuessedEncodingWarning, match=r"report\.csv is not Unicode"):
        read_results("report.csv")
    assert "český" in read_results("report.csv", encoding="cp1250").rows[0]["model"]
    with pytest.raises(InputError, match="there is no encoding"):
        Plan(models="m", encoding="czech")
