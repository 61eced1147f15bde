"""Fields that change an answer on other servers. A request honours each, or refuses it by name.

Each is listed with the values that ask for nothing, since many clients send every default.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import model_validator

from cluster.errors import RequestError
from router.api.common.body import Body

Harmless = Mapping[str, tuple[Any, ...]]

_EMPTY: tuple[Any, ...] = ("", [], {})
_OFF = (False,)

_OPENAI: Harmless = {
    "audio": (),
    "best_of": (1,),
    "echo": _OFF,
    "frequency_penalty": (0,),
    "logit_bias": _EMPTY,
    "modalities": (["text"],),
    "n": (1,),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    "seed": (-1,),
    "stop": _EMPTY,
    "suffix": _EMPTY,
}
_VLLM: Harmless = {
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "bad_words": _EMPTY,
    "chat_template": _EMPTY,
    "continue_final_message": _OFF,
    "documents": _EMPTY,
    "ec_transfer_params": _EMPTY,
    "embed_dtype": ("float32",),
    "enable_response_messages": _OFF,
    "endianness": ("native", "little"),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_whitespace_pattern": (),
    "ignore_eos": _OFF,
    "include_reasoning": (True,),
    "include_stop_str_in_output": _OFF,
    "kv_transfer_params": _EMPTY,
    "length_penalty": (1,),
    "logits_processors": _EMPTY,
    "logprob_token_ids": _EMPTY,
    "media_io_kwargs": _EMPTY,
    "min_p": (0,),
    "min_tokens": (0,),
    "mm_payload": _EMPTY,
    "mm_processor_kwargs": _EMPTY,
    "normalize": (True,),
    "padding": (False, "do_not_pad"),
    "previous_input_messages": _EMPTY,
    "prompt_embeds": _EMPTY,
    "prompt_logprobs": (),
    "repetition_detection": _EMPTY,
    "repetition_penalty": (1,),
    "return_mm_kwargs": _OFF,
    "return_prompt_text": _OFF,
    "return_token_ids": _OFF,
    "return_token_offsets": _OFF,
    "return_tokens_as_token_ids": _OFF,
    "stop_token_ids": _EMPTY,
    "structural_tag": (),
    "structured_outputs": _EMPTY,
    "thinking_token_budget": (-1,),
    "truncate_prompt_tokens": (),
    "truncation_side": (),
    "use_activation": (True,),
    "use_beam_search": _OFF,
    "vllm_xargs": _EMPTY,
    "watermarking": _OFF,
}
_LLAMA_SERVER: Harmless = {
    "adaptive_target": (-1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "embd_normalize": (2,),
    "grammar": _EMPTY,
    "grammar_lazy": _OFF,
    "grammar_triggers": _EMPTY,
    "json_schema": (),
    "lora": _EMPTY,
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_cmpl": (1,),
    "n_indent": (0,),
    "n_predict": (-1,),
    "n_probs": (0,),
    "post_sampling_probs": _OFF,
    "reasoning_budget_tokens": (-1,),
    "reasoning_format": ("auto", "deepseek"),
    "repeat_penalty": (1,),
    "response_fields": _EMPTY,
    "return_tokens": _OFF,
    "samplers": _EMPTY,
    "t_max_predict_ms": (0, -1),
    "thinking_budget_tokens": (-1,),
    "top_n_sigma": (0, -1),
    "typical_p": (1,),
    "xtc_probability": (0,),
}
_SGLANG: Harmless = {
    "custom_logit_processor": _EMPTY,
    "custom_params": _EMPTY,
    "ebnf": _EMPTY,
    "embed_overrides": _EMPTY,
    "extra_key": _EMPTY,
    "images_config": _EMPTY,
    "input_ids": _EMPTY,
    "lora_path": _EMPTY,
    "no_stop_trim": _OFF,
    "regex": _EMPTY,
    "return_hidden_states": _OFF,
    "separate_reasoning": (True,),
    "session_params": _EMPTY,
    "stop_regex": _EMPTY,
}
ANSWER_FIELDS: Harmless = {**_OPENAI, **_VLLM, **_LLAMA_SERVER, **_SGLANG}

_INSTEAD = {
    "lora": "Name the adapter as the model.",
    "lora_path": "Name the adapter as the model.",
    "extra_key": "Use cache_salt.",
    "n_cmpl": "Use n.",
    "n_probs": "Use logprobs.",
    "structural_tag": "Use a Lark grammar.",
    "truncate_prompt_tokens": 'On chat and Responses, use truncation: "auto".',
}


class RequestBody(Body):
    """A whole request. It honours the answer-changing fields that it declares."""

    # More to refuse on one route alone, even if a base class declares it.
    unsupported: ClassVar[Harmless] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        for name, value in data.items() if isinstance(data, dict) else ():
            undeclared = None if name in cls.model_fields else ANSWER_FIELDS.get(name)
            harmless = cls.unsupported.get(name, undeclared)
            if harmless is not None and value not in (None, *harmless):
                remedy = _INSTEAD.get(name, "Leave it out.")
                raise RequestError(f"{name} is not supported on this route. {remedy}", name)
        return data
