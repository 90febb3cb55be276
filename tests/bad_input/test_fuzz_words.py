"""Whatever is typed, or comes from a server, gives a value or a refusal."""

import dataclasses
import json

from hypothesis import example, given
from hypothesis import strategies as st

from ovbench.analysis.analyse import analyse
from ovbench.analysis.selection import select
from ovbench.cli import options
from ovbench.cli.option_group import plan_values
from ovbench.features.llm_bench.flags import parse_flags
from ovbench.features.llm_bench.translate import to_plan
from ovbench.features.load.cli import BatchingOptions, LoadOptions
from ovbench.features.load.plan import LoadPlan
from ovbench.features.servers.connection import ServerError
from ovbench.features.servers.scoring import pieces_of
from ovbench.features.servers.wire import error_words
from ovbench.pipelines.text.workloads import expand_workloads
from ovbench.schema.address import parse_address
from ovbench.schema.plan import Plan, parse_plan, parse_settings
from tests.builders import case, stored, workload
from tests.features.servers.test_stream import DONE, read
from tests.fuzzing import altered, examples, may_be_refused, odd_values, spliced, typed
from tests.report import samples

RUN_GROUPS = (
    *(options.PromptOptions, options.TemplateOptions, options.DecodingOptions, options.LengthOptions),
    *(options.ModelOptions, options.RuntimeOptions, options.MeasureOptions, options.QualityOptions),
)
values = typed(
    "on", "int8", "CPU", "AUTO:", "KEY=", "KEY=", "%", "h", "m", "s", "ms", "ttft=", "<", "[", most=3
)


def groups_with_one_option(groups, known):
    def group(kind, field, text):
        return kind(**{field.name: [text] if field.default_factory is list else text})

    return st.one_of(
        st.builds(group, st.just(kind), st.just(field), values)
        for kind in groups
        for field in dataclasses.fields(kind)
        if field.name in known and field.default is not False
    )


@examples(2)
@example(options.TemplateOptions(template_var=["KEY=\udc80"]))
@given(groups_with_one_option(RUN_GROUPS, Plan.model_fields))
def test_options_of_run(group):
    with may_be_refused():
        plan = parse_plan({"models": "m", **plan_values(group)})
        assert all(one.id for one in expand_workloads(plan))
        assert Plan.model_validate_json(plan.model_dump_json()) == plan


@given(st.lists(groups_with_one_option((LoadOptions, BatchingOptions), LoadPlan.model_fields), max_size=2))
def test_options_of_load(groups):
    with may_be_refused():
        levels = parse_settings(LoadPlan, plan_values(*groups)).levels(("w",), 1, 0)
        assert levels
        assert all(level.id and (level.requests or level.duration_s) for level in levels)


@given(st.integers(0, 99), st.integers(0, 99), st.integers(1, 999), st.sampled_from(["", " "]))
def test_durations_and_slos_mean_what_they_say(hours, minutes, seconds, space):
    plan = parse_plan({"models": "m", "budget": space.join([f"{hours}h", f"{minutes}m", f"{seconds}s"])})
    assert plan.budget == 3600 * hours + 60 * minutes + seconds
    slo = parse_settings(LoadPlan, {"slo": [f"ttft{space}={seconds}{space}ms", f"E2E<{seconds}s"]}).slo
    assert dict(slo) == {"ttft_ms": seconds, "e2e_ms": 1000 * seconds}


SWEEP = analyse(samples.sweep(threads=(1, 2)))


@given(
    st.sampled_from(["threads", "weights", "ttft-ms", "text", "estimates", "lora", "", "x"]),
    st.sampled_from(["=", "==", "!=", "<", ">=", ""]),
    typed("2", "int8", "null", "inf", most=2),
)
def test_where(key, relation, value):
    with may_be_refused():
        kept = {row["id"] for row in select(SWEEP, [key + relation + value]).rows}
        assert set() < kept <= {row["id"] for row in SWEEP.rows}


@given(typed("host", "127.0.0.1", ":", "80", "/v1", "/models", "[", "::1", "]", "#", "@", "?", "%", "℀"))
def test_addresses(rest):
    with may_be_refused():
        address = parse_address(f"http://{rest}")
        assert parse_address(address.origin).authority == address.authority


FLAGS = [
    *(
        "-m",
        "-d",
        "-p",
        "-pf",
        "-pi",
        "-np",
        "-ic",
        "-n",
        "-bs",
        "-s",
        "-t",
        "-f",
        "-mc",
        "--num_beams",
        "--num",
    ),
    *("--chat_iter", "--draft_model", "--num_assistant_tokens", "--assistant_confidence_threshold", "--lora"),
    *("--max_ngram_size", "--lora_alphas", "--lora_mode", "--timeout", "--streaming", "--"),
]
CONFIGS = {
    "-lc": {"CACHE_DIR": "", "NUM_STREAMS": 1},
    "--cb_config": {"cache_size": 1, "enable_prefix_caching": False},
    "--sd_generation_config": {"num_assistant_tokens": 3, "assistant_confidence_threshold": 0},
}
flags = st.tuples(
    st.sampled_from(FLAGS), typed("text_gen_chat", "chat", "a/ov/FP16", "/", "2", most=2)
) | st.one_of(st.tuples(st.just(flag), altered(good).map(json.dumps)) for flag, good in CONFIGS.items())


@given(st.lists(flags, max_size=2), st.sampled_from([[], ["--draft_model", "d"]]))
def test_flags_of_llm_bench(pairs, more):
    with may_be_refused():
        plan = to_plan(parse_flags(["-m", "m", *more, *(word for pair in pairs for word in pair)]))
        assert len(plan.models) == len(plan.assistant_tokens) == 1
        plan.model_dump_json()


CHUNKS = [
    {"choices": [{"delta": {"role": "assistant", "reasoning": "Hm"}, "token_ids": [5]}]},
    {"choices": [{"delta": {"content": "Paris"}, "token_ids": [6]}]},
    {"choices": [{"text": "", "finish_reason": "stop", "token_ids": [2]}], "timings": {"cache_n": 0}},
    {"usage": {"prompt_tokens": 9, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 1}}},
]


def as_stream(chunks):
    events = chunks if isinstance(chunks, list) else [chunks]
    return "".join(f"data: {json.dumps(one)}\n\n" for one in events).encode() + DONE


@examples(1.5)
@given(
    altered(CHUNKS).map(as_stream)
    | spliced(as_stream(CHUNKS), [b"\n", b"\r", b"\xff", b"error:", b"0", DONE])
)
def test_streams(data):
    with may_be_refused(ServerError):
        generation = read(*enumerate(data.splitlines(keepends=True), start=1))
        assert list(generation.step_times_ms) == sorted(generation.step_times_ms)
        sent_tokens = generation.outputs[0].token_count - generation.exchange.hidden_tokens
        assert sum(generation.step_tokens) in (0, sent_tokens)
        (row,) = analyse(stored([(case(), workload(), generation)])).rows
        json.dumps(row.values, allow_nan=False)


@given(
    st.recursive(
        odd_values, lambda inner: st.dictionaries(st.sampled_from(["error", "message", "detail"]), inner)
    )
)
def test_any_error_has_words(body):
    assert isinstance(error_words(json.dumps(body)), str)


@given(st.text("a é", max_size=5), st.lists(st.sampled_from(["", "a", " a", " ", "é", "\ufffd"]), max_size=5))
def test_echoed_tokens_cover_their_text_or_nothing(text, tokens):
    pieces = pieces_of(text, tokens)
    assert pieces is None or "".join(pieces) == text
