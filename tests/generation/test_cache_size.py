"""How the KV cache is sized from the ranks' memory, and that `generate` keeps none of it."""

import gc
import resource
from unittest import mock

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig

import fullpipe
from fullpipe.costs.decoding import gpu_chunk_size, graph_sizes
from fullpipe.generation.kv_cache import profile
from fullpipe.generation.kv_cache.size import KVCacheSize, MemoryBudget, RankMemory
from fullpipe.generation.kv_cache.tensors import KVCache
from fullpipe.generation.offline import OfflineSource
from fullpipe.generation.requests import Request, SamplingParams
from fullpipe.generation.scheduled_batch import BLOCK_SIZE, KVCacheSpec
from fullpipe.models.tiny import build_tiny_copy
from fullpipe.profiling.machine import free_address_space
from tests.live_bytes import LiveBytes
from tests.oracle import tiny

GB = 10**9


def on_gpus(*ranks, spec=KVCacheSpec(), positions=100_000):  # noqa: B008
    return MemoryBudget(ranks, spec, positions, on_gpu=True)


def rank(gpu="a", free=10 * GB, block=(BLOCK_SIZE * 10**5,), state=0, step=GB, **more):
    return RankMemory({gpu: free}, block, state, step, **{"chunk_size": 2048} | more)


def test_the_fullest_gpu_decides_and_ranks_that_share_one_add_up():
    # Nine tenths of the 9 GB that a step leaves.
    assert on_gpus(rank()).choose_size(None, 128) == KVCacheSize(80_992, 128, 2048)
    assert on_gpus(rank(), rank("b", free=5 * GB)).choose_size(None, 128).tokens == 36_000
    assert on_gpus(rank(), rank()).choose_size(None, 128).tokens == 36_000
    assert on_gpus(rank(step_per_token=10**5), positions=10_000).choose_size(None, 128).tokens == 72_000


def test_the_token_budget_follows_the_card_and_shrinks_where_any_rank_is_short_of_memory():
    cards = 16 * GB, 24_564 << 20, 81_559 << 20, 180 * GB
    assert [gpu_chunk_size(memory, paged=True) for memory in cards] == [1024, 2048, 8192, 16384]
    assert gpu_chunk_size(80 * GB, paged=False) == 2048
    roomy, tight = (
        rank(gpu, free, chunk_size=8192, step_per_chunk_token=10**5) for gpu, free in (("a", 10 * GB), ("b", 2 * GB))
    )
    assert on_gpus(roomy).choose_size(None, 128) == KVCacheSize(73_616, 128, 8192)
    assert on_gpus(roomy, tight).chunk_size == 4096
    assert on_gpus(rank(max_tokens=5000)).choose_size(None, 128).tokens == 4992


def test_a_batch_is_padded_by_less_than_half_once_it_is_large():
    assert graph_sizes(256) == [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256]


def test_a_small_model_takes_no_more_than_its_requests_could_fill_and_a_cpu_is_used_modestly():
    assert on_gpus(rank(block=(BLOCK_SIZE,)), positions=1000).choose_size(None, 128).tokens == 128 * 1008
    for free, tokens in ((100 * GB, 32768), (5 * GB, 10_000)):
        assert (
            MemoryBudget([rank(free=free, chunk_size=256)], KVCacheSpec(), None, on_gpu=False)
            .choose_size(None, 128)
            .tokens
            == tokens
        )


def test_windows_and_recurrent_states_count():
    windowed = on_gpus(
        rank(block=(BLOCK_SIZE * 9 * 10**4, BLOCK_SIZE * 10**4), free=50 * GB), spec=KVCacheSpec((None, 128))
    )
    assert windowed.choose_size(None, 128).tokens > on_gpus(rank(free=50 * GB)).choose_size(None, 128).tokens
    assert KVCacheSize(10**6, 128).num_blocks(KVCacheSpec((None, 128))) == (62_500, 128 * 26)
    hybrid = on_gpus(rank(state=GB // 10), spec=KVCacheSpec((None,), recurrent=True)).choose_size(None, 64)
    assert hybrid == KVCacheSize(54_992, 26, 2048)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(free=st.integers(2 * GB, 80 * GB), state=st.integers(0, GB // 2), window=st.integers(1, 5000))
def test_a_size_that_does_not_fit_is_refused_with_one_that_does(free, state, window):
    memory = rank(free=free, block=(10**6, 10**6), state=state)
    budget = on_gpus(memory, spec=KVCacheSpec((None, window), recurrent=bool(state)))
    with pytest.raises(fullpipe.FullpipeError, match=r"--cache-tokens 10000000 needs") as refusal:
        budget.choose_size(10**7, 64)
    advised = int(str(refusal.value).split("use --cache-tokens ")[1].split()[0])
    for tokens in (advised, None):
        assert budget.total_bytes(budget.choose_size(tokens, 64)) + memory.step <= free


def test_weights_that_leave_no_room_are_refused():
    with pytest.raises(fullpipe.FullpipeError, match="the weights leave 500 MB free"):
        on_gpus(rank(free=GB // 2)).choose_size(None, 128)


def test_a_limit_on_the_address_space_counts(monkeypatch):
    limit = psutil.Process().memory_info().vms + GB
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limit, limit))
    assert free_address_space() == pytest.approx(GB, rel=0.1)


def generate_between_steps(model_type, patch):
    model = tiny() if model_type == "llama" else build_tiny_copy(AutoConfig.for_model(model_type), 4)
    pipe, blocks, write = fullpipe.Pipeline(model, pp=1, schedule="1f1b"), set(), KVCache.write
    pipe.generate([[3]], 2)
    patch.setattr(KVCache, "write", lambda *given: blocks.add(len(pool := write(*given)) // BLOCK_SIZE) or pool)
    gc.collect()
    gc.disable()  # a training step must not have to wait for a collection
    try:
        with LiveBytes() as live:
            pipe.generate([[3] * 50], 14, n=3, temperature=1.0, stop_tokens=[])
        assert live.peak
        return live.now, max(blocks)
    finally:
        gc.enable()


@pytest.mark.sweep
@pytest.mark.parametrize(("model_type", "blocks"), [("llama", 3 + 3), ("qwen3_next", 3 * 4)])
def test_generate_takes_only_the_blocks_that_its_prompts_need_and_keeps_none(monkeypatch, model_type, blocks):
    assert generate_between_steps(model_type, monkeypatch) == (0, blocks)


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["qwen3_next", "mamba2"])
def test_a_recurrent_model_answers_alike_in_a_reserved_cache(model_type):
    pipe = fullpipe.Pipeline(build_tiny_copy(AutoConfig.for_model(model_type), 4), pp=1, schedule="1f1b")
    engine, source = pipe._engine_core(), OfflineSource([Request(0, (3, 4, 5), 6, SamplingParams(), frozenset())])
    engine.size_kv_cache(160)
    engine.preallocate_kv_cache()
    engine.run(source)
    assert source.outputs == pipe.generate([[3, 4, 5]], 6, stop_tokens=[])
    assert engine.cache_bytes > sum(pool.nbytes for pool in engine._preallocated.pools.values())  # by the states


def profile_as_on_a_gpu(model_type, layout):
    """The dummy batches that measure a GPU's peak, with made-up readings. They are collective under `tp` and `ep`."""
    model = build_tiny_copy(AutoConfig.for_model(model_type), 4)
    pipe = fullpipe.Pipeline(model, schedule="1f1b", inference=True, **layout)
    engine, readings = pipe._engine_core(), {"memory_allocated": lambda _: 0, "max_memory_allocated": lambda _: 10**6}
    engine.size_kv_cache(64)
    engine.preallocate_kv_cache()
    with (
        mock.patch.multiple(torch.cuda, reset_peak_memory_stats=mock.DEFAULT, **readings),
        pipe._model_runner.inference_mode(),
    ):
        return profile._measure_step_peak(pipe._model_runner, engine.cache_size._replace(slots=3))


@pytest.mark.parametrize(
    ("model_type", "layout"),
    [("mixtral", {"pp": 1, "dp": 2, "ep": 2}), ("llama", {"pp": 1, "tp": 2}), ("qwen3_next", {"pp": 2})],
)
def test_every_layout_runs_the_dummy_batches(ranks, model_type, layout):
    first, second = ranks(2).run(profile_as_on_a_gpu, model_type, layout)
    assert first == second and min(first) > 0
