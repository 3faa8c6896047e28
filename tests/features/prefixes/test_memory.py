"""No tree takes more memory than was planned."""

import pytest

import fullpipe
from tests.features.prefixes.trees import grouped_rows, padded, trunk_units
from tests.live_bytes import LiveBytes
from tests.oracle import make_batch, tiny

LENGTH, ROWS = 384, 8
# Groups, their rows, and the tokens of a prompt, an answer and a system prompt. Each row fills its micro-batch.
TREES = {
    "one long prefix": (1, 8, 380, 4, 0),
    "two long prefixes": (2, 4, 380, 4, 0),
    "pairs": (4, 2, 300, 84, 0),
    "two levels": (2, 4, 128, 128, 128),
    "a short prefix": (1, 8, 30, 354, 0),
}


def peaks(prefix_share, **options):
    """Returns the bytes that a step may add, by the plan or without sharing, and those of each tree."""
    model = tiny(blocks=6, num_key_value_heads=4, max_position_embeddings=LENGTH)
    options |= {"microbatch_shape": (1, LENGTH), "prefix_share": prefix_share, "labelled_share": 1}
    pipe = fullpipe.Pipeline(model, pp=2, microbatches=ROWS, **options)
    pipe.train_step(make_batch(1, 16))  # makes the gradients

    def peak(sizes):
        batch = padded(grouped_rows(*sizes))
        with LiveBytes() as live:
            pipe.train_step(batch)
        return live.peak

    found = {name: (peak(sizes), bool(trunk_units(pipe))) for name, sizes in TREES.items()}
    planned = pipe._engine.layout.peak_memory()[pipe.rank]
    return max(peak((8, 1, 30, 354, 0)), planned.activations + planned.logits + planned.buffers), found


@pytest.mark.sweep
@pytest.mark.every_case
@pytest.mark.parametrize(
    ("prefix_share", "options"),
    [
        (0.0, {}),
        (0.0, {"schedule": "1f1b", "recompute": True}),
        (0.8, {"schedule": "1f1b"}),
        (0.8, {"schedule": "zbv", "recompute": True}),
        (0.8, {"schedule": "1f1b", "slices": 3}),
    ],
    ids=str,
)
def test_no_tree_passes_the_plan(ranks, prefix_share, options):
    for allowed, found in ranks(2).run(peaks, prefix_share, **options):
        assert max(peak for peak, _ in found.values()) <= allowed, (allowed, found)
        if prefix_share:  # the plan then has room for keys and values, but slices may hold two groups' at once
            assert all(
                has_trunk for name, (_, has_trunk) in found.items() if name != "pairs" or "slices" not in options
            )
