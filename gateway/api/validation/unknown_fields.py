"""Fields that a body does not declare, at any depth: each is refused, or named as ignored.

Those that are refused are the ones by which another server changes the answer: OpenAI's,
Anthropic's, vLLM, SGLang, TGI or llama.cpp. A route that declares one of them honours it. A field
that only tunes one of them, such as `mirostat_tau`, changes nothing by itself and isn't listed.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gateway.api.validation.bodies import Body, bad, unsupported
from gateway.api.validation.side_choice import user_in

_MOST_IGNORED = 32
_SCALARS = {str, int, float, bool, type(None)}
_LONGEST_NAME = 80
_SAMPLING_PARAMS = "sampling_params."
# In a list's items, these are our own reply sent back, or ask for the caching that all prompts get.
_SAY_NOTHING = {"annotations", "cache_control", "id", "index", "logprobs", "signature", "status"}


@dataclass(frozen=True, slots=True)
class Unsupported:
    advice: str
    # The values that ask for nothing, besides null. Left out, they are false, 0 and the empty ones.
    neutral: tuple[object, ...] | None = None

    def refuses(self, value: object) -> bool:
        if self.neutral is None:
            return bool(value)
        return value is not None and value not in self.neutral


# By path: `name`, `object.name` or `list[].name`.
UnsupportedFields = Mapping[str, Unsupported]


def all_of(names: str, advice: str, neutral: tuple[object, ...] | None = None) -> UnsupportedFields:
    return dict.fromkeys(names.split(), Unsupported(advice, neutral))


_ONLY_SAMPLES = "this server samples with temperature, top_k, top_p and min_p"
_OUTPUT_LIMIT = "use this route's own field for the most output tokens"
_GRAMMAR = "use structured_outputs, with json, regex or choice"
_PENALTIES = "use repetition_penalty, presence_penalty or frequency_penalty"

# On every route, at the top of the body and in `sampling_params`.
ANYWHERE: UnsupportedFields = {
    # Which weights
    **all_of(
        "adapter_id lora lora_id lora_name lora_path lora_request",
        "load the adapter, and give its name as the model",
    ),
    # The prompt
    **all_of("input_ids prompt_token_ids", "send ids to /v1/completions or to a generate route"),
    **all_of("input_embeds positional_embed_overrides prompt_embeds", "send text or token ids"),
    **all_of("audio audio_data video_data", "this server takes no audio or video"),
    **all_of("content_parts features image_data", "use this route's own field for images"),
    **all_of("media_io_kwargs mm_processor_kwargs", "the model's own processor sizes images"),
    "modalities": Unsupported("this server gives text only", ([], ["text"])),
    "chat_template": Unsupported("the model's own template is used"),
    "documents": Unsupported("put them in a message"),
    "session_params": Unsupported("send the whole prompt"),
    **all_of(
        "input_extra input_prefix input_suffix suffix",
        "write the model's own fill-in-the-middle prompt",
    ),
    **all_of("truncate truncate_prompt_tokens", "shorten the prompt"),
    "bidir_prefix_len": Unsupported("attention is causal here", (-1, 0)),
    "decision_layout": Unsupported("attention is causal here"),
    # Sampling
    **all_of("beam_width min_keep", _ONLY_SAMPLES, (0, 1)),
    **all_of("dynatemp_range mirostat samplers use_beam_search", _ONLY_SAMPLES),
    **all_of("xtc_probability", _ONLY_SAMPLES),
    **all_of("tfs_z typ_p typical_p", _ONLY_SAMPLES, (1,)),
    **all_of("adaptive_target top_n_sigma", _ONLY_SAMPLES, (-1, 0)),
    "do_sample": Unsupported("for greedy output, set temperature to 0", (True,)),
    "n_cmpl": Unsupported("use n", (1,)),
    "sampling_seed": Unsupported("use seed", ()),
    "repeat_penalty": Unsupported(_PENALTIES, (1,)),
    **all_of("dry_multiplier repetition_detection", _PENALTIES),
    **all_of("allowed_token_ids bad_words", "use logit_bias or structured_outputs"),
    "trace_decode_token_ids": Unsupported("put the tokens in the prompt, and score that"),
    **all_of("watermark watermarking", "this server has no watermark"),
    **all_of(
        "custom_logit_processor custom_params extra_args logits_processors vllm_xargs",
        "this server runs no code of a caller's",
    ),
    # Grammars
    **all_of("ebnf grammar grammar_triggers regex structural_tag", _GRAMMAR),
    **all_of("guided_choice guided_grammar guided_regex guided_whitespace_pattern", _GRAMMAR),
    **all_of("guided_decoding", _GRAMMAR),
    **all_of("guided_json json_schema", _GRAMMAR, ("",)),
    # Where the output ends
    **all_of("max_new_tokens max_output_tokens", _OUTPUT_LIMIT, ()),
    **all_of("n_predict", _OUTPUT_LIMIT, (-1,)),
    **all_of("t_max_predict_ms", _OUTPUT_LIMIT, (-1, 0)),
    **all_of(
        "max_thinking_tokens reasoning_budget_tokens thinking_budget_tokens thinking_token_budget",
        "only the limit on all output bounds thinking",
        (-1,),
    ),
    "min_new_tokens": Unsupported("use min_tokens"),
    **all_of("n_indent stop_regex stop_sequences", "use stop"),
    "no_stop_trim": Unsupported("use include_stop_str_in_output"),
    # What the reply holds
    "echo": Unsupported("it is for /v1/completions"),
    **all_of(
        "decoder_input_details n_probs post_sampling_probs return_logprob top_logprobs_num "
        "top_n_tokens",
        "use this route's own fields for logprobs",
    ),
    **all_of(
        "logprob_token_ids token_ids_logprob token_ids_logprob_rows",
        "use logprob_token_ids on chat, on completions or in vLLM's sampling_params",
    ),
    **all_of("prompt_logprob_token_ids", "use prompt_logprobs"),
    **all_of("prompt_logprob_start", "prompt_logprobs scores the whole prompt", ()),
    **all_of("logprob_start_len", "prompt_logprobs scores the whole prompt", (-1,)),
    **all_of(
        "return_input_ids_in_sglext return_output_ids_in_sglext return_prompt_token_ids "
        "return_tokens",
        "use return_token_ids under /v1",
    ),
    **all_of(
        "return_sample_support return_sampling_mask sampling_logprobs_mode",
        "each generate route has its own way to ask for sampling masks",
    ),
    **all_of(
        "response_fields return_entropy return_flat_raw_output_top_logprobs "
        "return_flat_raw_sampling_mask return_flat_raw_top_logprobs return_full_text "
        "return_hidden_states return_indexer_topk return_meta_info return_prompt_features "
        "return_prompt_text return_token_offsets",
        "leave it out",
    ),
    **all_of(
        "aux_prompt_start return_routed_experts routed_experts_prompt_start "
        "routed_experts_start_len",
        "chat, completions and each generate route have their own fields for the routed experts "
        "that --enable-return-routed-experts records",
    ),
    # The rest
    "extra_key": Unsupported("use cache_salt"),
    "function_call": Unsupported("use tool_choice"),
    **all_of("functions", "use tools"),
    **all_of("ec_transfer_params kv_transfer_params", "the gateway places requests itself"),
    "moderation": Unsupported("this server has no moderation model"),
    "web_search_options": Unsupported("use tools", ()),
    "weight_version": Unsupported("it belongs at the top of the body"),
    "response_format.value": Unsupported("use the type json_schema, with json_schema.schema"),
    "stream_options.include_internal_content": Unsupported("leave it out"),
}

# On the routes that render a chat template.
IN_CONVERSATIONS: UnsupportedFields = {
    **all_of("generation_prompt guideline task tool_prompt", "put the text in a message"),
    "enable_thinking": Unsupported("put it in chat_template_kwargs", ()),
    "parse_tool_calls": Unsupported("for raw text, use /v1/completions", (True,)),
    "separate_reasoning": Unsupported("for raw text, use /v1/completions", (True,)),
    "reasoning_format": Unsupported("for raw text, use /v1/completions", ("auto", "deepseek")),
    "verbosity": Unsupported("say how long to be in a message", ("medium",)),
}

# On the routes that take `sampling_params`.
ON_GENERATE_ROUTES: UnsupportedFields = {
    "max_completion_tokens": Unsupported(_OUTPUT_LIMIT),
    "response_format": Unsupported("use sampling_params.structured_outputs"),
}


def check_unknown_fields(body: Body, refused: UnsupportedFields = ANYWHERE) -> list[str]:
    """The paths of the first fields that are ignored. Raises for any that is not supported."""
    ignored: dict[str, None] = {}  # an ordered set
    for prefix, holder in _objects_in(body, ""):
        for name, value in holder.other_fields.items():
            path = prefix + name[:_LONGEST_NAME]
            known = refused.get(path) or refused.get(path.removeprefix(_SAMPLING_PARAMS))
            if name == "best_of" and prefix in ("", _SAMPLING_PARAMS):
                _check_best_of(path, value, holder)
            elif known and known.refuses(value):
                raise unsupported(path, known.advice)
            elif not known and len(ignored) < _MOST_IGNORED and _says_something(path, name, value):
                ignored[path] = None
    return list(ignored)


def refuse_misplaced_fields(body: Body, sampling_params: type[Body]) -> None:
    for name, field in sampling_params.model_fields.items():
        if body.other_fields.get(field.alias or name) is not None:
            raise bad(field.alias or name, "belongs in sampling_params")


def _objects_in(body: Body, prefix: str) -> Iterator[tuple[str, Body]]:
    """The body and each object within it, with what its fields' paths begin with."""
    yield prefix, body
    given = vars(body)
    for name in sorted(body.model_fields_set):
        value = given.get(name)
        first = value[0] if value and type(value) is list else value
        if type(first) in _SCALARS:  # `isinstance` is slow with pydantic's classes
            continue
        if isinstance(value, Body):
            yield from _objects_in(value, f"{prefix}{name}.")
        elif isinstance(value, list) and isinstance(first, Body):
            for item in value:
                yield from _objects_in(item, f"{prefix}{name}[].")


def _says_something(path: str, name: str, value: object) -> bool:
    if user_in(path, value):  # a route reads it
        return False
    return value is not None and not ("[]." in path and name in _SAY_NOTHING)


def _check_best_of(path: str, value: object, holder: Body) -> None:
    if value and value not in (1, getattr(holder, "n", None)):
        raise unsupported(path, "ask for n choices with logprobs")
