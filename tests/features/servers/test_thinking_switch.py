"""--thinking, --template-var and the default limit, for a model on a server."""

import pytest

from ovbench.runner.run import RunRequest, execute
from ovbench.schema.errors import InputError
from ovbench.schema.plan import parse_plan
from tests.features.servers.scripted import Script, serving

pytestmark = pytest.mark.slow
LONG_THOUGHT = "".join(f" {number}" for number in range(150))


def run(script, folder, **values):
    values = {"prompt": ["Where is the Louvre?"], "mode": "eos", "rounds": 1, "repeats": 1, **values}
    with serving(script) as server:
        return execute(RunRequest(parse_plan({"models": server.url, **values}), out=folder / "out"))


@pytest.mark.parametrize(
    ("dialect", "switch"),
    [("llama-server", "enable_thinking"), ("vllm", "thinking"), ("model-server", "enable_thinking")],
)
def test_both_settings_are_measured_through_the_templates_own_switch(dialect, switch, tmp_path):
    script = Script(dialect, reasoning=LONG_THOUGHT, thinking_switch=switch, gap_ms=0.3, context=8192)
    on, off = run(script, tmp_path, thinking=["on", "off"]).rows
    assert (on["workload"], on["max_new_tokens"], on["finish_reason"]) == ("p1 thinking on", 4096, "stop")
    assert on["first_answer_ms"] > 150 * 0.3
    assert (off["workload"], off["max_new_tokens"], off["thinking_tokens"]) == ("p1 thinking off", 128, 0)


@pytest.mark.parametrize("reasoning", ["", "Hm."])
@pytest.mark.parametrize("dialect", ["llama-server", "model-server", "plain"])
def test_a_server_without_the_switch_is_refused(dialect, reasoning, tmp_path):
    with pytest.raises(InputError, match=r"no switch for thinking|has no --thinking"):
        run(Script(dialect, reasoning=reasoning), tmp_path, thinking="off")


def test_the_default_limit_is_raised_as_far_as_the_context_has_room(tmp_path):
    (row,) = run(Script("llama-server", reasoning="Hm.", context=1000), tmp_path).rows
    assert row["max_new_tokens"] == 1000 - row["input_tokens"]


def test_a_thought_that_an_unseen_template_opened_gets_room_to_end(tmp_path):
    script = Script(answer=f"{LONG_THOUGHT}\n</think> Paris.", gap_ms=0.3)
    (row,) = run(script, tmp_path).rows
    assert (row["max_new_tokens"], row["answer"]) == (4096, "Paris.")


@pytest.mark.parametrize(("fault", "values"), [("stall", {}), ("500", {"thinking": "off"})])
def test_a_server_that_fails_the_first_question_fails_in_its_trials(fault, values, tmp_path):
    (row,) = run(Script("model-server", fault=fault), tmp_path, timeout=1, **values).rows
    assert (row["trials"], row["failed_trials"]) == (0, 1)


def test_a_server_that_does_not_think_keeps_the_usual_limit(tmp_path):
    (row,) = run(Script("llama-server"), tmp_path).rows
    assert (row["max_new_tokens"], row["thinking_tokens"]) == (128, 0)
    assert row["first_answer_ms"] == pytest.approx(row["ttft_ms"])


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"enable_thinking": False}, []),
        ({"enable_thinking": True}, [("info", "enable_thinking")]),
        ({"enable_thinking": "off"}, [("warning", "enable_thinking")]),
        ({"enable_thinking": False, "effort": "low"}, [("warning", "effort")]),
    ],
)
def test_each_variable_that_leaves_the_prompt_unchanged_is_named(variables, named, tmp_path):
    results = run(Script("llama-server", thinking_switch="enable_thinking"), tmp_path, template_var=variables)
    unused = [finding for finding in results.findings if finding["code"] == "unused-template-var"]
    assert [(finding["severity"], finding["evidence"]["variable"]) for finding in unused] == named
