"""Damaged files give figures that can be shown, or a refusal. Prompt files are in tests/inputs."""

import itertools
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovbench import read_results
from ovbench.inputs.choice_items import load_choices
from ovbench.inputs.plan_file import read_plan
from ovbench.models.gguf.model import inspect_gguf, read_gguf, require_loadable
from ovbench.models.inspect import inspect_ir
from ovbench.pipelines.text.checks.gguf import misreadings
from ovbench.report.results import analysis_of
from ovbench.report.tables import trial_records
from ovbench.schema.plan import Plan
from ovbench.schema.trial import Contention, Failure
from tests.builders import case, generation, stored, workload
from tests.features.llm_bench.reports import HEADER, csv_text, json_text, line, llama_test, one_run
from tests.fuzzing import altered, examples, may_be_refused, odd_values, spliced
from tests.gguf_files import stored as tensor
from tests.gguf_files import write
from tests.report import samples

MARKS = [*"\"',;\t\n[]{}=.-#\\09e", "nan", "9" * 400, "\x00", "é"]
_numbers = itertools.count()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def put(path, text):
    path.write_bytes(text.encode(errors="surrogatepass"))
    return path


def open_result(path):
    with may_be_refused():
        results = read_results(path)
        json.dumps([results.rows, results.findings], allow_nan=False, ensure_ascii=False).encode()
        trial_records(analysis_of(results))


ITEMS = [{"context": "Two and two is", "choices": ["four", "six"], "answer": 0}] * 2


@given(altered(ITEMS).map(json.dumps) | spliced("\n".join(map(json.dumps, ITEMS)), MARKS))
def test_choices(folder, text):
    with may_be_refused():
        for item in load_choices(put(folder / "choices.jsonl", text)):
            assert (item.context + item.choices[item.answer]).encode().strip()


PLAN = """models = {a = "m", b = "n"}
threads = [1, 2]
prompt = ["Why?", {id = "q", turns = ["a", "b"]}]
budget = "10m"
scheduler_config = {cache_size = 1}
[set]
KEY = [0, 32]
[[exclude]]
threads = 1
"""
toml_values = odd_values.map(lambda value: json.dumps(value, separators=(",", "="))).map(
    lambda text: text.replace("NaN", "nan").replace("Infinity", "inf").replace("null", "1979-05-27")
)
settings_lines = st.tuples(st.sampled_from([*Plan.model_fields, "thread"]), toml_values).map(" = ".join)


@examples(1.5)
@given(
    st.lists(settings_lines, max_size=2).map(lambda more: "\n".join(['models="m"', *more]))
    | spliced(PLAN, MARKS)
)
def test_plans(folder, text):
    with may_be_refused():
        plan = read_plan(put(folder / "plan.toml", text))
        assert Plan.model_validate_json(plan.model_dump_json()) == plan


CHAT = [line(number, 1.5, chat_idx=0, prompt_idx=turn, inputs=1) for number in (0, 1) for turn in (0, 1)]
REPORTS = [one_run(), one_run(batch=2), CHAT]
LLAMA = [llama_test(64, 0, 80), llama_test(0, 8, 64, n_depth=16)]


@st.composite
def other_cells(draw):
    lines = list(draw(st.sampled_from(REPORTS)))
    changes = draw(st.dictionaries(st.sampled_from(HEADER), odd_values, min_size=1, max_size=2))
    for index in draw(st.sets(st.integers(0, 3), min_size=1)):
        lines[index] = lines[index] | changes
    return csv_text(lines)


@examples(1.5)
@given(
    other_cells()
    | st.one_of(spliced(csv_text(lines), MARKS) for lines in REPORTS)
    | st.one_of(altered(json.loads(json_text(lines))) for lines in REPORTS).map(json.dumps)
    | altered(LLAMA).map(json.dumps)
)
def test_other_tools_reports(folder, text):
    open_result(put(folder / "report", text))


def as_json(result):
    """With its lists cut short, which keeps it whole and makes it quick."""
    trials = [trial.model_dump(mode="json") for trial in result.trials]
    for payload in (trial["payload"] for trial in trials):
        for holder in (payload, payload.get("result", {})):
            for key in {"requests", "items", "log_probs", "reference_log_probs", "kl", "same_top"} & set(
                holder
            ):
                holder[key] = holder[key][:3]
    return result.record.model_dump(mode="json", exclude_defaults=True), trials


BUSY = {"contention": Contention(wall_s=1, own_cpu_s=1, other_cpu_s=2, steal_s=0.5), "energy_j": 2}
FAILED = (case(), workload(), Failure(cause="crash", stage="generate", message="gone"))
STORES = [
    as_json(result)
    for result in (
        samples.both_modes(),
        samples.sweep(threads=(1,)),
        samples.under_load(),
        stored(samples.scores(case(), 21)),
        stored([FAILED, (case(), workload(), generation(), BUSY)]),
    )
]


@examples(1.5)
@given(
    st.one_of(st.tuples(altered(record), st.just(trials)) for record, trials in STORES)
    | st.one_of(st.tuples(st.just(record), altered(trials[:3])) for record, trials in STORES)
)
def test_result_folders(folder, store):
    record, trials = store
    put(folder / "run.json", json.dumps(record))
    lines = map(json.dumps, trials if isinstance(trials, list) else [trials])
    put(folder / "trials.jsonl", "".join(f"{one}\n" for one in lines))
    open_result(folder)


@pytest.fixture(scope="module")
def least_gguf(folder):
    metadata = {
        "general.architecture": "llama",
        "general.file_type": 1,
        "general.alignment": 32,
        **{f"llama.{key}": 2 for key in ("embedding_length", "attention.head_count", "context_length")},
        "llama.block_count": 0,
        "llama.attention.layer_norm_rms_epsilon": 0.5,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.ggml.tokens": ["a", "b"],
        "tokenizer.ggml.token_type": [1, 3],
        "tokenizer.ggml.merges": ["a b"],
    }
    tensors = dict.fromkeys(("token_embd.weight", "output_norm.weight"), tensor([[1, 2], [3, 4]], "F16"))
    file = write(folder / "least.gguf", metadata, tensors)
    require_loadable(read_gguf(file, "m"), "m")
    return file.read_bytes()


@examples(1.5)
@given(data=st.data())
def test_gguf_headers(folder, least_gguf, data):
    chance, content = data.draw(st.randoms(use_true_random=True)), bytearray(least_gguf)
    for new in data.draw(st.lists(st.sampled_from([*range(14), 128, 255]), min_size=1, max_size=3)):
        # Every number of the format has zeros beside it, and the letters between them are of little interest.
        content[chance.choice([at for at in range(len(content)) if content[at] < 64])] = new
    # Headers are remembered by their file's name, size and time.
    (file := folder / f"{next(_numbers)}.gguf").write_bytes(content)
    with may_be_refused():
        model = read_gguf(file, "m")
        require_loadable(model, "m")
        assert all(misreading.description for misreading in misreadings(model))
        inspect_gguf(model, "m", None).model_dump_json()
    file.unlink()


IR = """<net><layers>
<layer id="0" name="input_ids" type="Parameter"><output><port id="0" names="input_ids"/></output></layer>
<layer id="1" name="w" type="Const"><data element_type="i8" shape="2, 3" offset="0" size="6"/></layer>
<layer id="2" name="s" type="ReadValue"><output><port id="1" names="logits"/></output></layer>
<layer id="3" name="r" type="Result"><input><port id="0"><dim>-1</dim><dim>4</dim></port></input></layer>
</layers><edges><edge from-layer="2" from-port="1" to-layer="3" to-port="0"/></edges>
<rt_info><Runtime_version value="1"/><optimum><nncf_version value="2"/></optimum></rt_info></net>"""
CONFIG = {
    "model_type": "llama",
    "architectures": ["Llama"],
    "vocab_size": 4,
    "max_position_embeddings": 8,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8},
    "text_config": {"num_experts": 2},
}


@st.composite
def other_attribute(draw):
    parts = IR.split('"')
    values = ["", "0", "-1", "9" * 400, "1,", "?", "²", "Const", "Result", "Parameter", "logits", "2"]
    for _ in range(draw(st.integers(1, 3))):
        parts[draw(st.sampled_from(range(1, len(parts), 2)))] = draw(st.sampled_from(values))
    return '"'.join(parts)


def inspected(folder, xml, config):
    (folder := folder / str(next(_numbers))).mkdir()
    put(folder / "config.json", json.dumps(config))
    for part in ("model", "tokenizer", "detokenizer"):
        put(folder / f"openvino_{part}.xml", xml if part == "model" else IR)
        put(folder / f"openvino_{part}.bin", "weights")
    try:
        return json.loads(inspect_ir(folder, "m").model_dump_json())
    finally:
        shutil.rmtree(folder)


def test_the_undamaged_inputs_are_read(folder):
    assert inspected(folder, IR, CONFIG).items() >= {"weights": "int8", "context_length": 32}.items()
    assert load_choices(put(folder / "c.jsonl", f"```json\n{json.dumps(ITEMS)}\n```"))[1].choices == (
        "four",
        "six",
    )
    assert read_plan(put(folder / "plan.toml", PLAN)).budget == 600
    for text in (*map(csv_text, REPORTS), *map(json_text, REPORTS), json.dumps(LLAMA)):
        assert read_results(put(folder / "report", text)).rows
    for record, trials in STORES:
        put(folder / "run.json", json.dumps(record))
        put(folder / "trials.jsonl", "\n".join(map(json.dumps, trials)))
        assert read_results(folder).rows


@given(
    st.tuples(
        other_attribute() | spliced(IR, ["<", "<a>", "<port/>", "<dim>1</dim>", "&a;"]), st.just(CONFIG)
    )
    | st.tuples(st.just(IR), altered(CONFIG))
)
def test_ir_folders(folder, files):
    with may_be_refused():
        assert inspected(folder, *files)["size_bytes"] == len("weights")
