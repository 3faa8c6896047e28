"""Properties of the trie, of a deal, of its units and of the program that runs them. No model runs here."""

from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.attention.boundaries import DocumentFinder
from fullpipe.errors import FullpipeError
from fullpipe.features.prefixes.cost import StepModel, TokenCosts, TrunkMemory
from fullpipe.features.prefixes.lowering import add_trunk, common_trunk, in_forward_order, place_trunk
from fullpipe.features.prefixes.sharer import Sharer
from fullpipe.features.prefixes.trie import Worth, build_trie, repeated_tokens
from fullpipe.features.prefixes.units import CuttingMethod
from fullpipe.features.vocabulary.lowering import add_vocabulary
from fullpipe.lowering import lower
from fullpipe.runtime.batching import split_groups
from fullpipe.schedule import Costs, Kind, Op, Program, Schedule, StepSpec, simulate
from fullpipe.schedule import families as schedules
from tests.features.prefixes.trees import grouped_rows, packed, padded, random_rows

QUICK = settings(max_examples=60, deadline=None, derandomize=True)


@QUICK
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=12), st.integers(1, 4))
def test_a_sequence_is_the_nodes_on_its_path_and_no_prefix_has_two(sequences, shortest):
    nodes = build_trie(list(map(np.array, sequences)), Worth(shortest))
    for index, sequence in enumerate(sequences):
        path = [node for node in nodes if index in node.sequences]
        assert [token for node in path for token in sequences[node.sequences[0]][node.start : node.stop]] == sequence
        assert [node.parent for node in path] == [None, *path[:-1]] and not path[-1].children
    assert all(node.length >= shortest for node in nodes if node.children)
    if shortest == 1:
        prefixes = [tuple(sequence[:length]) for sequence in sequences for length in range(1, len(sequence))]
        assert repeated_tokens(nodes) == len(prefixes) - len(set(prefixes))


def test_a_chain_of_thousands_of_turns_needs_no_recursion():
    nodes = build_trie([np.arange(2 * turn + 3) for turn in range(1500)], Worth(2))
    assert sum(node.length for node in nodes) == 3000 + 1500


def seen_by_each_label(tree):
    """Returns, for each label's place in its micro-batch, the tokens that the links let it see, and its target."""
    found, inputs = {}, {}
    for piece, values in tree.units():
        ids = inputs[piece.unit] = piece.inputs["input_ids"][0].tolist()
        starts = np.repeat(np.cumsum([0, *map(abs, piece.lengths)])[:-1], np.abs(piece.lengths))
        targets = piece.inputs["labels"][0, 1:].numpy()
        for part, picks, origins in values:
            for column, origin in zip(np.flatnonzero(targets >= 0)[picks], origins, strict=True):
                links = piece.unit.links if piece.unit else []
                keys = [(k.depth, inputs[s or piece.unit][k.start : k.stop]) for s, (k, queries) in links
                        if any(query.start <= column < query.stop for query in queries)]  # fmt: skip
                prefix = [token for _, tokens in sorted(keys) for token in tokens]
                found[part, origin] = prefix + ids[starts[column] : column + 1], targets[column]
    return found


@QUICK
@given(st.integers(0, 10**6))
def test_each_label_sees_its_own_row_within_the_memory_of_the_micro_batches(seed):
    random = Random(seed)
    rows = random_rows(seed, random.randint(2, 20), random.randint(6, 30))
    rows = random.choice([rows, grouped_rows(random.randint(1, 4), 4, 30, 3, random.choice([0, 9]))])
    batch = random.choice([padded, packed])(random.sample(rows, len(rows)))
    count, size, in_flight = random.randint(1, 9), random.choice([1.0, 1.1, 2.5]), random.choice([1, 2, 4])
    memory, slices = (TrunkMemory(size, in_flight),), random.choice([1, 1, 3])
    model = StepModel(count, slices, pp=2, bubble=1, overhead=random.choice([0, 500]), memory=memory)
    sharer = Sharer(DocumentFinder(True), CuttingMethod(), TokenCosts(100, 30, ((None, 1),)), model, Worth(2), True)
    parts, keeps_parts = split_groups(batch, count, 1), random.random() < 0.3
    if not (tree := sharer(parts, [1] * len(parts), keeps_parts=keeps_parts)):
        return
    wanted = {}
    for index, part in enumerate(parts):
        ids, width = part["input_ids"].flatten().tolist(), part["labels"].shape[1]
        for place in np.flatnonzero(part["labels"].numpy() >= 0):
            depth = int(part["position_ids"].flatten()[place]) if "position_ids" in part else place % width
            wanted[index, place] = ids[place - depth : place], ids[place]
    assert seen_by_each_label(tree) == wanted

    tokens = [int((piece.row_counts > 0).sum()) for piece, _ in tree.units()]
    trunk, own = tokens[: len(tree.trunk)], np.reshape(tokens[len(tree.trunk) :], (tree.microbatches, slices)).sum(1)
    assert sum(tokens) + tree.shared_tokens == len(tree.sequences.ids)
    assert tree.microbatches <= count and (not keeps_parts or tree.microbatches == len(parts))
    for first in range(tree.microbatches):
        window = range(first, min(first + in_flight, tree.microbatches))
        held = sum(n for n, readers in zip(trunk, tree.trunk, strict=True) if set(readers) & set(window))
        assert size * held + own[window].sum() <= in_flight * max(part["labels"].numel() for part in parts) + 1e-6


def random_trunk(random, microbatches):
    bounds = (sorted(random.sample(range(microbatches + 1), 2)) for _ in range(random.randint(0, 4)))
    return in_forward_order(range(*pair) for pair in bounds)


@pytest.mark.parametrize("name", schedules.NAMES)
@pytest.mark.parametrize("seed", range(3))
def test_any_trunks_of_two_replicas_verify_under_any_schedule(name, seed):
    random = Random(f"{name} {seed}")
    pp, count, slices = random.randint(2, 3), random.randint(2, 5), random.choice([1, 2])
    schedule = schedules.build(name, pp, count, slices=slices)
    costs = Costs.uniform(schedule.placement, slices=slices)
    schedule = add_vocabulary(schedule, costs, quick=True) if seed == 1 else schedule
    fewer = random.randint(1, count)
    own = random_trunk(random, fewer)
    common = common_trunk([own, random_trunk(random, count)])
    placed = place_trunk(own, common)
    assert tuple(filter(None, placed)) == own
    sizes = {"num_microbatches": fewer, "trunk": common, "own_trunk": placed}
    collectives = {"reduce_gradients": True, "all_gather_weights": seed == 2, "lockstep": seed == 2}
    program = lower(StepSpec(schedule, costs, **sizes, **collectives, post_validation=seed == 0))
    for stage, rank in enumerate(schedule.placement):
        forwards = [op.microbatch for op in program.instructions[rank] if type(op) is Op and op[:2] == (Kind.F, stage)]
        assert len(forwards) == fewer * slices + len(own)


def test_the_trunk_stands_around_its_readers():
    schedule = schedules.build("1f1b", 2, 4)
    step = StepSpec(schedule, Costs.uniform(schedule.placement), trunk=(range(2), range(2, 4)))
    last_rank = add_trunk(Program(schedule, schedule.orders), step).instructions[1]
    assert " ".join(f"{op.kind[0]}{op.microbatch}" for op in last_rank) == "F-2 F0 B0 F1 B1 B-2 F-1 F2 B2 F3 B3 B-1"


@pytest.mark.parametrize(
    ("order", "fault"), [("F0 F-1 B0 B-1", "after the F"), ("F-1 F0 B-1 B0", "before the backward")]
)
def test_a_trunk_out_of_order_is_refused(order, fault):
    ops = tuple(Op(Kind.F if word[0] == "F" else Kind.BW, 0, int(word[1:])) for word in order.split())
    with pytest.raises(FullpipeError, match=f"{fault} of a micro-batch that may read it"):
        simulate(Schedule((0,), (ops,), trunk=(range(1),)), Costs.uniform((0,)))
