"""A prompt's own output length, and how it meets --max-new-tokens."""

import pytest

from ovbench import Plan
from ovbench.features.fleet.job import Job
from ovbench.features.fleet.packing import pack
from ovbench.inputs.prompts import load_prompts
from ovbench.pipelines.text.workloads import expand_workloads
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.errors import InputError
from ovbench.schema.progress import Progress
from tests.features.servers.scripted import Script, serving
from tests.inputs.files import prompts_and_notes, saved, with_notes

RECORDS = [{"prompt": "Name three rivers.", "output_tokens": 3}, {"prompt": "Why?"}]


def workloads(folder, content, **values):
    return expand_workloads(Plan(models="m", prompts=str(saved(folder, content)), mode="fixed", **values))


@pytest.mark.parametrize(
    "name",
    [
        *("output_tokens", "output_length", "output_len", "output_tokens_count", "num_predict", "n_predict"),
        *("max_tokens", "max_completion_tokens", "maxOutputTokens", "Max New Tokens"),
    ],
)
def test_each_usual_name_gives_the_length(tmp_path, name):
    tables = [f"prompt,{name}\nWhy?,{cell}\n" for cell in ("70", "70.0", "7.0E+01")]
    for content in ({"prompt": "Why?", name: 70}, *tables):
        (prompt,), notes = prompts_and_notes(tmp_path, content)
        assert (prompt.max_new_tokens, notes) == (70, [])


@pytest.mark.parametrize(
    ("fields", "length", "unused"),
    [
        ({"output_tokens": 3, "max_tokens": 7}, 7, "output_tokens"),
        ({"num_predict": -1}, None, "num_predict"),
        ({"output_tokens": 0}, None, "output_tokens"),
        ({"output length (words)": 50}, None, "output length (words)"),
    ],
)
def test_a_length_that_does_not_count_is_named(tmp_path, fields, length, unused):
    (prompt,), notes = prompts_and_notes(tmp_path, {"prompt": "Why?", **fields})
    assert (prompt.max_new_tokens, notes) == (length, [f'one field is not used: "{unused}".'])


@pytest.mark.parametrize("value", ["many", 2.5, True, "1.000", [3, 4], 10**8])
def test_a_length_that_is_no_count_is_refused(tmp_path, value):
    with pytest.raises(InputError, match='line 1: "max_tokens" cannot be'):
        load_prompts(str(saved(tmp_path, {"prompt": "Why?", "max_tokens": value})))


def test_a_prompts_length_goes_before_the_default(tmp_path):
    assert [workload.max_new_tokens for workload in workloads(tmp_path, RECORDS)] == [3, 128]


@pytest.mark.parametrize("given", [[128], [5, 6]])
def test_the_option_holds_for_every_prompt(tmp_path, given):
    made, notes = with_notes(workloads, tmp_path, RECORDS, max_new_tokens=given)
    assert [workload.max_new_tokens for workload in made] == given * 2
    assert notes == ["the command's output length replaces that of 1 prompt."]


def test_the_same_work_has_one_id_wherever_its_length_came_from(tmp_path):
    (from_file,) = workloads(tmp_path, RECORDS[:1])
    (from_option,) = workloads(tmp_path, ["Name three rivers."], max_new_tokens=3)
    assert from_file.id == from_option.id


def test_a_run_writes_as_many_tokens_as_each_prompt_asks_for(scripted_runtime, scripted_ir, tmp_path):
    file = saved(tmp_path, [{"prompt": "one two", "output_tokens": count} for count in (3, 7)])
    plan = Plan(models=scripted_ir, prompts=file, mode="fixed", repeats=1, rounds=1)
    results = execute(RunRequest(plan, out=tmp_path / "out", runtime=scripted_runtime))
    assert [(row["max_new_tokens"], row["output_tokens"]) for row in results.rows] == [(3, 3), (7, 7)]


def test_so_does_a_server(tmp_path):
    file = saved(tmp_path, [{"prompt": "Why?", "max_tokens": count} for count in (3, 7)])
    with serving(Script("llama-server")) as server:
        plan = Plan(models=server.url, prompts=file, mode="fixed", repeats=1, rounds=1)
        results = execute(RunRequest(plan, out=tmp_path / "out"))
    assert [row["output_tokens"] for row in results.rows] == [3, 7]


def test_a_fleets_hosts_get_each_prompts_length(scripted_runtime, scripted_ir, tmp_path):
    plan = Plan(models=scripted_ir, prompts=saved(tmp_path, RECORDS), mode="fixed")
    sent = pack(plan, (), scripted_runtime, Progress()).model_dump_json()
    located = Job.model_validate_json(sent).located()
    assert [workload.max_new_tokens for workload in located.workloads] == [3, 128]
