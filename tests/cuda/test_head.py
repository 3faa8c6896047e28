"""The fused cross entropy and the head's chunks on the null GPU."""

import pytest
import torch

import fullpipe
from benchmarks.counts.step import block_and_ends
from benchmarks.counts.traffic import Traffic
from benchmarks.head_memory import Head
from fullpipe.head import lazy
from fullpipe.head.chunks import LossState
from fullpipe.models.op_context import op_context
from tests.gpu import test_head as on_gpu
from tests.gpu.test_parity import label, size
from tests.null_gpu import NullGpus, counted
from tests.oracle import make_batch, tiny

LLAMA_VOCABULARY = 128_256


@pytest.mark.parametrize(("config", "layout"), on_gpu.CASES, ids=on_gpu.IDS)
def test_values_are_the_unsplit_models(config, layout):
    NullGpus(ranks=size(layout), values=True).run(on_gpu.wide_vocabulary, config, **layout)


@pytest.mark.parametrize(("card", "chunks"), [("h100", 1), pytest.param("4090", 3, marks=pytest.mark.long)])
def test_llamas_head_moves_at_most_25_gigabytes(card, chunks):
    ((_, ends),) = NullGpus(card).run(block_and_ends, 4096, compile=False)
    assert ends.gradient_gigabytes == pytest.approx(chunks * 8 * 4096 * LLAMA_VOCABULARY / 1e9)
    assert ends.gigabytes + ends.gradient_gigabytes <= 25
    assert ends.unseen_launches == 0


@pytest.mark.parametrize("cap", [None, pytest.param(30.0, marks=pytest.mark.long)])
def test_the_kernels_work_in_place_from_their_first_call(cap):
    def run():
        with torch.device("cuda"):
            model = Head(8, LLAMA_VOCABULARY, torch.bfloat16, cap)
            hidden, labels = torch.empty(4096, 8, dtype=torch.bfloat16), torch.zeros(4096, dtype=torch.long)
        lazy.install(model)
        lazy.use_gpu_chunks(model, 80e9)
        with op_context(model).override(loss=LossState(1.0)):
            model(hidden, labels)
            peak = torch.cuda.max_memory_allocated()
            for _ in range(2):  # the first compiles again, for the dispatch mode
                with Traffic() as traffic:
                    model(hidden, labels)
        return peak, traffic.bytes

    ((peak, moved),) = NullGpus().run(run)
    logits = 4096 * LLAMA_VOCABULARY * 2
    assert logits <= peak <= 1.1 * logits
    assert moved == pytest.approx(4 * logits, rel=0.01)  # a read for the maximum, the sum and the gradient, and a write


def preference(log_probs, rows):
    chosen, rejected = log_probs.sum(1).view(-1, 2).unbind(1)
    return -torch.nn.functional.logsigmoid(chosen - rejected).sum()


@pytest.mark.parametrize("layout", [{}, {"tp": 2}, {"pp": 2, "vocab_parallel": True}], ids=label)
def test_no_count_of_labels_compiles_or_syncs(layout):
    def run():
        vocabulary = 4160 * size(layout)
        model = tiny(blocks=2, vocab_size=vocabulary, **on_gpu.CAPPED)
        pipe = fullpipe.Pipeline(model, microbatches=1, dtype=torch.bfloat16, compile=False, **layout)
        tried_at_build = on_gpu.head_verdicts()

        def batch(length, labelled):
            ids = make_batch(2, length, padded=False, vocabulary=vocabulary)["input_ids"]
            labels = torch.full_like(ids, -100)
            labels[0, -labelled:] = ids[0, -labelled:]
            return {"input_ids": ids, "labels": labels}

        pipe.train_step(batch(64, 20))
        with counted() as training:
            for length, labelled in ((64, 1), (64, 2), (33, 17), (5000, 4097)):
                pipe.train_step(batch(length, labelled))
        with counted() as others:
            pipe.train_step(batch(40, 9), preference, group_size=2)
            pipe.eval_step(batch(41, 10))
            pipe.log_probs(batch(42, 11))
        assert on_gpu.head_verdicts() == tried_at_build
        assert [verdict.failure for verdict in tried_at_build] == [None]
        return training, others

    for training, others in NullGpus(ranks=size(layout)).run(run):
        assert (training.compilations, training.kernel_loads, training.syncs) == (0, 0, 0)
        assert (others.compilations, others.kernel_loads) == (0, 0)
