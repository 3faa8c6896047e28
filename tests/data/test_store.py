import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fullpipe
from fullpipe.data.batches import iter_batches
from fullpipe.data.store import Packer
from tests.data.tools import prepared, tokenizer
from tests.oracle import assert_same_gradients, reference_step, tiny

TEXTS = ["one", "a second text", "3", "the fourth of them", "five", "and six"]


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_loss_and_gradients_are_those_of_the_documents_one_by_one(tmp_path, model_type, pack):
    corpus, _ = prepared(tmp_path, [{"text": text} for text in TEXTS], 24, pack=pack)
    assert len(corpus) == (3 if pack else 6)
    model = tiny(model_type, blocks=2, vocab_size=258)
    reference = copy.deepcopy(model)
    documents = [torch.tensor([tokenizer().encode(text + "</s>")]) for text in TEXTS]
    expected = reference_step(reference, [{"input_ids": ids, "labels": ids} for ids in documents])
    pipe = fullpipe.Pipeline(model, microbatches=2)
    loss = pipe.train_step(next(iter_batches(corpus, len(corpus), seed=0, microbatches=2)))
    assert float(loss) == pytest.approx(float(expected), rel=1e-5)
    assert_same_gradients(pipe, reference)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.integers(1, 16), min_size=150, max_size=200))
def test_each_document_lands_whole_in_one_sequence(lengths):
    sequences = []
    packer = Packer(16, sequences.append)
    for number, length in enumerate(lengths):
        packer.add(np.full(length, number))
    packer.flush()
    assert max(map(len, sequences)) <= 16
    found = [pair for sequence in sequences for pair in zip(*np.unique(sequence, return_counts=True), strict=True)]
    assert sorted(found) == list(enumerate(lengths))
