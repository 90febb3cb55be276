"""Load on a model that thinks before it answers."""

import json

import pytest

from ovbench.cli.main import main
from ovbench.features.load.plan import LoadPlan
from ovbench.features.load.report import load_legend
from ovbench.report.contents import Report
from ovbench.schema.load import Slo
from tests.commands import stored_trials
from tests.features.load.test_rows import analysed, cells, finding, level, request
from tests.features.load.test_streams import load_on
from tests.features.servers.scripted import Script, serving

pytestmark = pytest.mark.slow
THINKS = request(thought="Hm", thinking_tokens=2, answered_ms=140)
ONLY_THINKS = request(thought="Hm, so", answer="", thinking_tokens=3)
DOES_NOT_THINK = request(thinking_tokens=0)


@pytest.mark.parametrize("limit", ["first_answer=2s", "first-answer<2000ms", "first_answer_ms=2000"])
def test_the_slo_takes_the_wait_for_the_answer(limit):
    (load,) = LoadPlan(concurrency=(1,), slo=(limit,)).levels(("w",), timeout_s=1, seed=0)
    assert load.slo == Slo(first_answer_ms=2000)


@pytest.mark.parametrize(
    ("one", "slo", "is_met"),
    [
        (THINKS, Slo(first_answer_ms=140), True),
        (THINKS, Slo(first_answer_ms=139), False),
        (DOES_NOT_THINK, Slo(first_answer_ms=100), True),
        (DOES_NOT_THINK, Slo(first_answer_ms=99), False),
        (ONLY_THINKS, Slo(first_answer_ms=10**6), False),
        (ONLY_THINKS, Slo(ttft_ms=100), True),
    ],
)
def test_a_request_that_never_answers_misses_first_answer(one, slo, is_met):
    assert analysed(level(1, [one], slo)).of_kind("load")[0]["meets_slo"] is is_met


def test_the_table_and_the_conclusion_lead_with_the_wait_for_the_answer():
    slower = request(400, thinking_tokens=1, answered_ms=410)
    slo = Slo(first_answer_ms=200)
    result = analysed(level(1, [THINKS] * 5, slo), level(4, [slower] * 5, slo))
    first = cells(result)[0]
    assert (first["thought"], first["answer ms p50"], first["TTFT ms p50"]) == ("2", "140", "100")
    assert list(first).index("answer ms p50") < list(first).index("TTFT ms p50")
    assert (
        "answer after a median of 140 ms at 1 user and 410 ms at 4 users. It" in Report(result).conclusion[0]
    )
    assert "the answer's start within 200 ms" in finding(result, "slo-capacity").message


def test_nothing_is_said_of_thought_where_there_was_none():
    result, before = analysed(level(1, [DOES_NOT_THINK] * 5)), analysed(level(1, [request()] * 5))
    assert (cells(result), load_legend(result)) == (cells(before), load_legend(before))
    assert Report(result).conclusion == Report(before).conclusion
    assert result.of_kind("load")[0]["first_answer_p50_ms"] == 100


@pytest.mark.parametrize(
    ("slo", "warnings"), [(None, []), (Slo(first_answer_ms=200), ["unfinished-thinking"])]
)
@pytest.mark.parametrize("end_token_at", [None, 3])
def test_thought_without_an_answer_is_unfinished_and_not_broken(end_token_at, slo, warnings):
    unanswered = ONLY_THINKS.model_copy(update={"end_token_at": end_token_at})
    result = analysed(level(1, [THINKS, unanswered], slo))
    assert "1 user (1 of 2 requests)" in finding(result, "unfinished-thinking").message
    assert result.of_kind("load")[0]["warnings"] == warnings
    assert "140 ms at 1 user, where it came to one" in Report(result).conclusion[0]


def test_a_thought_of_one_token_over_and_over_is_broken():
    stuck = request(token_ids=[0] * 9, output_tokens=9, thinking_tokens=9, thought="!" * 9, answer="")
    assert "broken-output" in analysed(level(1, [stuck])).of_kind("load")[0]["warnings"]


@pytest.mark.parametrize(
    ("limit", "sent", "warnings"), [([], 4096, []), (["--max-new-tokens", "2"], 2, ["unfinished-thinking"])]
)
def test_a_row_names_the_limit_that_a_thinking_server_got(limit, sent, warnings, tmp_path, capsys):
    words = ["-p", "Where?", "--mode", "eos", "--concurrency", "1", "--requests", "2", "--json", *limit]
    with serving(Script(reasoning="Let me see.")) as server:
        assert main(["load", server.url, *words, "--out", str(tmp_path / "out")]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert (row["max_new_tokens"], server.generations[-1]["max_tokens"]) == (sent, sent)
    assert [code for code in row["warnings"] if code == "unfinished-thinking"] == warnings


def test_an_slo_on_the_answer_lets_the_model_think_to_the_end(tmp_path, capsys):
    words = ["-p", "Where?", "--concurrency", "1", "--requests", "2", "--slo", "first_answer=60s", "--json"]
    with serving(Script(reasoning="".join(f" {number}" for number in range(150)))) as server:
        assert main(["load", server.url, *words, "--out", str(tmp_path / "out")]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert (row["mode"], row["thinking_tokens"], row["meets_slo"]) == ("eos", 150, True)


def test_hidden_thought_does_not_bend_tpot():
    hidden = {"hidden_tokens": 40, "thinking_tokens": 40, "output_tokens": 43, "first_token_time": "unseen"}
    result = analysed(level(1, [request(answered_ms=100, **hidden)], Slo(first_answer_ms=100)))
    (row,) = result.of_kind("load")
    assert (row["tpot_p50_ms"], row["ttft_p50_ms"], row["meets_slo"], row["total_tok_s"]) == (
        20,
        None,
        True,
        43,
    )
    assert "hides the thought" in load_legend(result)


@pytest.mark.parametrize(
    "script",
    [
        Script("llama-server", reasoning="Let me see."),
        Script("plain", answer="<think>|Hm|</think>|It is in Paris."),
        Script("plain", reasoning="Let me see.", hides_reasoning=True),
        Script("vllm", answer="[THINK]|Hm|[/THINK]|It is in Paris.", special_tokens=("[THINK]", "[/THINK]")),
    ],
)
def test_a_servers_thought_is_told_from_its_answer(script, tmp_path, capsys):
    script.gap_ms = 20
    with serving(script) as server:
        row = load_on(server, tmp_path, capsys, "--slo", "first_answer=50ms")
    assert (row["thinking_tokens"], row["slo_attainment"]) == (3, 0)
    assert 64 <= row["first_answer_p50_ms"] <= row["e2e_p50_ms"]
    assert row["answer"] in ("Paris is the", "It is in")


def test_a_local_models_thought_is_told_from_its_answer(smol_ir, tmp_path, capsys):
    prompt = "Hm.</think>Paris is big.\n<think>" * 3
    words = "--raw --concurrency 2 --requests 2 --max-new-tokens 8 --threads 1 --json"
    assert main(["load", str(smol_ir), "-p", prompt, *words.split(), "--out", str(tmp_path / "out")]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert row["answer"].startswith("Paris")
    for stored in stored_trials(tmp_path / "out")[-1]["payload"]["requests"]:
        assert stored["thought"] == "Hm."
        assert stored["answered_ms"] == stored["step_times_ms"][stored["thinking_tokens"]]
