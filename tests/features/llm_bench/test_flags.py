"""From llm_bench's command line to a Plan."""

import json

import pytest

from ovbench.features.llm_bench.flags import IGNORED, REFUSED, parse_flags
from ovbench.features.llm_bench.translate import heading_of, to_plan
from ovbench.schema.errors import InputError
from tests.commands import ROOT

CHAT = ["-t", "text_gen_chat"]
OF_VISION = ("-v", "--video", "--pruning_ratio")
CACHING = ["--cb_config", '{"enable_prefix_caching": true}']


def plan_of(*words):
    return to_plan(parse_flags(["-m", "model", *map(str, words)]))


def settled(*words, kind=None):
    flags = parse_flags(["-m", "model", *map(str, words)])
    return to_plan(flags, kind), flags


def prompt_file(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def test_the_defaults_are_those_of_llm_bench():
    plan = plan_of()
    assert [prompt.turns for prompt in plan.prompt] == [("What is OpenVINO?",)]
    assert (plan.max_new_tokens, plan.batch, plan.beams, plan.seed) == ((512,), (1,), (1,), 42)
    assert (plan.device, plan.raw, plan.mode, plan.prefix_cache) == (("cpu",), True, "fixed", (False,))
    assert (plan.warm_up, plan.repeats, plan.rounds, plan.order) == ("full", 0, 1, "interleaved")


@pytest.mark.parametrize(
    ("words", "changed"),
    [
        (["-ic", 64, "-n", 3], {"max_new_tokens": (64,), "repeats": 3}),
        (["--infer_c=8"], {"max_new_tokens": (8,)}),
        (["-bs", 4, "--num_beams", 2, "-s", 7], {"batch": (4,), "beams": (2,), "seed": 7}),
        (["-d", "AUTO:GPU,CPU"], {"device": ("AUTO:GPU,CPU",)}),
        (["--end_token_stopping"], {"mode": "eos"}),
        (
            ["--apply_chat_template", "-np", 5],
            {"raw": False, "require_template": True, "max_input_tokens": 5},
        ),
        (["--memory_consumption_cooldown", 2], {"cooldown": 2}),
        (["--subsequent"], {"order": "by-prompt"}),
        (["-lc", '{"NUM_STREAMS": 1, "CACHE_DIR": ""}'], {"set": {"NUM_STREAMS": (1,)}}),
        (["--genai", "--use_cb", "-f", "ov", "--disable_prompt_permutation"], {}),
        (
            ["--max_ngram_size", 2, "--num_assistant_tokens", 4],
            {"prompt_lookup": (True,), "lookup_ngram": 2, "assistant_tokens": (4,)},
        ),
        (
            ["--draft_model", "d", "--draft_device", "GPU", "--assistant_confidence_threshold", 0.4],
            {"draft_model": ("d",), "draft_device": "GPU", "assistant_confidence": 0.4},
        ),
        (
            ["--draft_model", "d", "--sd_generation_config", '{"num_assistant_tokens": 7}'],
            {"draft_model": ("d",), "assistant_tokens": (7,)},
        ),
        (
            ["--draft_model", "d", "--sd_generation_config", '{"tree_depth": 2, "branching_factor": 3}'],
            {"draft_model": ("d",), "tree_depth": 2, "branching_factor": 3},
        ),
        (
            ["--draft_model", "mtp", "--sd_generation_config", '{"tree_depth": 0, "branching_factor": 1}'],
            {"draft_model": ("mtp",)},
        ),
        (
            ["--lora", "a", "--lora_alphas", 0.5, "--lora_mode", "fuse"],
            {"lora": ("a",), "lora_alpha": 0.5, "lora_mode": "fuse"},
        ),
    ],
)
def test_a_flag_changes_its_setting_and_no_other(words, changed):
    assert dict(plan_of(*words)) == dict(plan_of()) | changed


def test_a_config_may_be_a_file_and_cache_hits_are_measured_on_request(tmp_path):
    file = prompt_file(tmp_path / "cb.json", {"enable_prefix_caching": True, "num_kv_blocks": 9})
    plan = plan_of("--cb_config", file, "--disable_prompt_permutation")
    assert (plan.prefix_cache, plan.scheduler_config.num_kv_blocks) == ((True,), 9)


@pytest.mark.parametrize("flag", [flag for names in REFUSED for flag in names])
def test_a_flag_that_is_not_followed_is_refused_by_name(flag):
    task = "text_embed" if "embed" in flag else "visual_text_gen" if flag in OF_VISION else "text_gen"
    for words in ([flag], [flag, "1"]):
        with pytest.raises(InputError) as refused:
            plan_of("-t", task, "-mc", 3, "--lora", "a", "--draft_model", "d", *words)
        assert flag in refused.value.cause.removesuffix(" is not supported.").split("/")


@pytest.mark.parametrize(
    ("others", "ignored"),
    [
        *(([], [names[-1], "1"]) for names in IGNORED),
        *(
            ([], [flag])
            for flag in ("--torch_compile_dynamic", "--empty_lora", "--embedding_pad_to_max_length")
        ),
        *(
            ([], [flag, 2])
            for flag in ("--chat_iter", "--num_assistant_tokens", "--max_ngram_size", "--media")
        ),
        *(([], [flag, 1]) for flag in ("--lora_alphas", "--draft_device", "--draft_cb_config", "--video")),
        ([], ["--assistant_confidence_threshold", 0]),
        ([], ["--memory_consumption_dir", "logs"]),
        (["-pf", "chat", "-pi", 0, *CHAT], ["--prompt", "a"]),
        (["-pf", "chat", "-pi", 0, *CHAT], ["--chat_iter", 2]),
        (CHAT, ["--batch_size", 2]),
        (CHAT, ["--num_prefill_tokens", 2]),
        (["-t", "visual_text_gen"], ["--batch_size", 2]),
        (["-t", "text_rerank"], ["--batch_size", 2]),
        (["-t", "embed"], ["--infer_count", 2]),
        (["-t", "speech_to_text"], ["--num_beams", 2]),
    ],
    ids=str,
)
def test_a_flag_that_is_ignored_changes_nothing_and_gets_a_note(others, ignored):
    (plan, flags), (plain, without) = settled(*others, *ignored), settled(*others)
    assert (plan, without.notes) == (plain, [])
    assert [note.partition(":")[0] for note in flags.notes] == [f"{ignored[0]} is ignored"]


def test_the_page_has_every_flag(capsys):
    assert parse_flags(["--help"]) is None
    shown = {word.strip(",") for word in capsys.readouterr().out.split() if word.startswith("--")}
    page = (ROOT / "docs/reference/llm-bench.md").read_text(encoding="utf-8")
    assert "--infer_count" in shown
    assert [
        flag for flag in {*shown, *(names[-1] for names in IGNORED | REFUSED)} if f"{flag}`" not in page
    ] == []


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--no_such_flag"], "--no_such_flag"),
        (["-f", "pt"], "--framework pt"),
        (["-t", "image_gen"], "--task image_gen"),
        (["-ic", 0], "--infer_count cannot be 0"),
        (["-n", -1], "--num_iters cannot be -1"),
        (["-bs", 0], "--batch_size cannot be 0"),
        (["-np", 0], "--num_prefill_tokens cannot be 0"),
        (["-mc", 5], "--memory_consumption"),
        (["-p", ""], "is empty"),
        (["-pi", 1], "--prompt_index 1"),
        ([*CHAT, "--chat_iter", 0], "--chat_iter"),
        (["-lc", "missing.json"], "--load_config missing.json is neither a file nor JSON"),
        (["-lc", "[1]"], "no JSON object"),
        (["-lc", '{"A": {"B": 1}}'], "A in --load_config"),
        (["--cb_config", '{"cache_sise": 1}'], "cache_sise in --cb_config"),
        (["--cb_config", '{"max_num_seqs": 0}'], "max_num_seqs in --cb_config"),
        (CACHING, "--disable_prompt_permutation"),
        (["--draft_model", "d", "--num_assistant_tokens", 0], "--num_assistant_tokens"),
        (["--draft_model", "d", "--max_ngram_size", 3, "--num_assistant_tokens", 2], "--max_ngram_size"),
        (["--draft_model", "d", "--sd_generation_config", '{"tree_depth": -2}'], "tree_depth in --sd_gen"),
        (["--draft_model", "d", "--sd_generation_config", '{"branching_factor": 2}'], "without tree_depth"),
        (["--draft_model", "d", "--sd_generation_config", '{"tree_width": 2}'], "tree_width"),
        (["--lora", "a", "b"], "--lora"),
        (["--lora", "a", "--lora_alphas", 1, 2], "--lora_alphas"),
        (["-t", "speech_to_text", "-ic", 9], "--infer_count is not supported for speech_to_text"),
        (["-t", "text_embed", "--media", "a.png"], "--media is not supported for text_embed"),
        (["-t", "text_embed", "--embedding_pooling", "max"], "--embedding_pooling cannot be max"),
        (["-t", "text_rerank", "--texts", "a", "--texts_file", "b"], "--texts and --texts_file"),
        (["-t", "visual_text_gen", "--media", "http://127.0.0.1/a.png"], "is a web address"),
        (["--lora", "a", "--lora_mode", "x"], "--lora_mode"),
    ],
)
def test_what_cannot_be_followed_or_makes_no_sense_is_refused(words, named):
    with pytest.raises(InputError) as refused:
        plan_of(*words)
    assert named in refused.value.cause


def test_prompts_are_counted_across_files_and_kept_exactly(tmp_path):
    first = prompt_file(tmp_path / "a.jsonl", {"prompt": " zero\n"}, {"prompt": "one"})
    second = prompt_file(tmp_path / "b.jsonl", {"prompt": "二", "width": 512})
    plan = plan_of("-pf", first, second, "-pi", 2, 0, 2)
    assert [(prompt.id, prompt.turns) for prompt in plan.prompt] == [("P2", ("二",)), ("P0", (" zero\n",))]


@pytest.mark.parametrize(
    ("record", "flag"),
    [({"prompt": ["a", "b"]}, CHAT), ({"prompt": "a", "system": "b"}, ["--apply_chat_template"])],
)
def test_a_prompt_that_needs_a_template_is_not_flattened(tmp_path, record, flag):
    file = prompt_file(tmp_path / "a.jsonl", record)
    with pytest.raises(InputError, match=" ".join(flag)):
        plan_of("-pf", file)
    assert not plan_of("-pf", file, *flag).raw


def test_the_other_tasks_have_their_own_prompts():
    chat = plan_of(*CHAT, "-p", "Hi", "--chat_iter", 3)
    assert (chat.prompt[0].turns, chat.mode) == (("Hi",) * 3, "eos")
    assert plan_of("-t", "code_gen").prompt[0].turns[0].startswith("def ")


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("models/wren-1b/", ("wren-1b", "ov", "")),
        ("models/wren-1b/pytorch/ov/OV_FP16-INT4_SYM", ("wren-1b", "ov(pytorch)", "OV_FP16-INT4_SYM")),
        ("wren-1b/FP16", ("wren-1b", "ov(FP16)", "FP16")),
        ("mine=models/wren-1b", ("mine", "ov", "")),
    ],
)
def test_name_framework_and_precision_come_from_the_path(model, expected):
    heading = heading_of(parse_flags(["-m", model]))
    assert (heading.model, heading.framework, heading.precision) == expected
