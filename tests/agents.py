"""A small agent's conversation, and a chat template that writes all of it."""

import json

TOOL = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "Gives the next <high> tide of a harbour, in Größe.",
        "parameters": {
            "type": "object",
            "properties": {"Port": {"type": "string"}, "Day": {"type": "string"}},
        },
    },
}
ARGUMENTS = {"Port": "Brest", "Day": "Mañana"}
CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "tide", "arguments": json.dumps(ARGUMENTS, ensure_ascii=False)},
}
ASKED = {"role": "user", "content": "When is high tide in Brest?"}
CALLED = {"role": "assistant", "content": None, "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "14:05", "tool_call_id": "call00001"}
ANSWERED = {"role": "assistant", "content": "At five past two."}
ASKED_AGAIN = {"role": "user", "content": "Is that after noon?"}
ONE_REQUEST = {"tools": [TOOL], "messages": [ASKED, CALLED, RESULT]}
RECORDING = {"tools": [TOOL], "messages": [ASKED, CALLED, RESULT, ANSWERED, ASKED_AGAIN, ANSWERED]}

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool | tojson }}{% endfor %}<|im_end|>\n"
    "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def saved_record(folder, record):
    path = folder / "agent.jsonl"
    path.write_text(json.dumps(record), encoding="utf-8")
    return str(path)


def workload_of(folder, record, **options):
    """Gives the one workload of a prompt file with this record."""
    from ovbench.pipelines.text.workloads import expand_workloads
    from ovbench.schema.plan import parse_plan

    plan = parse_plan(
        {"models": ["any"], "prompts": [saved_record(folder, record)], "mode": "eos", **options}
    )
    (workload,) = expand_workloads(plan)
    return workload
