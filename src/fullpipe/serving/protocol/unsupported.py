"""The options of OpenAI and vLLM that the server does not act on."""

import json
from typing import Any

from fullpipe.serving.protocol.errors import ApiError

# These never change an answer, so any value is accepted.
_UNUSED = (
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "spaces_between_special_tokens",  # none are ever added, as with vLLM's fast tokenizers
    "store",
)
# For each option: the values at which it asks for nothing, and what to do instead.
_UNSUPPORTED: dict[str, tuple[list[Any], str]] = {
    "allowed_token_ids": ([], "use logit_bias or structured_outputs"),
    "audio": ([], ""),
    "bad_words": ([[]], "use logit_bias"),
    "best_of": ([1], "use n"),
    "cache_salt": ([], ""),
    "chat_template": ([], "save it with the model's tokenizer"),
    "function_call": (["none", "auto"], "use tool_choice"),
    "functions": ([[]], "use tools"),
    "length_penalty": ([1, 1.0], ""),
    "modalities": ([["text"]], ""),
    "moderation": ([], ""),
    "priority": ([0], ""),
    "prompt_logprobs": ([], "use /v1/completions with echo and logprobs"),
    "suffix": ([""], ""),
    "use_beam_search": ([False], ""),
    "web_search_options": ([], ""),
    # Each of these is supported by one of the two routes.
    "echo": ([False], ""),
    "parallel_tool_calls": ([False, True], ""),
    "reasoning_effort": (["none"], ""),
    "tool_choice": (["none", "auto"], ""),
    "tools": ([[]], ""),
    "top_logprobs": ([0], ""),
}


def is_ignorable_option(name: str, value: object) -> bool:
    """Returns whether an option that the route does not declare can be dropped. Raises ApiError if unsupported."""
    if name not in _UNSUPPORTED:
        return name in _UNUSED
    harmless, instead = _UNSUPPORTED[name]
    if any(type(value) is type(neutral) and value == neutral for neutral in harmless):
        return True
    advice = instead or (f"leave it out, or set it to {json.dumps(harmless[0])}" if harmless else "leave it out")
    raise ApiError(400, f"{name}={value!r:.60} is not supported; {advice}.", name, "unsupported_value")
