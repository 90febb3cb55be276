"""JSON Schemas: which are taken, what is sent, and how answers are judged."""

import json

import pytest

from ovbench.analysis.analyse import analyse
from ovbench.pipelines.text.json_schema import checked_schema
from ovbench.pipelines.text.rules import why_workload_is_impossible
from ovbench.pipelines.text.workloads import expand_workloads
from ovbench.report.contents import Report
from ovbench.schema.case import Prompt, Workload
from ovbench.schema.errors import InputError
from ovbench.schema.plan import parse_plan
from tests.builders import case, generation, stored

PERSON = json.dumps(
    {
        "type": "object",
        "properties": {"name": {"type": "string"}, "age": {"$ref": "#/$defs/age"}},
        "required": ["name", "age"],
        "$defs": {"age": {"type": "integer"}},
    }
)
ASKED = Prompt(id="p1", turns=("Give a person as JSON",), json_schema=PERSON)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"type": "object",}', "is not valid JSON"),
        ('{"maximum": NaN}', "is not valid JSON"),
        ('{"type": "text"}', r"is no JSON Schema: at \$.type"),
        ("[1]", "is no JSON Schema"),
        ('{"$schema": 4, "type": "string"}', "is no JSON Schema"),
        ('{"name": "Ada", "age": 36}', "has no keyword"),
        ('{"type": "json_schema", "json_schema": {"schema": {}}}', "is a whole response_format"),
        ("false", "has no keyword"),
        ('{"items": {"$ref": "#/$defs/gone"}}', 'refers to "#/.defs/gone"'),
        ('{"items": {"$ref": "other.json"}}', 'refers to "other.json"'),
        ('{"$ref": "#"}', "is nested without end"),
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(text, cause):
    with pytest.raises(InputError, match=f"s.json {cause}"):
        checked_schema(text, "s.json")


def test_a_schema_keeps_the_order_of_its_keys_and_may_hold_itself():
    assert checked_schema(json.dumps(json.loads(PERSON), indent=2), "s") == PERSON
    assert checked_schema('{"items": {"$ref": "#"}}', "s") == '{"items": {"$ref": "#"}}'


def expanded(**values):
    plan = parse_plan({"models": "m", **values})
    return [(one.json_schema, one.prompt.json_schema, one.mode) for one in expand_workloads(plan)]


def test_none_stands_beside_a_schema_and_both_stop_at_the_end_token(tmp_path):
    file = tmp_path / "person.json"
    file.write_text(PERSON, encoding="utf-16")
    assert expanded(prompt="Hi", json_schema=["none", file]) == [
        (None, None, "eos"),
        ("person.json", PERSON, "eos"),
    ]
    assert expanded(prompt="Hi", json_schema=file, mode="fixed") == [("person.json", PERSON, "fixed")]
    assert [mode for *_, mode in expanded(prompt=[ASKED], mode="both")] == ["fixed", "eos"]
    assert expanded(prompt=[ASKED]) == [("response_format", PERSON, "eos")]
    assert expanded(prompt=[ASKED], json_schema="none") == [(None, None, "eos")]
    with pytest.raises(InputError, match="of its own"):
        expanded(prompt=[ASKED], json_schema=file)
    with pytest.raises(InputError, match='response_format of prompt "p1" is no JSON Schema'):
        expanded(prompt=[ASKED.model_copy(update={"json_schema": '{"type": 1}'})])


def test_beams_are_refused_since_they_ignore_the_schema():
    assert "ignore" in why_workload_is_impossible(case(), Workload(prompt=ASKED, beams=2), None).cause


@pytest.mark.parametrize(
    ("answer", "end", "why"),
    [
        ('{"name": "Ada", "age": "old"}', 8, "'old' is not of type 'integer'"),
        ('{"name": "Ada", "age": NaN}', 8, "it is not JSON"),
        ("Ada is 36.", None, "it is not JSON"),
        ('{"name": "Ada Lo', None, "was cut off"),
    ],
)
def test_the_share_counts_each_trial_and_the_finding_says_why(answer, end, why):
    good, bad = generation(text='{"name": "Ada", "age": 36}', end=8), generation(text=answer, end=end)
    made = [good, good, good, bad]
    analysed = analyse(
        stored([(case(), Workload(prompt=ASKED), one, {"repeat": at}) for at, one in enumerate(made, 1)])
    )
    assert analysed.rows[0]["valid_share"] == 0.75
    assert Report(analysed).overview.records[0]["valid_share"] == 0.75
    (finding,) = [one for one in analysed.findings if one.code == "invalid-json"]
    assert why in finding.message
