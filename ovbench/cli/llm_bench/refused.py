"""The flags of llm_bench that we do not follow, and what to do instead."""

_TEXT_ONLY = "ovbench measures text generation only, so keep llm_bench for this run."


def _flags(names: str, reason: str) -> dict[tuple[str, ...], str]:
    return {tuple(flag.split("/")): reason for flag in names.split()}


REFUSED = {
    **_flags(
        "--media -i/--images -v/--video -vf/--video_frames --pruning_ratio --relevance_weight",
        f"It is for images, video or speech as input. {_TEXT_ONLY}",
    ),
    **_flags(
        "--num_steps --height --width --static_reshape --frame_rate --num_frames --negative_prompt "
        "-mi/--mask_image --strength --taylorseer_config",
        f"It is for generating images or video. {_TEXT_ONLY}",
    ),
    **_flags(
        "--embedding_pooling --embedding_normalize --embedding_pad_to_max_length --embedding_max_length "
        "--embedding_padding_side --embedding_prompt --reranking_max_length --reranking_top_n --texts "
        "--texts_file",
        f"It is for embedding or reranking. {_TEXT_ONLY}",
    ),
    **_flags(
        "--speaker_embeddings --vocoder_path --speech_language --speech_voice",
        f"It is for generating speech. {_TEXT_ONLY}",
    ),
    **_flags(
        "--optimum --torch_compile_backend --torch_compile_dynamic --torch_compile_options "
        "--torch_compile_input_module",
        "ovbench runs OpenVINO GenAI, not Optimum or PyTorch. Leave it out, or keep llm_bench for this run.",
    ),
    **_flags("--set_torch_thread", "The measuring process has no PyTorch. Leave it out."),
    **_flags(
        "--from_onnx --convert_tokenizer",
        "Make the model and its tokenizer with `ovbench export`, and give that folder to -m.",
    ),
    **_flags(
        "--memory_consumption_cooldown --memory_consumption_interval -mc_dir/--memory_consumption_dir "
        "--memory_sampler",
        "The process's peak memory is recorded for every trial, and needs no settings. Leave it out: "
        "-mc puts it into the reports.",
    ),
    **_flags(
        "--streaming -tl/--tokens_len",
        "A streamer slows down what is timed, and every token's time is recorded without one. Leave it out, "
        "or see streamed output with `ovbench chat`.",
    ),
    **_flags("--empty_lora", "Run once with --lora and once without."),
    **_flags(
        "--draft_cb_config", "The draft model gets its share of the main model's cache. Use --cb_config."
    ),
    **_flags(
        "--full_chat",
        "Each turn gets the whole history, and the runtime reuses what it has read. Leave it out.",
    ),
}
