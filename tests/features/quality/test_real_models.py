"""Real pipelines, held against transformers and run through the real lm-eval."""

import json

import pytest

import ovbench
from ovbench.runner.run import RunRequest, execute
from ovbench.schema.plan import parse_plan
from tests.commands import ovbench as command
from tests.tiny_models import SMOL

TEXT = (
    "The harbour froze in January, and for six weeks no ship could leave. The crews mended their nets, "
    "played cards and walked out on the ice to see whether the channel had opened. Prices in the town rose "
    "a little every day, until the baker began to sell his loaves by the half.\n"
) + "When the thaw came at last, it came in a single night, with a noise like furniture being moved."
ITEMS = [
    {"context": "The capital of France is", "choices": ["Paris", "a small green apple"], "answer": 0},
    {"context": "Ice is frozen", "choices": ["sand", "water", "fire"], "answer": 1},
    {"context": "One, two, three, ", "choices": ["purple", "four"], "answer": 1},
    {"context": "A cow gives", "choices": ["up on all of the things that it has", "qz"], "answer": 1},
    {"context": "", "choices": ["Once upon a time", "time a upon Once"], "answer": 0},
]
# Some CPUs would compute in bf16.
IN_F32 = {"set": {"INFERENCE_PRECISION_HINT": "f32"}}
TASK = """
task: {name}
dataset_path: json
dataset_kwargs: {{data_files: {{test: {data}}}, cache_dir: {cache}}}
test_split: test
output_type: {output_type}
"""


def by_transformers(*texts):
    """Of each text: the log-probability of every token but the first."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = (
        AutoTokenizer.from_pretrained(SMOL),
        AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"),
    )
    for text in texts:
        ids = tokenizer(text, return_tensors="pt").input_ids
        with torch.no_grad():
            yield model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


def write_task(folder, name, output_type, documents, rest):
    data = folder / f"{name}.jsonl"
    data.write_text("\n".join(map(json.dumps, documents)))
    paths = {"data": json.dumps(str(data)), "cache": json.dumps(str(folder / "cache"))}
    (folder / f"{name}.yaml").write_text(TASK.format(name=name, output_type=output_type, **paths) + rest)
    return data


def test_fp16_ir_and_f16_gguf_match_transformers(smol_gguf, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    plan = {"models": [SMOL, smol_gguf], "weights": "fp16", "text": tmp_path / "text.txt", "speed": False}
    ir, gguf = execute(RunRequest(parse_plan(plan | IN_F32), out=tmp_path / "out")).rows
    (expected,) = by_transformers(TEXT)
    for row in (ir, gguf):
        assert (row["scoring_path"], row["scored_tokens"]) == ("echo", len(expected))
        assert row["mean_log_likelihood"] == pytest.approx(float(expected.mean()), abs=0.002)


def test_both_paths_agree_with_the_original_and_show_the_cache_precision(tiny_hf, tiny_gguf, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    plan = {
        "models": tiny_gguf,
        "attention": ["PA", "SDPA"],
        "kv_precision": ["f32", "u8"],
        "reference": tiny_hf,
        "text": tmp_path / "text.txt",
        "window": 48,
        "speed": False,
    }
    rows = execute(RunRequest(parse_plan(plan | IN_F32), out=tmp_path / "out")).rows
    assert [row["scoring_path"] for row in rows] == ["echo", "echo", "logits", "logits"]
    for exact, rounded in (rows[:2], rows[2:]):
        assert abs(exact["perplexity_change"]) < 1e-5
        assert abs(exact["perplexity_change"]) < abs(rounded["perplexity_change"])
        assert (exact["top1_agreement"], exact["greedy_identical"]) == (1, 1)
        assert exact["kl_mean"] < 1e-6
    assert not list(tiny_gguf.parent.glob("openvino_model.*"))


def test_caches_score_alike_just_where_they_are_said_to_be_alike(tiny_ir, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    plan = {"models": tiny_ir, "attention": "SDPA", "kv_precision": ["f32", "f16", "bf16", "u8"]}
    plan |= {
        "text": tmp_path / "text.txt",
        "quality": True,
        "prompt": "Hi",
        "max_new_tokens": 2,
        "repeats": 1,
    }
    results = execute(RunRequest(parse_plan(plan), out=tmp_path / "out"))
    changed = [one["evidence"] for one in results.findings if one["code"] == "setting-changed"]
    used = {one["asked"]: one["used"] for one in changed}
    scores = {
        (used.get(row["kv_precision"], row["kv_precision"]), row["mean_log_likelihood"])
        for row in results.rows
    }
    assert 1 < len(scores) == len(dict(scores)) == len({score for _, score in scores}) < 4


def test_choices_and_lm_eval_agree_on_the_command_line(smol_ir, tmp_path):
    fields = "doc_to_text: '{{context}}'\ndoc_to_choice: choices\ndoc_to_target: answer\n"
    data = write_task(tmp_path, "ranked", "multiple_choice", ITEMS, fields)
    words = ["--choices", data, "--tasks", "ranked", "--include-path", tmp_path, "--out", tmp_path / "out"]
    done = command("quality", smol_ir, *words, "--json")
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(done.stdout)["rows"]
    assert row["tasks"]["ranked"] == pytest.approx(row["tasks"]["ranked.jsonl"])
    assert (row["acc"], row["perplexity"]) == (row["tasks"]["ranked"]["acc"], None)
    assert 0.6 <= row["acc_norm"] < 1
    assert "ranked.jsonl" in (tmp_path / "out" / "summary.md").read_text(encoding="utf-8")


def test_the_model_class_serves_every_kind_of_lm_eval_request(smol_ir, tmp_path):
    from lm_eval import simple_evaluate
    from lm_eval.api.instance import Instance
    from lm_eval.tasks import TaskManager

    counting = [{"text": "1, 2, 3, 4, 5,", "next": "6"}, {"text": "a, b, c, d, e,", "next": "z"}]
    fields = "doc_to_text: '{{text}}'\ndoc_to_target: ' {{next}}'\ntarget_delimiter: ''\n"
    write_task(tmp_path, "next", "loglikelihood", counting, fields)
    until = "generation_kwargs: {until: [','], max_gen_toks: 6}\n"
    write_task(tmp_path, "written", "generate_until", counting, fields + until)
    write_task(
        tmp_path, "whole", "loglikelihood_rolling", [{"text": TEXT}], "doc_to_text: ''\ndoc_to_target: text\n"
    )
    manager = TaskManager(include_path=tmp_path, include_defaults=False)
    with ovbench.lm_eval_model(smol_ir) as model:
        evaluated = simple_evaluate(
            model, tasks=["next", "written", "whole"], task_manager=manager, bootstrap_iters=0
        )
        story = "Once upon a time, there was a"
        unsure = model.generate_until([Instance("generate_until", {}, (story, {"max_gen_toks": 6}), 0)])[0]
        ((likelihood, is_greedy),) = model.loglikelihood([Instance("loglikelihood", {}, (story, unsure), 0)])
        with pytest.raises(ovbench.InputError, match="never cut"):
            model.loglikelihood([Instance("loglikelihood", {}, ("word " * 9000, " end"), 0)])
    results, samples = evaluated["results"], evaluated["samples"]
    assert (results["next"]["acc,none"], results["written"]["exact_match,none"]) == (0.5, 0.5)
    assert [sample["filtered_resps"] for sample in samples["written"]] == [[" 6"], [" f"]]
    assert (likelihood < -2, is_greedy) == (True, True)
    (expected,) = by_transformers("<|im_start|>" + TEXT)
    assert samples["whole"][0]["filtered_resps"][0] == pytest.approx(float(expected.sum()), rel=0.02)


def test_an_unknown_task_is_refused_with_the_nearest_name(tiny_ir, tmp_path):
    plan = parse_plan({"models": tiny_ir, "tasks": "piqaa", "speed": False})
    with pytest.raises(ovbench.InputError, match=r'no task "piqaa"\.\nThe nearest one is "piqa"'):
        ovbench.run(plan, out=tmp_path / "out")
