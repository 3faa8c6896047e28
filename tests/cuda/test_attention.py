"""Attention on the null GPU: its values, its guards, Gemma 2 within the limits of a card, and the counts of a step."""

import logging
import os
import random
from itertools import pairwise
from unittest import mock

import pytest
import torch
import transformers

import fullpipe
from fullpipe.attention.kernels import Documents, attend, flex
from fullpipe.kernel_guard import VERDICTS
from fullpipe.kernel_guard.environment import package_versions
from fullpipe.models import compat
from tests.attention import stand_ins
from tests.gpu import test_attention as on_gpu
from tests.null_gpu import NullGpus, counted
from tests.null_gpu.models import llama_8b, weightless

FA2, FA3, FA4 = "flash-attn", "flash-attn-3", "flash-attn-4"
EFFICIENT = "the memory-efficient kernel"


def verdicts():
    return {verdict.kernel.name: verdict.failure for verdict in VERDICTS.known.values()}


def chats(length, documents, padding=0):
    """Returns a packed row with so many chats of random lengths, and then a chat without labels as its padding."""
    cuts = [
        0,
        *sorted(random.Random(length).sample(range(2, length - padding - 1, 2), documents - 1)),
        length - padding,
    ]
    positions = torch.cat([torch.arange(stop - start) for start, stop in pairwise([*cuts, length])])[None]
    ids = torch.randint(3, 100, (1, length), generator=torch.Generator().manual_seed(0))
    labels = ids.masked_fill((positions == 0) | (torch.arange(length) >= length - padding), -100)
    return {"input_ids": ids, "position_ids": positions, "labels": labels}


@pytest.mark.parametrize(
    ("card", "family", "packages", "kernels"),
    [
        ("4090", "gpt_oss", (), ["FlashAttention 2", EFFICIENT]),
        ("4090", "llama_fp32", (), [EFFICIENT]),
        ("4090", "gemma2", (FA2,), ["the flash-attn package", "FlexAttention"]),
        ("h100", "deepseek", (FA3,), ["FlashAttention 3", "FlashAttention 2", EFFICIENT]),
        ("b200", "mistral", (FA4,), ["FlashAttention 4", "FlashAttention 2", EFFICIENT]),
    ],
)
def test_each_kernel_gives_dense_attention_and_passes_its_trial(card, family, packages, kernels):
    def compare():
        stand_ins.install_packages(pytest.MonkeyPatch(), *packages)
        return on_gpu.each_kernel(family)

    assert NullGpus(card, values=True).run(compare) == [kernels]


def test_a_wrong_kernel_costs_no_exactness_and_the_run_says_so():
    def compare():
        sound, messages = compat.flash_attention, []
        compat.flash_attention = lambda *args, **options: sound(*args, **options | {"window_size_left": -1})
        logging.getLogger("fullpipe").addFilter(lambda record: messages.append(record.getMessage()))
        on_gpu.compare("the next kernel", on_gpu.SPECS["gpt_oss"]._replace(window=77), (300, 100), rows=1)
        on_gpu.compare("the next kernel", on_gpu.SPECS["gpt_oss"]._replace(window=77), (150, -50, 200))
        return messages

    ((message,),) = NullGpus(values=True, may_fall_back=True).run(compare)
    assert message.startswith(
        "FlashAttention 2 (4/2 heads of 64, bfloat16, window 77) failed on this GPU, so attention runs on the "
        "memory-efficient kernel: "
    )
    assert "the output is off by" in message


def gemma_2_steps(batches, **options):
    """Returns the verdicts after the model was built, and the counts of each step. Its heads have 256 values."""
    weightless()
    config = transformers.Gemma2Config(num_hidden_layers=2, vocab_size=128, attn_implementation="eager")
    pipe = fullpipe.Pipeline(config, microbatches=1, dtype=torch.bfloat16, attention="fullpipe", **options)
    built, steps = verdicts(), []
    if options["compile"]:  # a block whose graph does not fit a row would run eagerly, and call this
        flex._run_compiled = mock.Mock(side_effect=AssertionError("FlexAttention ran outside the block's graph"))
    for batch in batches:
        with counted() as counts:
            pipe.train_step(batch)
        steps.append(counts)
    assert verdicts() == built, "a kernel was tried, or given up, in mid-run"
    return built, steps


@pytest.mark.parametrize(
    ("card", "compile"),
    [("4090", False), *(pytest.param(*case, marks=pytest.mark.long) for case in [("4090", True), ("5090", False)])],
)
def test_gemma_2_trains_on_flex_attention_within_the_cards_shared_memory_and_on_rows_of_any_length(card, compile):
    shapes = [(2048, 3), (100, 2), (65, 1), (127, 1), (128, 9), (256, 1), (8192, 300), (7, 1)]
    ((built, steps),) = NullGpus(card).run(gemma_2_steps, [chats(*shape) for shape in shapes], compile=compile)
    assert {name: failure for name, failure in built.items() if "heads of" in name} == {
        f"FlexAttention (8/4 heads of 256, bfloat16, {window}soft cap 50{use})": None
        for window in ("window 4096, ", "")
        for use in ("", ", prefixes")
    }
    assert not any(built.values())
    assert [step.compilations for step in steps[1:]] == [0] * (len(shapes) - 1)


@pytest.mark.long
def test_gemma_2_trains_in_slices_on_flex_attention():
    batches = [chats(*shape) for shape in [(2048, 1), (2048, 3), (200, 2), (6000, 1)]]
    ((built, steps),) = NullGpus("4090").run(gemma_2_steps, batches, compile=False, slices=2)
    assert built["FlexAttention (8/4 heads of 256, bfloat16, soft cap 50, prefixes)"] is None
    assert not any(built.values())
    assert [step.compilations for step in steps[1:]] == [0, 0, 0]


@pytest.mark.parametrize(("dtype", "softcap"), [(torch.bfloat16, None), (torch.float32, None), (torch.float32, 50.0)])
def test_no_packing_makes_the_host_wait_or_the_compiler_run(dtype, softcap):
    def calls():
        torch.cuda.set_device(0)
        compiled, found = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True), []
        for lengths in [(700, 1000, -348), (100, 3), (1,) * 500, (-4096,), (3000,), (9, -2)]:
            size = sum(map(abs, lengths))
            tensors = [torch.empty(1, size, n, 128, dtype=dtype, device="cuda").requires_grad_() for n in (32, 8, 8)]
            with counted() as counts:
                documents = Documents.from_lengths(lengths, "cuda:0")
                for function in (attend, compiled):
                    heads_first = (t.transpose(1, 2) for t in tensors)
                    out = function(*heads_first, documents, scale=0.1, window=512, softcap=softcap)
                    out.backward(torch.empty_like(out))
            found.append((counts.syncs, counts.compilations))
        return found

    (found,) = NullGpus().run(calls)
    assert found[1:] == [(0, 0)] * 5


def test_a_models_kernel_is_tried_before_its_first_step_and_padding_is_not_gathered():
    def allocate():
        weightless()
        fullpipe.Pipeline(llama_8b(1), microbatches=1, dtype=torch.bfloat16, compile=False)
        built, found = verdicts(), []
        tensors = [
            torch.empty(1, 4096, n, 128, dtype=torch.bfloat16, device="cuda").requires_grad_() for n in (32, 8, 8)
        ]
        for lengths in [(4000, 96), (4000, -96)] * 2:
            documents = Documents.from_lengths(lengths, "cuda:0")
            out = attend(*(t.transpose(1, 2) for t in tensors), documents, scale=0.1)
            before = torch.cuda.memory_stats()["allocated_bytes.all.allocated"]
            out = attend(*(t.transpose(1, 2) for t in tensors), documents, scale=0.1)
            torch.autograd.grad(out, tensors, out)
            found.append(torch.cuda.memory_stats()["allocated_bytes.all.allocated"] - before)
        assert verdicts() == built
        return built, found[2:]

    ((built, (packed, padded)),) = NullGpus().run(allocate)
    assert built["FlashAttention 2 (32/8 heads of 128, bfloat16)"] is None
    assert padded == pytest.approx(packed, rel=0.01)


@pytest.mark.skipif(FA4 not in package_versions(), reason="needs flash-attn-4")
@pytest.mark.parametrize(("card", "architecture"), [("h100", "sm_90a"), ("b200", "sm_100a")])
def test_flash_attention_4_takes_our_arguments_and_compiles_nothing_for_later_packings(card, architecture):
    """The package's own host code runs, with a compiler that only counts."""

    def calls():
        os.environ["CUTE_DSL_ARCH"] = architecture
        from cutlass import cute

        cute.compile, found = mock.Mock(), []
        for length, count in [(4096, 5), (4096, 1), (4096, 2), (4096, 200), (7000, 1), (512, 60), (30, 2)]:
            starts = (chats(length, count)["position_ids"][0] == 0).nonzero()[:, 0].tolist()
            documents = Documents.from_lengths(tuple(b - a for a, b in pairwise([*starts, length])), "cuda:0")
            tensors = [torch.empty(1, length, n, 128, dtype=torch.bfloat16, device="cuda") for n in (32, 8, 8)]
            out = attend(*(t.requires_grad_().transpose(1, 2) for t in tensors), documents, scale=0.1)
            out.backward(torch.empty_like(out))
            found.append(cute.compile.call_count)
        return verdicts(), found

    ((tried, found),) = NullGpus(card).run(calls)
    assert tried == {"FlashAttention 4 (32/8 heads of 128, bfloat16)": None}
    assert len(set(found)) == 1 and found[0] > 0
