"""Stop strings that end in a space or a line break, which GenAI takes off the output."""

import json

import pytest

from ovbench.pipelines.text.metrics import generation_figures
from ovbench.schema.case import Prompt, Speculation, Workload
from ovbench.schema.trial import why_steps_are_wrong
from tests.pipelines.text.test_genai import ask, loaded, user

SDPA = {"ATTENTION_BACKEND": "SDPA"}
# The tiny model has a token for each byte.
RIVER_BANK = Prompt(id="p1", turns=("Where?",), json_schema=json.dumps({"const": "river bank"}))


def stopped(backend, **settings):
    workload = Workload(prompt=RIVER_BANK, mode="eos", stop_strings=("r ",), **settings)
    return backend.generate(workload, backend.prepare(workload, user("Where?")))


@pytest.mark.parametrize(
    ("loading", "batch"),
    [({}, 1), ({}, 2), ({"properties": SDPA}, 2), ({"properties": SDPA, "keep_history": True}, 1)],
    ids=["PA", "PA batch", "SDPA batch", "SDPA conversation"],
)
def test_such_an_answer_has_stopped_and_keeps_its_timings(check_ir, loading, batch):
    backend = loaded(check_ir, **loading)
    generation = stopped(backend, max_new_tokens=16, batch=batch)
    endings = [(output.text, output.finish_reason) for output in generation.outputs]
    assert endings == [('"river', "stop")] * batch
    assert generation.step_tokens == (batch,) * len('"river')
    assert why_steps_are_wrong(generation) is None
    assert generation_figures(generation)["tpot_ms"] > 0

    cut_short = stopped(backend, max_new_tokens=3, batch=batch)
    assert cut_short.outputs[0].finish_reason == "length"


def test_a_first_token_that_is_the_stop_string_still_gives_a_time_to_first_token(smol_ir):
    backend = loaded(smol_ir, speculation=Speculation(tokens=3, lookup_ngram=3))
    code = user("import os\nimport sys")
    generation = ask(backend, code, mode="eos", stop_strings=("\n",), formatting={"raw": True})
    (output,) = generation.outputs
    assert (output.token_count, output.finish_reason) == (0, "stop")
    assert generation_figures(generation)["ttft_ms"] > 0
    assert generation.accepted_tokens is None
