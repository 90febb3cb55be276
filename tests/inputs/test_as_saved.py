"""A file as people save or paste it gives the result of a clean one, or an error that names the cause."""

import json
import zipfile
from importlib.resources import files

import pytest

from ovbench.features.llm_bench.flags import parse_flags
from ovbench.features.llm_bench.importer import import_report
from ovbench.features.llm_bench.inputs import workloads_beyond_plan
from ovbench.features.llm_bench.translate import to_plan
from ovbench.features.load.trace import read_trace
from ovbench.features.quality.tasks import _refuse_invalid_yaml
from ovbench.inputs.choice_items import load_choices
from ovbench.inputs.plan_file import read_plan
from ovbench.inputs.prompts import load_prompts
from ovbench.models.adapter import locate_adapter
from ovbench.models.config import TOOL_TEMPLATE, context_length
from ovbench.models.ir_checks import check_ir
from ovbench.pipelines.speech.transcripts import read_transcript
from ovbench.pipelines.text.tokenizer import _read_tool_template
from ovbench.schema.errors import InputError
from ovbench.store.reader import read_store
from tests.builders import case, generation, save, stored, workload
from tests.features.llm_bench.reports import json_text, one_run

TRACE_HEADER = "timestamp_s;input_tokens;output_tokens\n"


@pytest.fixture
def written(tmp_path):
    def write(name, text, encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding=encoding)
        return path

    return write


@pytest.fixture
def model(tmp_path):
    with zipfile.ZipFile(files("ovbench.features.devices") / "check_model.zip") as archive:
        archive.extractall(tmp_path)
    return tmp_path


def fenced(text):
    return f"```json\n{text}\n```\n"


def test_a_plan_in_a_code_fence(written):
    plan = read_plan(written("plan.toml", '```toml\nmodels = ["a/b"]\nthreads = [1, 2]\n```\n'))
    assert plan.threads == (1, 2)


def test_a_report_in_a_code_fence(written):
    report = json_text(one_run())
    pasted = import_report(written("report.json", fenced(report)))
    clean = import_report(written("report.json", report))
    assert [trial.payload for trial in pasted.trials] == [trial.payload for trial in clean.trials]


def test_the_files_of_llm_benchs_flags_in_a_code_fence(written):
    config = written("cb.json", fenced('{"max_num_seqs": 8}'))
    plan = to_plan(parse_flags(["-m", "model", "--cb_config", str(config)]))
    assert plan.scheduler_config.max_num_seqs == 8

    texts = written("texts.jsonl", fenced('{"text": "A river."}'))
    flags = parse_flags(["-m", "model", "-t", "text_rerank", "--texts_file", str(texts)])
    (reranking,) = workloads_beyond_plan(flags)
    assert reranking.documents == ("A river.",)


def test_a_code_fence_is_not_among_a_transcripts_words(written):
    assert read_transcript(written("talk.txt", fenced('{"text": "It leaves."}')), None, "en") == "It leaves."


@pytest.mark.parametrize("text", ['// by Whisper\n{"text": "It leaves."}', '{"text": "It leaves.",}'])
def test_a_transcript_of_invalid_json_is_not_taken_for_words(written, text):
    with pytest.raises(InputError, match=r"JSON is invalid: .*line 1"):
        read_transcript(written("talk.json", text), None, "en")


@pytest.mark.parametrize("length", [64.0, "64"])
def test_mlperfs_length_in_another_spelling_keeps_its_prompts_raw(written, length):
    content = {"model_config": {"search": {"max_length": length}}, "prompts": ["<s>Hi"]}
    (prompt,) = load_prompts(str(written("a.json", json.dumps(content))))
    assert (prompt.max_new_tokens, prompt.raw) == (64, True)


def test_an_empty_file_of_bfcls_tools_is_refused(written):
    written("multi_turn_func_doc/math_api.json", "")
    record = {"question": [[{"role": "user", "content": "Add."}]], "involved_classes": ["MathAPI"]}
    with pytest.raises(InputError, match=r"math_api\.json is empty"):
        load_prompts(str(written("a.jsonl", json.dumps(record))))


def test_a_number_as_a_tables_answer_is_called_ambiguous(written):
    with pytest.raises(InputError, match=r'"answer" is "1", but .* could count from 0 or from 1'):
        load_choices(written("quiz.csv", "question,A,B,C,answer\nWhich?,x,y,z,1\n"))


def test_a_traces_small_time_as_a_spreadsheet_writes_it(written):
    trace = read_trace(written("trace.csv", TRACE_HEADER + "0;5;5\n5E-05;5;5\n"))
    assert [arrival.at_ms for arrival in trace] == [0, 0.05]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (TRACE_HEADER + "0;;5", "line 2: the request's input_tokens is empty"),
        (TRACE_HEADER + "0,5;5;5", r"a number such as 12\.5"),
        (TRACE_HEADER + "1.7E+09;5;5", r'cannot be "1\.7E\+09"'),
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n45422.76,5,5", "a spreadsheet's number for a date"),
    ],
)
def test_a_traces_error_names_what_a_spreadsheet_did(written, text, said):
    with pytest.raises(InputError, match=said):
        read_trace(written("trace.csv", text))


@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja", TOOL_TEMPLATE])
def test_a_models_file_must_be_utf8_with_or_without_a_byte_order_mark(model, written, name):
    written(name, "{}", "utf-8-sig")
    check_ir(model, "my-ir")
    written(name, "{}", "utf-16")
    with pytest.raises(InputError, match=rf"{name} .*is not saved as UTF-8"):
        check_ir(model, "my-ir")


def test_a_byte_order_mark_is_no_part_of_the_template_for_tools(written, tmp_path):
    written(TOOL_TEMPLATE, "{{ tools }}", "utf-8-sig")
    assert _read_tool_template(tmp_path) == "{{ tools }}"


@pytest.mark.parametrize(("written_length", "length"), [(4096.0, 4096), (0.5, None), (float("inf"), None)])
def test_a_context_length_with_a_point(written_length, length):
    assert context_length({"max_position_embeddings": written_length}) == length


def test_a_task_file_indented_with_tabs_is_named_with_its_line(written, tmp_path):
    written("a.yaml", "task: mine_too\ndoc_to_text: !function utils.text\n")
    written("b.yaml", "task: mine\ndataset_kwargs:\n\tdata_files: q.jsonl\n")
    _refuse_invalid_yaml(tmp_path, "another")
    with pytest.raises(InputError, match=r"b\.yaml is not valid YAML: .*line 3"):
        _refuse_invalid_yaml(tmp_path, "mine")


def test_an_adapters_invalid_config_is_named_with_its_line(written, tmp_path):
    written("adapter_config.json", '{\n"r": 2,,\n}')
    with pytest.raises(InputError, match=r"its adapter_config\.json is not valid JSON .*line 2"):
        locate_adapter(str(tmp_path), None)


def test_trials_that_powershell_wrote_again_are_not_called_invalid_json(tmp_path):
    folder = save(stored([(case(), workload(), generation(100))]), tmp_path / "r")
    trials = folder / "trials.jsonl"
    trials.write_text(trials.read_text(encoding="utf-8"), encoding="utf-16")
    with pytest.raises(InputError, match="not saved as UTF-8"):
        read_store(folder)


def test_a_trial_that_was_cut_off_inside_a_character_is_only_left_out(tmp_path):
    folder = save(stored([(case(), workload(), generation(100))]), tmp_path / "r")
    with (folder / "trials.jsonl").open("ab") as trials:
        trials.write('{"text": "é'.encode()[:-1])
    assert len(read_store(folder).trials) == 1
