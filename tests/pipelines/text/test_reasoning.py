"""A reasoning model on the real runtime: its wait for the answer, its limit, its switch and its report."""

import json

import pytest

from ovbench.analysis.analyse import analyse
from ovbench.analysis.selection import select
from ovbench.cli.main import main
from ovbench.models.resolve import locate, materialize
from ovbench.pipelines.text.metrics import generation_figures
from ovbench.pipelines.text.workloads import expand_workloads
from ovbench.report.contents import Report
from ovbench.schema.errors import InputError
from ovbench.schema.plan import parse_plan
from ovbench.schema.progress import Progress
from tests.builders import case, generation, output, save, stored, workload
from tests.commands import ovbench, ovbench_json, stored_trials
from tests.reciting_model import TEMPLATE, THINKING_TOKENS, cached_reciter

ONCE = ("--rounds", 1, "--repeats", 1)
ALWAYS_THINKS = TEMPLATE.partition("{% if enable_thinking")[0] + "<think>{% endif %}"


@pytest.fixture(scope="session")
def reciter(session_cache, tiny_hf):
    return materialize(locate(str(cached_reciter(session_cache))), None, Progress()).path


def run(model, folder, *options):
    return ovbench_json("run", model, "--out", folder, *ONCE, *options)


def findings(result, code):
    return [finding for finding in result["findings"] if finding["code"] == code]


def test_by_default_a_thinking_model_gets_to_answer_and_the_report_leads_with_that(reciter, tmp_path):
    result = run(reciter, tmp_path, "-p", "Capital?", "--thinking", "on,off")
    rows = {(row["thinking"], row["mode"]): row for row in result["rows"]}
    thinking = rows[True, "eos"]
    assert (thinking["answer"], thinking["thinking_tokens"]) == ("Paris", THINKING_TOKENS)
    assert thinking["max_new_tokens"] == 4096
    assert "think>" not in thinking["thought"]
    measured = [trial for trial in stored_trials(tmp_path) if trial["phase"] == "measured"]
    (trial,) = [trial for trial in measured if trial.get("raised_limit")]
    times_ms = trial["payload"]["step_times_ms"]
    assert (
        thinking["ttft_ms"] <= times_ms[0] < thinking["first_answer_ms"] <= times_ms[THINKING_TOKENS] * 1.001
    )

    direct = rows[False, "eos"]
    assert (direct["answer"], direct["thinking_tokens"], direct["max_new_tokens"]) == ("Paris", 0, 128)
    assert direct["first_answer_ms"] == pytest.approx(direct["ttft_ms"])
    fixed = rows[True, "fixed"]
    assert (fixed["output_tokens"], fixed["thinking_tokens"], fixed["first_answer_ms"]) == (128, 128, None)
    assert not findings(result, "unfinished-thinking")
    assert not findings(result, "broken-output")

    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"and {THINKING_TOKENS} tokens of thought; with thinking off, it starts its answer after" in page
    assert page.count('<details class="thought">') == 2
    assert "(no answer)" in page


def test_a_limit_that_was_chosen_holds_and_a_thought_that_it_ends_is_reported(reciter, tmp_path):
    result = run(reciter, tmp_path, "-p", "Capital?", "--mode", "eos", "--max-new-tokens", 128)
    (row,) = result["rows"]
    assert (row["output_tokens"], row["answer"], row["first_answer_ms"]) == (128, "", None)
    (finding,) = findings(result, "unfinished-thinking")
    assert finding["severity"] == "warning"
    assert "--max-new-tokens" in finding["remedy"]
    # The default would be other work for this model.
    resumed = ovbench("run", reciter, "--out", tmp_path, *ONCE, "-p", "Capital?", "--mode", "eos", "--resume")
    assert resumed.returncode == 2
    assert "--max-new-tokens" in resumed.stderr


def test_the_terminal_quotes_the_answer_or_says_that_there_was_only_thought(reciter, tmp_path):
    answered = ovbench("run", reciter, "--out", tmp_path / "a", *ONCE, "-p", "Capital?")
    assert "p1  Paris" in answered.stdout
    assert "up to 4,096 tokens" in " ".join(answered.stderr.split())
    cut = ovbench("run", reciter, "--out", tmp_path / "b", *ONCE, "-p", "Capital?", "--max-new-tokens", 8)
    assert "p1  (only thought) " in cut.stdout


def test_special_tokens_divide_thought_from_answer_and_a_loop_in_thought_is_named(reciter, tmp_path):
    result = run(reciter, tmp_path, "--raw", "--mode", "eos", "-p", "Say alpha", "-p", "Say beta")
    special, looping = result["rows"]
    assert (special["thought"], special["answer"], special["thinking_tokens"]) == ("red", "Rome", 4)
    assert (looping["thought_loop_period"], looping["answer_loop_period"]) == (2, None)
    (finding,) = findings(result, "unfinished-thinking")
    assert "The thought loops" in finding["message"]


def test_a_template_that_always_thinks_has_no_switch_and_takes_no_schema(reciter, tmp_path):
    template = tmp_path / "always.jinja"
    template.write_text(ALWAYS_THINKS)
    schema = tmp_path / "schema.json"
    schema.write_text(json.dumps({"type": "object"}))
    options = ("-p", "Capital?", "--chat-template", template)

    result = run(
        reciter, tmp_path / "a", *options, "--mode", "eos", "--template-var", "enable_thinking=false"
    )
    (row,) = result["rows"]
    assert (row["answer"], row["thinking_tokens"]) == ("Paris", THINKING_TOKENS - 1)
    (finding,) = findings(result, "unused-template-var")
    assert finding["severity"] == "warning"
    assert "enable_thinking=false leaves the prompt unchanged" in finding["message"]

    refused = ovbench("run", reciter, *options, "--thinking", "off", "--out", tmp_path / "b")
    assert refused.returncode == 2
    assert "has no switch for thinking" in refused.stderr
    refused = ovbench("run", reciter, *options, "--json-schema", schema, "--out", tmp_path / "c")
    assert refused.returncode == 2
    assert "would hold its thought" in refused.stderr


def test_a_template_that_thinks_only_when_told_to_keeps_the_usual_limit(reciter, tmp_path):
    template = tmp_path / "opt-in.jinja"
    template.write_text(
        "{% if enable_thinking %}Use <think>.{% endif %}" + TEMPLATE.replace("is false", "== 7")
    )
    options = ("-p", "Capital?", "--mode", "eos", "--chat-template", template)
    assert run(reciter, tmp_path / "a", *options)["rows"][0]["max_new_tokens"] == 128


def test_compare_tells_a_raised_limit_from_a_change_of_the_model(reciter, tmp_path):
    run(reciter, tmp_path / "a", "-p", "Capital?", "--mode", "eos", "--max-new-tokens", 128)
    run(reciter, tmp_path / "b", "-p", "Capital?", "--mode", "eos")
    result = ovbench_json("compare", tmp_path / "a", tmp_path / "b")
    assert not findings(result, "output-changed")
    assert any("the limit on tokens" in finding["message"] for finding in findings(result, "not-comparable"))


def test_a_variable_that_works_is_not_named_and_leaves_the_usual_limit(reciter, tmp_path):
    result = run(
        reciter, tmp_path, "-p", "Capital?", "--mode", "eos", "--template-var", "enable_thinking=false"
    )
    assert not findings(result, "unused-template-var")
    assert result["rows"][0]["max_new_tokens"] == 128


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ({"template_var": {"enable_thinking": "true,false"}}, "--thinking on,off"),
        ({"template_var": {"enable_thinking": "True, False"}}, "--thinking on,off"),
        ({"template_var": {"reasoning_effort": "low,high"}}, "once for each value"),
        ({"template_var": {"enable_thinking": True}, "thinking": "off"}, "Keep one"),
        ({"raw": True, "thinking": "off"}, "Leave out one"),
    ],
)
def test_template_settings_that_would_do_something_else_are_refused(values, advice):
    with pytest.raises(InputError) as refusal:
        expand_workloads(parse_plan({"models": "m", **values}))
    assert advice in refusal.value.fix


def test_a_text_with_commas_is_one_value():
    plan = parse_plan({"models": "m", "template_var": {"persona": "calm, brief"}})
    assert expand_workloads(plan)[0].formatting.variables == {"persona": "calm, brief"}


def thinking_generation(thinking_tokens, **fields):
    ids = tuple(range(20, 28))
    written = output(ids, end=8).model_copy(update={"thinking_tokens": thinking_tokens, "thought": "Hm."})
    return generation(ids=ids, outputs=[written], **fields)


def test_the_answer_starts_with_the_step_that_gave_its_first_token():
    assert generation_figures(thinking_generation(3))["first_answer_ms"] == 130
    # With speculative decoding, the second step gives tokens 2 to 4, and the third 5 to 8.
    steps = {"step_times_ms": [100, 120, 150], "step_tokens": [1, 3, 4]}
    assert generation_figures(thinking_generation(3, **steps))["first_answer_ms"] == 120
    assert generation_figures(thinking_generation(4, **steps))["first_answer_ms"] == 150


def test_an_old_result_does_not_claim_that_there_was_no_thought():
    figures = generation_figures(generation())
    assert (figures["thinking_tokens"], figures["first_answer_ms"]) == (None, None)


@pytest.mark.parametrize(("thinking", "warnings"), [(False, ["thinking-not-off"]), (True, []), (None, [])])
def test_thought_despite_thinking_off_is_a_warning(thinking, warnings):
    (row,) = analyse(stored([(case(), workload(thinking=thinking), thinking_generation(3))])).rows
    assert row["warnings"] == warnings


def test_where_takes_the_words_of_the_option():
    entries = [(case(), workload(thinking=thinking), thinking_generation(0)) for thinking in (True, False)]
    (row,) = select(analyse(stored(entries)), ["thinking=off"]).rows
    assert row["thinking"] is False


def test_columns_take_the_wait_for_the_answer_from_eos_mode():
    entries = [
        (case(), workload(mode="fixed"), thinking_generation(8)),
        (case(), workload(mode="eos"), thinking_generation(3)),
    ]
    report = Report(analyse(stored(entries)), columns=["first_answer_ms", "thinking_tokens"])
    assert report.overview.table.cells == [["m", "130", "3"]]


@pytest.mark.parametrize(
    ("thinking_tokens", "exit_code", "words"),
    [
        (6, 0, "starts its answer after 160 ms and 6 tokens of thought, and a after 110 ms and 1 token"),
        (8, 1, "unfinished-thinking"),
    ],
)
def test_compare_tells_a_longer_wait_and_fails_where_no_answer_comes(
    thinking_tokens, exit_code, words, tmp_path, capsys
):
    entries = []
    for label, tokens in (("a", 1), ("b", thinking_tokens)):
        for number in (1, 2, 3):
            fields = {"round": number, "process_id": f"{label}{number}"}
            entries.append((case(label), workload(), thinking_generation(tokens), fields))
    folder = save(stored(entries), tmp_path / "result")
    assert main(["compare", str(folder), "--fail-slower", "20%"]) == exit_code
    assert words in " ".join(capsys.readouterr().out.split())


def test_of_several_cases_the_conclusion_and_the_overview_lead_with_the_wait_for_the_answer():
    entries = [
        (case("long"), workload(), thinking_generation(6, ttft_ms=50.0)),
        (case("short"), workload(), thinking_generation(1, ttft_ms=90.0)),
    ]
    report = Report(analyse(stored(entries)))
    assert report.conclusion[0] == (
        'For "p1", short starts its answer after 100 ms and 1 token of thought; '
        "long starts its answer after 110 ms and 6 tokens of thought."
    )
    assert report.overview.table.headings[:3] == ["case", "answer ms p1", "TTFT ms p1"]
    assert [record["first_answer_ms@p1"] for record in report.overview.records] == pytest.approx([110, 100])
