import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.attention.boundaries import DocumentFinder

IN_PLACE = DocumentFinder(shifts_labels=True, repacks=False)
IDS = torch.arange(10).view(2, 5)


def padded(mask):
    mask = torch.tensor(mask)
    return {"input_ids": IDS, "attention_mask": mask, "labels": IDS.masked_fill(mask * mask.roll(1, 1) == 0, -100)}


@pytest.mark.parametrize(
    ("batch", "lengths"),
    [
        ({}, (5, 5)),
        ({"attention_mask": None}, (5, 5)),
        ({"position_ids": torch.tensor([[0, 1, 2, 0, 1], [3, 4, 5, 6, 0]])}, (3, 2, 4, 1)),
        ({"position_ids": torch.tensor([[0, 1, 0, 0, 1]])}, (2, 1, 2, 2, 1, 2)),
        ({"position_ids": torch.tensor([[0, 1, 0, 0, 1]]), "attention_mask": torch.ones(2, 5)}, (5, 5)),
        (padded([[1, 1, 1, 0, 0], [0, 1, 1, 1, 0]]), (3, -2, -1, 3, -1)),
        (padded([[0, 0, 0, 0, 0], [1, 1, 1, 1, 1]]), (-5, 5)),
        (padded([[1, 1, 0, 1, 1], [1, 1, 1, 1, 1]]), None),
        (padded([[1, 1, 2, 2, 0], [1, 1, 1, 1, 1]]), None),
        ({"attention_mask": torch.tensor([[0, 1, 1, 1, 1]] * 2)}, None),
        (padded([[1, 1, 1, 0, 0]] * 2) | {"shift_labels": IDS}, None),
        ({"attention_mask": torch.ones(2, 1, 5, 5)}, None),
        ({"position_ids": torch.zeros(3, 2, 5)}, None),
        ({"token_type_ids": IDS}, None),
    ],
)
def test_lengths(batch, lengths):
    batch = {"input_ids": IDS, "labels": IDS} | batch
    inputs, found = IN_PLACE.find(batch)
    assert found == lengths and inputs is batch


def contexts(batch, lengths, shift):
    """Each label with the tokens and positions that it is predicted from."""
    (_, length), first, found = batch["labels"].shape, 0, []
    ids, positions, labels = (batch[name].flatten().tolist() for name in ("input_ids", "position_ids", "labels"))
    for size in lengths:
        assert first // length == (first + abs(size) - 1) // length
        for at in range(first, first + abs(size)):
            if at % length + shift < length and labels[at + shift] != -100:
                assert size > 0
                found.append((labels[at + shift], ids[first : at + 1], positions[first : at + 1]))
        first += abs(size)
    assert first == len(ids)
    return found


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(1, 4), st.integers(1, 12), st.booleans(), st.floats(0.05, 1), st.integers(0, 1 << 20))
def test_repacking_keeps_what_each_label_is_predicted_from(rows, length, shift, labelled, seed):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.arange(rows * length).view(rows, length)
    positions = torch.arange(length) % torch.randint(1, 9, (rows, 1), generator=generator)
    labels = ids.masked_fill(torch.rand(rows, length, generator=generator) > labelled, -100)
    batch = {"input_ids": ids, "position_ids": positions, "labels": labels}
    inputs, lengths = DocumentFinder(shift).find(batch)
    assert contexts(inputs, lengths, shift) == contexts(*DocumentFinder(shift, repacks=False).find(batch), shift)
    assert inputs["position_ids"].max() == positions.max() and inputs["input_ids"].numel() <= ids.numel()
