"""The server's KV cache is sized from the free memory and reserved, and the heaviest steps then fit beside it."""

import gc
from unittest import mock

import pytest
import torch

import fullpipe
from fullpipe.generation.kv_cache import profile
from fullpipe.generation.offline import OfflineSource
from fullpipe.generation.requests import Request, SamplingParams
from tests.gpu import test_decoding
from tests.oracle import tiny

pytestmark = pytest.mark.timeout(300)

GPU_BYTES, CPU_BYTES = 6 << 30, 96 << 20  # that each rank may use
# On a CPU the steps are smaller, since only their results are checked there.
GPU = {"vocab_size": 32000, "max_position_embeddings": 16384, "head_dim": 128}
CPU = {"vocab_size": 1000, "max_position_embeddings": 256, "head_dim": 128}
MODELS = {
    "packed": test_decoding.MODELS["dense"],
    "windowed": test_decoding.MODELS["windowed"],
    "padded": ("llama", {"attn_implementation": "eager"}),
}


def heaviest_requests(positions):
    """A scored prompt as long as the model takes, and a full batch of sampled answers to another long one."""
    scored = Request(
        0, (5, 6) * (positions // 2 - 2), 2, SamplingParams(), frozenset(), num_logprobs=20, prompt_logprobs=True
    )
    prompt = (7, 8) * (positions // 8)
    return [scored, *(Request(id, prompt, 3, SamplingParams(1.0, 0, 0.9, id), frozenset(), 1) for id in range(1, 141))]


def serve_within_a_limit(kind, pp):
    on_gpu = torch.cuda.is_available()
    model_type, settings = MODELS[kind]
    model = tiny(model_type, blocks=4, **settings, **(GPU if on_gpu else CPU))
    pipe = fullpipe.Pipeline(model, pp=pp, schedule="1f1b", inference=True, dtype=torch.float32)
    expected = pipe.generate([[3, 4, 5]], 8, stop_tokens=[])
    engine = pipe._engine_core()
    if on_gpu:  # the allocator then fails past the limit, as it would on a full card
        torch.cuda.set_per_process_memory_fraction(GPU_BYTES / torch.cuda.mem_get_info()[1])
    try:
        with mock.patch.object(profile, "free_address_space", lambda: CPU_BYTES):
            with pytest.raises(fullpipe.FullpipeError, match=r"--cache-tokens 100000000 needs .* use --cache-tokens"):
                engine.size_kv_cache(10**8)
            engine.size_kv_cache(None)
        engine.preallocate_kv_cache()
        pools = {name: pool.data_ptr() for name, pool in engine._preallocated.pools.items()}
        requests = heaviest_requests(engine.model.max_positions)
        source = OfflineSource([*requests, Request(len(requests), (3, 4, 5), 8, SamplingParams(), frozenset(), 2)])
        engine.run(None if pipe.rank else source)
        assert pipe.rank or source.outputs[-1:] == expected
        assert {name: pool.data_ptr() for name, pool in engine._preallocated.pools.items()} == pools
        reserved = sum(pool.nbytes for pool in engine._preallocated.pools.values())
        return engine.cache_size, engine.cache_bytes, reserved, reserved / (GPU_BYTES if on_gpu else CPU_BYTES / 4)
    finally:
        del engine
        gc.collect()
        if on_gpu:
            torch.cuda.set_per_process_memory_fraction(1.0)
            torch.cuda.empty_cache()


@pytest.mark.parametrize(("kind", "pp"), [("packed", 1), ("windowed", 1), ("padded", 1), ("packed", 2)])
def test_the_cache_takes_the_free_memory_and_the_heaviest_steps_still_fit(on_ranks, kind, pp):
    sizes, totals, reserved, shares = zip(*on_ranks(pp, serve_within_a_limit, kind, pp), strict=True)
    print(f"{sizes[0]}, bytes on each rank {reserved}")
    assert len(set(sizes)) == 1
    assert set(totals) == {sum(reserved)}
    assert 0.25 < max(shares) < 1
