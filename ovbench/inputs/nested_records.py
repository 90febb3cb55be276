"""Records that wrap their prompts: a line of an OpenAI batch file, and an article of SQuAD.

A record is one JSON object of a prompt file. These are unwrapped into plain records, which each hold the
fields of one prompt at their top level.
"""

from ovbench.inputs.records import Fields, is_empty, shown
from ovbench.schema.errors import InputError

_ENDPOINTS = ("/chat/completions", "/completions", "/responses", "/embeddings")


def unwrapped(fields: Fields) -> list[Fields]:
    """Return a plain record for each prompt inside this one. Any other record comes back as it is."""
    body = fields.get("body")
    if isinstance(body, dict):
        return _batch_prompts(fields, body)
    paragraphs = fields.get("paragraphs")
    if isinstance(paragraphs, list):
        article = _without(fields, "paragraphs")
        return _squad_questions(article, paragraphs) or [fields]
    return [fields]


def _batch_prompts(line: Fields, body: Fields) -> list[Fields]:
    """Return the prompts of one line of a batch file, whose `body` is a request to OpenAI's API."""
    url = line.get("url")
    if url is not None and not str(url).endswith(_ENDPOINTS):
        raise InputError(
            f"the request is for {shown(url)}.", f"Keep only requests for {', '.join(_ENDPOINTS)}."
        )
    request = _without(line, "custom_id", "method", "url", "body") | body
    if "custom_id" in line:
        request["id"] = line["custom_id"]
    if "messages" in request:
        return [request]
    if "input" in request:
        return _input_prompts(request)
    if "prompt" in request:
        # This is a request for /completions, which applies no chat template.
        return _record_for_each_text(request | {"raw": True}, request["prompt"], "prompt")
    raise InputError('"body" has no "messages", "input" or "prompt".', "Add one, or remove the request.")


def _input_prompts(request: Fields) -> list[Fields]:
    """Return the prompts of a request for a response or for embeddings, which has them under "input"."""
    request_input = request.pop("input")
    if not is_empty(request.get("instructions")):
        request["system"] = request.pop("instructions")
    # Here "prompt" names a template that OpenAI keeps, and "text" holds settings. Neither is a text to send,
    # so they get dotted names, under which they are reported as unused.
    request["body.prompt"] = request.pop("prompt", None)
    settings = request.pop("text", None)
    if isinstance(settings, dict):
        request["response_format"] = _as_response_format(settings.pop("format", None))
        request |= {f"text.{name}": value for name, value in settings.items()}
    if isinstance(request_input, list) and any(isinstance(item, dict) for item in request_input):
        return [request | {"messages": request_input}]
    return _record_for_each_text(request, request_input, "input")


def _as_response_format(text_format: object) -> object:
    """Rewrite the Responses API's "text.format" as the "response_format" of a chat completion."""
    match text_format:
        case {"type": "json_schema", "schema": schema}:
            return {"type": "json_schema", "json_schema": {"schema": schema}}
    return text_format


def _record_for_each_text(request: Fields, value: object, field: str) -> list[Fields]:
    """Copy the request for each text in the value of a field. Several copies get ids such as "a/1".

    In a request, a list of texts is several prompts and not the turns of one.
    """
    texts = value if isinstance(value, list) and value else [value]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f'"{field}" is {shown(value)}, not text.', "Give a text or a list of texts.")
    records = [request | {"prompt": text} for text in texts]
    if len(records) > 1 and not is_empty(request.get("id")):
        for number, record in enumerate(records, 1):
            record["id"] = f"{request['id']}/{number}"
    return records


def _squad_questions(article: Fields, paragraphs: list[object]) -> list[Fields]:
    """Return a record for each question of an article, or none if a paragraph is not in SQuAD's form."""
    records = []
    for paragraph in paragraphs:
        if not isinstance(paragraph, dict) or not isinstance(paragraph.get("qas"), list):
            return []
        shared = _without(article | paragraph, "qas", "id")
        for question in paragraph["qas"]:
            if not isinstance(question, dict):
                return []
            records.append(shared | question)
    return records


def _without(fields: Fields, *names: str) -> Fields:
    return {name: value for name, value in fields.items() if name not in names}
