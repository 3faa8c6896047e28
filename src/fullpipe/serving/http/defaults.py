"""The values that a request gets for the options which it leaves out."""

from collections.abc import Mapping

_CHAT_TOKENS = 512
_COMPLETION_TOKENS = 16  # OpenAI's default


def default_max_tokens(of_model: Mapping[str, float], flag: int | None, chat: bool) -> int:
    """A chat gets --max-new-tokens, or else the model's limit. As in vLLM, the model can only shorten a completion."""
    own = int(of_model.get("max_new_tokens", _CHAT_TOKENS))
    return (flag or own) if chat else min(own, _COMPLETION_TOKENS)


def describe_defaults(of_model: Mapping[str, float], max_new_tokens_flag: int | None) -> str | None:
    """The line in which the server says which defaults it took from the model, if it took any."""
    taken = [
        f"{name}={value}" for name, value in of_model.items() if name != "max_new_tokens" or not max_new_tokens_flag
    ]
    return f"defaults from generation_config.json, which a request can override: {', '.join(taken)}" if taken else None
