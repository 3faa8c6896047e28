"""Read the stop tokens and the sampling defaults that a model's generation_config.json sets."""

import math
from numbers import Integral
from typing import Any

from fullpipe.errors import FullpipeError

# The options that generation_config.json gives defaults for, each with the least and the most that it may be.
_DEFAULTS = {
    "temperature": (0, math.inf),
    "top_k": (-1, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "max_new_tokens": (1, math.inf),
}


def stop_tokens(settings: Any, config: Any) -> frozenset[int]:
    """The ids of a GenerationConfig, or else those of the model's config. Some write -1 for none."""
    for source in (settings, config.get_text_config(decoder=True)):
        if (given := getattr(source, "eos_token_id", None)) is None:
            continue
        ids = given if isinstance(given, list | tuple) else [given]
        if not all(isinstance(token, Integral) for token in ids):
            raise _invalid("eos_token_id", given, "a token id or a list of them")
        return frozenset(int(token) for token in ids if token >= 0)
    return frozenset()


def generation_defaults(settings: Any, config: Any) -> dict[str, float]:
    """The options that a GenerationConfig sets. An explicit `do_sample=False` means greedy, as in transformers."""
    defaults: dict[str, float] = {}
    for name, (least, most) in _DEFAULTS.items():
        value = getattr(settings, name, None)
        # transformers copies fields of the same name from the model's config, where top_k counts a router's experts.
        if value is None or value == getattr(config.get_text_config(decoder=True), name, None):
            continue
        if type(value) not in (int, float) or not least <= value <= most or value == math.inf:
            bounds = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
            raise _invalid(name, value, f"a number {bounds}")
        defaults[name] = max(0, int(value)) if name in ("top_k", "max_new_tokens") else float(value)
    do_sample = getattr(settings, "do_sample", None)
    if do_sample not in (None, True, False):
        raise _invalid("do_sample", do_sample, "true or false")
    if do_sample is not None and not do_sample:
        defaults["temperature"] = 0.0
    return defaults


def _invalid(name: str, value: object, wanted: str) -> FullpipeError:
    return FullpipeError(f"the model's generation_config.json has {name}={value!r:.60}; make it {wanted}.")
