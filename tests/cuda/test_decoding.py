"""Generation on the null GPU: CUDA graphs, paged attention, the sampler's syncs, and the sizes that follow the card."""

import copy
import gc
import logging
import threading
from dataclasses import replace
from unittest import mock

import pytest
import torch

import fullpipe
from fullpipe.generation import graphs
from fullpipe.generation.kv_cache import profile
from fullpipe.generation.offline import OfflineSource
from fullpipe.generation.paged import choice, flex, gather
from fullpipe.generation.paged.arguments import AttentionShape
from fullpipe.generation.requests import Request, SamplingParams
from fullpipe.generation.sampling import sample_batch
from fullpipe.generation.scheduled_batch import ScheduledRow
from fullpipe.stages.global_state import borrow_global_state
from tests.gpu.test_decoding import assert_generates_like, build, decode, decode_around_a_step, replays, try_kernel
from tests.null_gpu import NullGpus, counted
from tests.null_gpu.models import llama_8b, weightless
from tests.oracle import tiny

WITH_VALUES = NullGpus(values=True, time_limit=100)
FALLING_BACK = replace(WITH_VALUES, may_fall_back=True)
long = pytest.mark.long


def without_trial(function, *args, **options):
    """The kernel's trial and memory profiling are slow with values, and have tests of their own."""
    flex._MAX_SPLITS = 2
    with mock.patch.object(choice, "Kernel"), mock.patch.object(profile, "_measure_step_peak", return_value=(0, 0, 0)):
        return function(*args, **options)


def record_warnings():
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("fullpipe").addHandler(handler)
    return messages


def test_the_paged_kernel_matches_gathered_attention_with_a_soft_cap_and_sinks():
    WITH_VALUES.run(try_kernel, AttentionShape(14, 2, 64, 64, torch.bfloat16, 0.125, 5.0, True))


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("windowed", {"pp": 2, "schedule": "zbv", "blocks": 3}),
        ("mixture", {"dp": 2, "ep": 2}),
        ("dense", {"tp": 2}),
        pytest.param("mixture", {"tp": 2}, marks=long),
        pytest.param("mixture", {}, marks=long),
        pytest.param("dense", {"lora_rank": 2}, marks=long),
    ],
    ids=str,
)
def test_replayed_steps_give_the_unsplit_models_tokens(kind, layout):
    gpus = replace(WITH_VALUES, ranks=2 if {"pp", "tp", "dp"} & set(layout) else 1)
    gpus.run(without_trial, decode, kind, **layout)


def test_graphs_follow_weights_that_are_trained_and_gathered_anew():
    replace(WITH_VALUES, ranks=2).run(without_trial, decode_around_a_step, dp=2, fsdp=True)


def decode_beside_faults():
    """A capture fails on one rank only, on a call that the driver rejects, and then because of another thread."""
    (pipe, model), warnings = build("dense", tp=2), record_warnings()
    assert_generates_like(pipe, model, new_tokens=3)
    forward = graphs.DecodeGraphs._forward

    def synchronizing(*arguments):
        if pipe.rank and torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()
        return forward(*arguments)

    with mock.patch.object(graphs.DecodeGraphs, "_forward", synchronizing):
        assert_generates_like(pipe, model, new_tokens=4, captured=False)
    torch.rand(1, device=pipe.device)  # which raises if the generator is left capturing
    has_started, may_end = threading.Event(), threading.Event()

    def run_a_step():
        with borrow_global_state(pipe.device):
            has_started.set()
            may_end.wait()

    thread = threading.Thread(target=run_a_step)
    thread.start()
    has_started.wait()
    assert_generates_like(pipe, model, new_tokens=3, captured=False)
    may_end.set()
    thread.join()
    assert_generates_like(pipe, model, new_tokens=3)
    assert torch.cuda.get_sync_debug_mode() == 0 and gc.isenabled()
    return warnings


def test_a_failed_capture_costs_only_speed_and_is_reported():
    (on_another_rank, by_a_thread), of_second_rank = replace(FALLING_BACK, ranks=2).run(
        without_trial, decode_beside_faults
    )
    assert "without CUDA graphs" in on_another_rank and "another rank" in on_another_rank
    assert "another thread" in by_a_thread and not of_second_rank


def decode_uncaptured(reason):
    warnings = record_warnings()
    if reason == "sync":  # this rotary embedding compares the positions with its cached length, on the host
        model = tiny(blocks=1, head_dim=64, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    else:
        model = tiny(blocks=1, head_dim=64, **{"attn_implementation": "eager"} if reason == "own attention" else {})
    if reason == "wrong kernel":  # with sizes of its own, since the verdict is cached
        model = tiny(blocks=1, head_dim=48, max_position_embeddings=64)
        mask = flex._mask
        flex._mask = lambda batch, *others: mask(batch._replace(window=None), *others)
    pipe = fullpipe.Pipeline(copy.deepcopy(model), inference=True)
    assert_generates_like(pipe, model, new_tokens=3, captured=False)
    return "\n".join(warnings)


@pytest.mark.parametrize(
    ("reason", "message"),
    [
        ("sync", "a capture failed (called a synchronizing CUDA operation"),
        ("wrong kernel", "so generation gathers the KV cache"),
        pytest.param("own attention", "keeps its own attention or cache", marks=long),
    ],
)
def test_a_model_that_cannot_take_the_fast_path_says_why(reason, message):
    arguments = (decode_uncaptured,) if reason == "wrong kernel" else (without_trial, decode_uncaptured)
    (warnings,) = FALLING_BACK.run(*arguments, reason)
    assert message in warnings and "without CUDA graphs" in warnings


def decode_with_another_shape():
    (pipe, model), warnings = build("dense", blocks=1), record_warnings()
    pipe.generate([[3]], 1)
    pipe._model_runner.model._kernels.clear()  # as if autocast had changed the attention's dtype since
    assert_generates_like(pipe, model, new_tokens=4, captured=False)
    return "\n".join(warnings)


def test_gathered_attention_is_never_captured():
    (warnings,) = FALLING_BACK.run(without_trial, decode_with_another_shape)
    assert "without CUDA graphs" in warnings and "did not occur in the first call" in warnings


def decode_with_a_hook():
    (pipe, _), warnings, calls = build("dense", blocks=1), record_warnings(), []
    pipe.generate([[3]], 1)
    pipe.module.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    pipe.generate([[3]], 5, stop_tokens=[])
    return len(calls), warnings


def test_a_hook_sees_every_decode_step():
    ((calls, (warning,)),) = FALLING_BACK.run(without_trial, decode_with_a_hook)
    assert calls == 5 and "the model has hooks" in warning


def sample_with_every_option():
    penalized = SamplingParams(0.7, 5, 0.9, 1, repetition_penalty=1.3, presence_penalty=0.2, logit_bias=((3, 2.0),))
    rows = [
        ScheduledRow(0, 4, (1,), penalized, prompt=(2, 3), output=(4, 4), banned_tokens=(5,), num_logprobs=3),
        ScheduledRow(1, 0, (1, 2, 3), SamplingParams(), logprob_targets=(2, 3), num_logprobs=0),
        ScheduledRow(2, 0, (1, 2)),
        ScheduledRow(3, 9, (1,), SamplingParams(1.0, seed=7, min_p=0.1), grammar_mask=bytes([6] * 8)),
    ]
    logits = torch.randn(5, 64)
    on_device = logits.cuda()
    with counted() as counts:
        outputs = sample_batch(on_device, rows)
    return counts.syncs, outputs == sample_batch(logits, rows)


def test_sampling_reads_the_device_once():
    assert WITH_VALUES.run(sample_with_every_option) == [(1, True)]


def count_decoding():
    weightless()
    pipe, warnings = fullpipe.Pipeline(llama_8b(2), dtype=torch.bfloat16, inference=True), record_warnings()
    pipe.generate([[3]], 3)
    before = torch.cuda.memory_reserved()

    def count(lengths, new_tokens):
        prompts = [[length] * length for length in lengths]
        with mock.patch.object(gather, "plan", None), counted() as counts:
            pipe.generate(prompts, new_tokens, temperature=0.8, top_k=50, top_p=0.9, stop_tokens=[])
        return counts

    short, longer, varied = count([40, 7, 300], 4), count([40, 7, 300], 14), count([9000, *range(1, 70)], 4)
    assert (longer.replays - short.replays, longer.syncs - short.syncs) == (10, 10)
    assert longer.matmuls == short.matmuls and longer.launches - short.launches < 10 * 100  # the sampler's
    assert short.compilations == varied.compilations == 0
    assert torch.cuda.memory_reserved() <= before and not warnings
    engine = pipe._engine_core()
    engine.preallocate_kv_cache()
    requests = [Request(id, (id,) * 64, 9, SamplingParams(1.0, 0, 0.9), frozenset(), 5) for id in range(300)]
    with replays() as seen:
        engine.run(OfflineSource(requests))
    assert seen and not warnings
    return engine.cache_size, torch.cuda.mem_get_info()


@pytest.mark.parametrize(
    ("card", "chunk_size"),
    [("h100", 8192), pytest.param("4090", 2048, marks=long), pytest.param("b200", 16384, marks=long)],
)
def test_a_decode_step_is_one_replay_and_one_sync_and_the_sizes_follow_the_card(card, chunk_size):
    ((size, (free, total)),) = NullGpus(card).run(count_decoding)
    assert size.chunk_size == chunk_size
    # Two blocks take so little that the kernel's limit on a pool, 2³¹ values, is reached on a large card.
    assert size.tokens == 2**21 - 48 or free < 0.3 * total


@long
@pytest.mark.parametrize("card", ["4090", "h100", "b200"])
@pytest.mark.parametrize(("head_dim", "dtype"), [(64, torch.float16), (256, torch.bfloat16), (256, torch.float32)])
def test_the_paged_kernel_fits_each_card(card, head_dim, dtype):
    NullGpus(card).run(try_kernel, AttentionShape(8, 4, head_dim, head_dim, dtype, 0.1, 50.0, False))
