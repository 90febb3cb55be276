"""Every command that takes a device, on the emulated GPU and NPU."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from ovbench.store.reader import read_store
from tests.commands import ovbench, ovbench_json

pytestmark = pytest.mark.slow
ONCE = ("--max-new-tokens", 8, "--rounds", 1, "--repeats", 1)
AT_F32 = ("--set", "INFERENCE_PRECISION_HINT=f32", "--kv-precision", "f32")
TURNS = ["Rivers run", "to the sea"]


@pytest.fixture(params=["gpu", "npu"])
def device(request):
    return request.getfixturevalue(request.param)


def options_for(device):
    return ("--device", device, *(AT_F32 if device != "NPU" else ()))


def trials_of(printed):
    return read_store(Path(printed["results"])).trials


def tokens_of(printed):
    return [one.payload.outputs[0].token_ids for one in trials_of(printed) if one.phase == "measured"]


@pytest.fixture(scope="module")
def conversation(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "turns.jsonl"
    path.write_text(json.dumps({"id": "talk", "turns": TURNS}), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def on_the_cpu(check_ir, conversation):
    options = ("--prompts", conversation, "--mode", "eos", *ONCE, *options_for("CPU"))
    return tokens_of(ovbench_json("run", check_ir, *options, "--out", conversation.with_name("cpu")))


def test_run_gives_the_cpus_tokens_from_a_cold_start(check_ir, conversation, on_the_cpu, device):
    ran = ovbench_json(
        "run", check_ir, "--prompts", conversation, "--mode", "eos", *ONCE, *options_for(device)
    )
    assert tokens_of(ran) == on_the_cpu
    assert all(row["execution_device"].startswith(device) and row["ttft_ms"] for row in ran["rows"])
    codes = {finding["code"] for finding in ran["findings"]}
    assert ("attention-fallback" in codes, "impossible-timing" in codes) == (device == "GPU", False)
    first, *_ = trials = trials_of(ran)
    assert first.process.description.driver_cache == "off"
    warm_ups = [(one.turn, one.payload.outputs[0].token_count) for one in trials if one.phase == "warm-up"]
    assert warm_ups == ([(1, 8), (2, 8)] if device == "GPU" else [(1, 4)])


def test_chat_gives_the_cpus_tokens(check_ir, on_the_cpu, device):
    chat = ovbench_json("chat", check_ir, "--max-new-tokens", 8, *options_for(device), input="\n".join(TURNS))
    assert tokens_of(chat) == on_the_cpu


def test_compare_with_the_cpu_and_a_gpus_name_for_u8(check_ir, device):
    kv = ("--kv-precision", "u8" if device == "GPU" else "f16", "--attention", "SDPA")
    compared = ovbench_json("compare", check_ir, "--device", f"CPU,{device}", "-p", TURNS[0], *ONCE, *kv)
    assert [pair["output_changed"] for pair in compared["pairs"]] == [False]
    # A CPU that computes in bf16 keeps an f16 cache as bf16. Nothing else may have changed.
    cpu = [row for row in compared["rows"] if row["device"] == "CPU"]
    became_bf16 = device == "NPU" and cpu[0]["inference_precision"] == "bf16"
    changed = [one for one in compared["findings"] if one["code"] == "setting-changed"]
    assert [(one["severity"], one["evidence"]["used"], len(one["rows"])) for one in changed] == (
        [("info", "bf16", len(cpu))] if became_bf16 else []
    )


def test_llm_bench_and_a_plan(check_ir, npu):
    def hashes(device):
        done = ovbench(
            "llm-bench", "-m", check_ir, "-d", device, "-p", TURNS[0], "-ic", 8, "-n", 1, "-rj", "r.json"
        )
        assert done.returncode == 0, done.stderr
        return [one["result_md5"] for one in json.loads(Path("r.json").read_bytes())["perfdata"]["results"]]

    assert hashes(npu) == hashes("CPU")
    plan = (
        f"models = ['{check_ir}']\ndevice = 'NPU'\ninput_tokens = 1100\nmax_new_tokens = 200\nmode = 'fixed'"
    )
    Path("plan.toml").write_text(plan, encoding="utf-8")
    (row,) = ovbench_json("sweep", "plan.toml", "--rounds", 1, "--repeats", 1)["rows"]
    assert (row["input_tokens"], row["output_tokens"]) == (1100, 200)


def test_quality(check_ir, device):
    scoring = ("--reference", check_ir, "--limit", 1, "--window", 16)
    done = ovbench("quality", check_ir, *scoring, *options_for(device), "--json")
    (row,) = json.loads(done.stdout)["rows"]
    assert row["greedy_identical"] == 1
    if device == "GPU":
        assert (row["kl_mean"], row["perplexity_change"]) == pytest.approx((0, 0), abs=0.01)
    else:
        assert "an NPU runs only through LLMPipeline" in row["null_reasons"]["perplexity"]


def test_doctor_finds_that_the_device_agrees(check_ir, device):
    diagnosis = json.loads(ovbench("doctor", check_ir, "--device", device, "--json").stdout)
    (check,) = (one for one in diagnosis["checks"] if one["name"] == "device")
    assert (check["status"], check["detail"]) == ("passed", f"{device} agrees with the CPU at f32")


def test_tune_on_a_gpu(check_ir, gpu):
    fixed = ("--kv-precision", "f16", "--attention", "SDPA", "--set", "DYNAMIC_QUANTIZATION_GROUP_SIZE=0")
    work = ("-p", TURNS[0], "--max-new-tokens", 4, "--prompt-lookup", "off", "--budget", "1s")
    tuned = ovbench_json("tune", check_ir, "--device", gpu, *fixed, *work)
    assert [row["execution_device"] for row in tuned["rows"]] == ["GPU.0"]


def test_load_says_why_it_cannot(check_ir, device):
    done = ovbench("load", check_ir, "--device", device, "--concurrency", 2, "--requests", 2)
    code, why = (1, "PagedAttention") if device == "GPU" else (2, "one sequence at a time")
    assert (done.returncode, why in done.stdout + done.stderr) == (code, True)


def test_devices_check(gpu):
    printed = ovbench_json("devices", "--check")
    ran = [
        (one["device"], one["process"]["description"]["attention"], one["fault"]) for one in printed["checks"]
    ]
    assert ran == [("CPU", "PA", None), ("CPU", "SDPA", None), ("GPU", "SDPA", None), ("NPU", "SDPA", None)]
    assert json.loads(Path(printed["file"]).read_bytes())["checks"] == printed["checks"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--draft-model", "."), "misses end tokens and reports wrong timings"),
        (("--kv-precision", "u8"), "an NPU's KV cache"),
    ],
)
def test_what_an_npu_would_get_wrong_is_refused(check_ir, npu, options, message):
    done = ovbench("run", check_ir, "--device", npu, *options, "--out", Path.cwd() / "out", cwd=check_ir)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_an_npu_chat_shows_the_room_that_it_has(check_ir, npu):
    said = ovbench("chat", check_ir, "--device", npu, "--max-new-tokens", 4, input=f"Hi\n{'a' * 1100}\n")
    assert "context 9 of 1,024" in said.stdout + said.stderr
    assert "--set MAX_PROMPT_LEN=2048" in " ".join((said.stdout + said.stderr).split())


def test_an_npu_embeds_as_the_cpu_does(npu):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    asked = ("--weights", "fp32", "-p", "Cats sleep.", "--reference", model, "--rounds", 1, "--repeats", 1)
    ran = ovbench_json("run", model, "--device", npu, *asked, "--input-tokens", 100, "--batch", "1,2")
    assert [(row["batch"], row["input_tokens"]) for row in ran["rows"]] == [(1, 5), (1, 100)]
    assert all(row["execution_device"] == "NPU" and row["cosine_min"] > 0.999 for row in ran["rows"])
    assert any("one text at a time" in finding["message"] for finding in ran["findings"])


def test_a_paged_cache_is_made_in_the_gpus_own_memory(gpu):
    # The emulated GPU cannot run PagedAttention, so this part of its profile is tried by itself.
    script = """
import openvino as ov
from ovbench.features.profile.stepping import zeros_on

on_device = zeros_on(ov.Core(), "GPU", ov.Type.i8, [2, 3])
print(on_device.get_device_name()[:3], on_device.get_byte_size(), on_device.get_shape())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["GPU", "6", "[2,3]"], done.stderr


def weights_of(profile):
    return sum(math.prod(one["shape"]) for one in profile["single_operators"] if one["shape"])


def test_profile_on_the_gpu(check_ir, gpu):
    printed = ovbench_json("profile", check_ir, "--input-tokens", 40, "--rounds", 1, *options_for(gpu))
    (profiled,) = [trial for trial in trials_of(printed) if trial.phase == "profiled"]
    assert {profiled.payload.token_ids} == set(tokens_of(printed))
    products = [one for one in printed["single_operators"] if one["type"] == "FullyConnected"]
    assert {one["group"] for one in products} == {"projections", "mlp", "output head"}
    assert all(one["shape"] and one["weight_type"] and "gpu" in one["kernel"] for one in products)
    # The GPU joins the products of query, key and value, and none of their weights may get lost in that.
    on_cpu = ovbench_json("profile", check_ir, "--input-tokens", 40, "--rounds", 1)
    assert weights_of(printed) == weights_of(on_cpu)
    assert all(one["ms"] > 0 for one in printed["operators"] if one["group"] in ("attention", "mlp"))
