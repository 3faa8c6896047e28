"""The bytes that cross entropy and the head's gradient move. The embedding and the final norm are counted with them."""

from benchmarks.counts import Figure
from benchmarks.counts.step import block_and_ends
from tests.null_gpu import NullGpus


def count():
    for card, name in (("h100", "H100"), ("4090", "RTX 4090")):
        ((_, ends),) = NullGpus(card).run(block_and_ends, 4096)
        parts = {"the fp32 gradient": ends.gradient_gigabytes, **ends.gigabytes_by_kernel}
        what = f"Cross entropy and the head's gradient, 4,096 tokens, {name}"
        yield Figure(what, sum(parts.values()), "GB", at_most=25, parts=parts)
