"""The one table of limits on sizes, which the commands, `Pipeline` and its methods all obey.

Each is far beyond any run that is known, and near enough that a slip of the finger is refused before it fills the
memory. A limit goes by its argument's name, so an option or a `check_count` of that name needs nothing more.
"""

from numbers import Real

_ROWS, _TOKENS, _RANKS = 1 << 20, 1 << 24, 1 << 20  # in a step, in a row, and in a job

LIMITS = {
    # Ranks
    "pp": 1024,
    "tp": 1024,
    "dp": _RANKS,
    "ep": _RANKS,
    "gpus": _RANKS,
    # The schedule. `microbatches` is bounded by MAX_OPS.
    "chunks": 1024,
    "slices": 1024,
    # The model
    "lora_rank": 1 << 16,
    "num_labels": _ROWS,
    "resize_embeddings": _TOKENS,
    # The batch
    "batch_size": _ROWS,
    "group_size": _ROWS,
    "seq_len": _TOKENS,
    "document_length": _TOKENS,
    # Generation
    "n": _ROWS,
    "max_new_tokens": _TOKENS,
    "cache_tokens": 1 << 32,
}

# Limits on several sizes together.
MAX_OPS = 1_000_000  # in a step's schedule, counted as 3 × stages × micro-batches × slices
MAX_STEP_TOKENS = 1 << 28  # four times the largest published batch. Every rank holds its replica's part.
MAX_ANSWERS = _ROWS  # of one call of `generate`: its prompts × n
MAX_IN_FLIGHT = 1024  # micro-batches, while generating
MAX_TOKEN_ID = (1 << 30) - 1  # the token cache keeps two flags in the bits above it
MIN_SLICE_TOKENS = 2  # given a single token, recurrent layers take a path that has no backward


def limit_complaint(name: str, value: object) -> str | None:
    """Returns the end of an error message if `value` exceeds the limit for `name`, or else None."""
    if name in LIMITS and isinstance(value, Real) and not value <= LIMITS[name]:
        return f"is too large; use {LIMITS[name]:,} or less"
    return None
