"""The options of OpenAI and vLLM that the server does not act on."""

import json
from typing import Any, NamedTuple

from fullpipe.serving.protocol.errors import ApiError

# These never change an answer, so any value is accepted.
UNUSED = frozenset(
    {
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "safety_identifier",
        "spaces_between_special_tokens",  # none are ever added, as with vLLM's fast tokenizers
        "store",
    }
)


class _Unsupported(NamedTuple):
    harmless: tuple[Any, ...] = ()  # the values at which it asks for nothing
    instead: str = ""


UNSUPPORTED = {
    "allowed_token_ids": _Unsupported((), "use logit_bias or structured_outputs"),
    "audio": _Unsupported(),
    "bad_words": _Unsupported(([],), "use logit_bias"),
    "best_of": _Unsupported((1,), "use n"),
    "cache_salt": _Unsupported(),
    "chat_template": _Unsupported((), "save it with the model's tokenizer"),
    "function_call": _Unsupported(("none", "auto"), "use tool_choice"),
    "functions": _Unsupported(([],), "use tools"),
    "length_penalty": _Unsupported((1, 1.0)),
    "modalities": _Unsupported((["text"],)),
    "moderation": _Unsupported(),
    "priority": _Unsupported((0,)),
    "prompt_logprobs": _Unsupported((), "use /v1/completions with echo and logprobs"),
    "suffix": _Unsupported(("",)),
    "use_beam_search": _Unsupported((False,)),
    "web_search_options": _Unsupported(),
    # Each of these is supported by one of the two routes.
    "echo": _Unsupported((False,)),
    "parallel_tool_calls": _Unsupported((False, True)),
    "reasoning_effort": _Unsupported(("none",)),
    "tool_choice": _Unsupported(("none", "auto")),
    "tools": _Unsupported(([],)),
    "top_logprobs": _Unsupported((0,)),
}


def is_ignorable_option(name: str, value: object) -> bool:
    """Returns whether an option that the route does not declare can be dropped. Raises ApiError if unsupported."""
    if name not in UNSUPPORTED:
        return name in UNUSED
    harmless, instead = UNSUPPORTED[name]
    if any(type(value) is type(neutral) and value == neutral for neutral in harmless):
        return True
    advice = instead or (f"leave it out, or set it to {json.dumps(harmless[0])}" if harmless else "leave it out")
    raise ApiError(400, f"{name}={value!r:.60} is not supported; {advice}.", name, "unsupported_value")
