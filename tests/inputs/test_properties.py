"""Generated files: what was written comes back, and nothing but an InputError is ever raised."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovbench.inputs.prompts import load_prompts, prompts_from_texts
from ovbench.schema.case import Message
from ovbench.schema.errors import InputError
from tests.fuzzing import examples

characters = st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff")
awkward = st.sampled_from(',;"\t\\ {[\u2028')
any_text = st.text(st.characters(exclude_categories=["Cs"]), min_size=1).filter(str.strip)
# A cell that repeats the header is ambiguous; test_formats checks its refusal.
cells = (
    st.text(characters | awkward | st.just("\n"))
    .map(str.strip)
    .filter(lambda cell: cell.lower() not in ("", "prompt", "prompts"))
)
lines = st.text(characters | awkward).map(lambda text: f"Say {text}.")
line_ends = st.sampled_from(["\n", "\r\n", "\r"])
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
western = st.lists(
    st.sampled_from(["Größe", "für", "café", "l’été", "¿Qué?", "São", "5 €", "„weiß“", "–", "20°C", "på"]),
    min_size=1,
).map(" ".join)
fragments = st.sampled_from(
    [*'{}[]",;:\t\n\\ #1é', "prompt", "id", "sep=", "null", "```", '"messages":', '"role":', '"\\ud800"']
)
field_names = st.sampled_from(["id", "prompt", "prompts", "messages", "role", "content", "system", "text"])
json_values = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(["", "user", "system", "a", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(field_names, inner, max_size=3),
)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")

    def load(name: str, data: bytes, encoding: str | None = None):
        (folder / name).write_bytes(data)
        return load_prompts(str(folder / name), encoding)

    return load


@given(st.lists(any_text, min_size=1), st.booleans(), st.booleans(), line_ends, encodings)
def test_json_round_trip(load, texts, as_array, escaped, line_end, encoding):
    records = [{"prompt": text} for text in texts]
    if as_array:
        name, text = "f.json", json.dumps(records, indent=1, ensure_ascii=escaped)
    else:
        name, text = "f.jsonl", "\n".join(json.dumps(record, ensure_ascii=escaped) for record in records)
    assert load(name, text.replace("\n", line_end).encode(encoding)) == prompts_from_texts(texts)


@given(st.lists(cells, min_size=1), st.sampled_from(",;\t|"), st.booleans(), line_ends, encodings)
def test_table_round_trip(load, texts, delimiter, with_ids, line_end, encoding):
    rows = [("id", "prompt"), *((f"p{number}", text) for number, text in enumerate(texts, 1))]
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter, lineterminator="\n").writerows(
        row if with_ids else row[1:] for row in rows
    )
    data = table.getvalue().replace("\n", line_end).encode(encoding)
    assert load("f.csv", data) == prompts_from_texts(texts)


@given(st.lists(lines), line_ends, encodings)
def test_text_round_trip(load, more, line_end, encoding):
    texts = ["What is the capital of France?", *more]
    assert load("f.txt", line_end.join(texts).encode(encoding)) == prompts_from_texts(texts)


@given(st.lists(western, min_size=1), line_ends)
def test_windows_1252_round_trip(load, texts, line_end):
    assert load("f.txt", line_end.join(texts).encode("cp1252"), "cp1252") == prompts_from_texts(texts)


@pytest.mark.filterwarnings("ignore::ovbench.schema.errors.GuessedEncodingWarning")
@examples(6)
@given(
    st.binary()
    | st.lists(fragments).map(lambda parts: "".join(parts).encode())
    | json_values.map(lambda value: json.dumps(value).encode()),
    st.sampled_from(["f.jsonl", "f.json", "f.csv", "f.txt"]),
)
def test_any_bytes_give_prompts_or_an_input_error(load, data, name):
    try:
        prompts = load(name, data)
    except InputError as error:
        message = str(error).encode()  # It must be printable: no lone surrogate.
    else:
        assert len({prompt.id for prompt in prompts}) == len(prompts) > 0
        assert all(turn.strip().encode() for prompt in prompts for turn in prompt.turns)
        return
    assert name.encode() in message


messages = st.lists(
    st.builds(Message, role=st.sampled_from(["system", "user", "assistant"]), content=any_text)
)


@given(messages, any_text, st.booleans(), st.booleans())
def test_a_conversation_comes_back_from_each_of_its_spellings(load, history, question, in_parts, bare):
    written = [
        {"Role": one.role, "content": [{"type": "text", "text": one.content}] if in_parts else one.content}
        for one in (*history, Message(role="user", content=question))
    ]
    (prompt,) = load("f.jsonl", json.dumps(written if bare else {"messages": written}).encode())
    assert (list(prompt.history), prompt.turns) == (history, (question,))
