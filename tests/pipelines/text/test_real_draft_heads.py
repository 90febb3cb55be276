"""Tiny random draft heads, exported and run by the real OpenVINO GenAI."""

import pytest

from ovbench.models.resolve import locate, materialize
from ovbench.pipelines.text.decoding import drafted_in_blocks
from ovbench.schema.model import Recipe
from ovbench.schema.progress import Progress
from tests.commands import ovbench, ovbench_json
from tests.families import write_family
from tests.tiny_heads import write_eagle_head, write_model_with_mtp_head

ONCE = ("--rounds", 1, "--repeats", 1, "--mode", "fixed", "--max-new-tokens", 12, "--threads", 1)
EXACT = (
    "--set",
    "INFERENCE_PRECISION_HINT=f32",
    "--set",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE=0",
    "--kv-precision",
    "f32",
)


def test_a_dflash_head_drafts_a_block_in_each_step_but_nothing_for_the_last_token():
    assert drafted_in_blocks([1, 3, 1, 2, 1], block_tokens=4) == 4 + 3 + 2 + 0


@pytest.mark.slow
def test_an_mtp_head_drafts_in_the_weights_of_its_model(session_cache, tmp_path):
    source = write_model_with_mtp_head(tmp_path / "qwen")
    model = materialize(locate(str(source)), Recipe(weights="int4"), Progress())
    # The head's rotary frequencies must not force one scale for each channel on the whole model.
    assert (model.info.mtp_head.weights, model.info.recipe.group_size) == ("int4", 64)

    conversation = tmp_path / "talk.jsonl"
    conversation.write_text(
        '{"id": "talk", "turns": ["Why is the sea salty?", "And lakes?"]}', encoding="utf-8"
    )
    command = ("run", source, "--weights", "int4", "--draft-model", "none,mtp", "--prompts", conversation)
    rows = ovbench_json(*command, *ONCE, *EXACT, "--out", tmp_path / "out")["rows"]
    plain, drafting = rows[:2], rows[2:]
    assert [row["text"] for row in drafting] == [row["text"] for row in plain]
    assert [(row["acceptance_rate"], row["cache"]) for row in drafting] == [(0, "cold"), (0, "cold")]
    assert drafting[0]["size_mb"] - plain[0]["size_mb"] == pytest.approx(
        model.info.mtp_head.size_bytes / 2**20
    )


@pytest.mark.slow
def test_a_checkpoint_that_has_lost_its_mtp_head_is_exported_without(session_cache, tmp_path):
    write_family("qwen3_5", tmp_path / "tuned", mtp_num_hidden_layers=1)
    done = ovbench("run", tmp_path / "tuned", "--draft-model", "mtp", *ONCE, "--out", tmp_path / "out")
    assert done.returncode == 2
    assert "its weights hold none" in done.stderr
    assert "its export has none" in done.stderr


@pytest.mark.slow
def test_an_eagle_head_drafts_from_its_checkpoint(smol_ir, tmp_path):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(smol_ir / "tokenizer.json"))
    head = write_eagle_head(tmp_path / "head", tokenizer.encode(" cat dog").ids)
    prompt = "cat" + " dog cat" * 18
    command = ("run", smol_ir, "--draft-model", f"none,{head}", "--raw", "-p", prompt, *ONCE, *EXACT)
    plain, drafting = ovbench_json(*command, "--out", tmp_path / "run")["rows"]
    assert drafting["text"] == plain["text"] == " dog cat" * 6
    # Each step drafts " cat" five times, or as often as fits before the last token, and the first is right.
    assert drafting["acceptance_rate"] == 5 / (5 + 5 + 5 + 4 + 2)
    assert "accepted" in ovbench("report", tmp_path / "run").stdout

    # This tree holds every pair of the head's two tokens, so one path of two is right in each step.
    tree = '{"tree_depth": 2, "branching_factor": 2, "num_assistant_tokens": 6}'
    flags = ("-p", prompt, "-n", 1, "-ic", 13, "--draft_model", head, "--sd_generation_config", tree)
    done = ovbench("llm-bench", "-m", smol_ir, *flags, "--out", tmp_path / "tree")
    assert "Draft tokens accepted for P0: " in done.stderr, done.stderr
    (row,) = ovbench_json("report", tmp_path / "tree")["rows"]
    assert (row["tree_depth"], row["branching_factor"]) == (2, 2)
    assert row["acceptance_rate"] > drafting["acceptance_rate"]
