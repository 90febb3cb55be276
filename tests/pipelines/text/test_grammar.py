"""The real runtime writes what a schema's text says, as the jsonschema library judges."""

import json

import openvino_genai as genai
import pytest
from jsonschema import Draft202012Validator

from ovbench.pipelines.text.decoding import generation_config
from ovbench.pipelines.text.grammar import may_be_misread, schema_for_genai
from ovbench.schema.case import Prompt, Sampling, Workload
from tests.builders import case
from tests.pipelines.text.test_structured import PERSON

TEXTS = ["größe", "référence", "m²1", "ÿÀa", "名前", "😀a", 'é1 "a" \\ (b)* [c]/\n', 'a"b', "a\\b"]
PATTERNS = ["^größe$", "^[À-ÿa-z]{6}$", "^[äa]{6}$", "^[-ß0-9]{6}$", r"^[\xe4\d]{6}$", "^[一-龥]{2}😀$"]


def holding(properties, **more):
    return {"type": "object", "properties": properties, "required": list(properties), **more}


SCHEMAS = [
    *(holding({text: {"const": 1}}) for text in TEXTS),
    *({"const": text} for text in TEXTS),
    *({"type": "string", "pattern": pattern} for pattern in PATTERNS),
    {"type": "string", "enum": ["größe", "début", "a"]},
    {"const": {"größe": ["début", 1]}},
    holding({"größe": {"const": "é1"}, "again": {"$ref": "#/properties/größe"}}),
    holding({"enum": {"$ref": "#/$defs/const"}}, **{"$defs": {"const": {"enum": ["début"]}}}),
    {"type": "object", "properties": {"größe": {"const": 1}, "début": {"const": 2}}, "minProperties": 1}
    | {"additionalProperties": False},
]


@pytest.fixture(scope="module")
def pipeline(check_ir):
    return genai.LLMPipeline(check_ir, "CPU", INFERENCE_NUM_THREADS=1)


def answers(pipeline, schema):
    """Sampled, since this model's greedy choice is white space without end."""
    prompt = Prompt(id="p", turns=("Hello",), json_schema=json.dumps(schema))
    stop_ids = {pipeline.get_tokenizer().get_eos_token_id()}
    for seed in range(1, 5):
        workload = Workload(prompt=prompt, max_new_tokens=200, sampling=Sampling(temperature=20, seed=seed))
        config = generation_config(case(), workload, stop_ids)
        config.apply_chat_template = False
        yield pipeline.generate(["Hello"], config).texts[0]


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_the_answer_has_the_text_of_the_schema(pipeline, schema):
    for answer in answers(pipeline, schema):
        Draft202012Validator(schema).validate(json.loads(answer))


def test_white_space_in_a_class_does_not_swallow_the_digit_after_it(pipeline):
    schema = {"type": "string", "pattern": r"^[\s\d]{12}$"}
    characters = {character for answer in answers(pipeline, schema) for character in answer.strip('"')}
    assert any(character.isdigit() for character in characters)
    assert all(character.isspace() or character in "0123456789" for character in characters)


def test_other_schemas_and_later_releases_get_the_text_as_it_is():
    assert schema_for_genai(PERSON, genai.__version__) == PERSON
    german = json.dumps(holding({"größe": {"type": "number"}}))
    assert schema_for_genai(german, "2027.0.0.0-1-abc") == german
    assert (may_be_misread(PERSON), may_be_misread(german)) == (False, True)
