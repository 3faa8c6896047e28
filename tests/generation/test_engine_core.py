"""The engine with a source whose requests come and go."""

import copy
import time
from functools import partial

import pytest
from transformers import AutoConfig

import fullpipe
from fullpipe.generation.kv_cache.tensors import KVCache
from fullpipe.generation.requests import Request, RequestUpdates, SamplingParams
from fullpipe.launch.launcher import launch
from fullpipe.models.tiny import build_tiny_copy
from tests.generation.cases import assert_greedy, make_prompts, reference
from tests.live_bytes import watch_instances
from tests.oracle import gather, tiny


class Script:
    """Hands over one request at each poll, and cancels those in `leaving` after their second token."""

    def __init__(self, prompts, new, leaving=(), watch=lambda: None):
        self.waiting = [Request(id, tuple(p), new, SamplingParams(), frozenset()) for id, p in enumerate(prompts)]
        self.outputs, self.leaving, self.watch = [[] for _ in prompts], leaving, watch

    def poll(self, block):
        self.watch()
        requests, self.waiting = self.waiting[:1], self.waiting[1:]
        return RequestUpdates(requests, [id for id in self.leaving if len(self.outputs[id]) == 2], not self.waiting)

    def emit(self, tokens):
        for token in tokens:
            self.outputs[token.request_id].append(token.token)


def come_and_go():
    stores = watch_instances(KVCache)
    model, prompts = tiny(), make_prompts() * 2
    pipe = fullpipe.Pipeline(copy.deepcopy(model), pp=2, schedule="1f1b", partition=[2, 3])
    engine, used = pipe._engine_core(cache_tokens=90), []
    script = Script(prompts, 6, (1, 2, 9), lambda: used.append(engine.stats.cached_tokens))
    engine.run(None if pipe.rank else script)
    assert engine.stats.cached_tokens == 0
    assert not stores()
    assert not any(held for held in vars(pipe._engine.transport).values() if isinstance(held, dict))
    if pipe.rank == 0:
        expected = reference(model, prompts, 6, eos_token_id=None)
        assert script.outputs == [row[:2] if id in script.leaving else row for id, row in enumerate(expected)]
        assert 45 < max(used) <= 90


def test_requests_join_and_leave_and_nothing_stays_behind(ranks):
    ranks(2).run(come_and_go)


def crowded(model_type, schedule, config):
    """Rows with a common prefix, in a cache so small that some are preempted."""
    model = (
        build_tiny_copy(AutoConfig.for_model(model_type), 4).eval() if config is None else tiny(model_type, **config)
    )
    common, ends = make_prompts([37], seed=1, vocabulary=60)[0], make_prompts((1, 30, 9, 2, 17), vocabulary=60)
    prompts = [*(common + end for end in ends), *ends]
    pipe = fullpipe.Pipeline(copy.deepcopy(model), pp=2, schedule=schedule)
    engine, script = pipe._engine_core(cache_tokens=200), Script(prompts, 40)
    engine.run(None if pipe.rank else script)
    if pipe.rank == 0:
        assert {len(tokens) for tokens in script.outputs} == {40}
        assert_greedy(model, prompts, script.outputs)
    return engine.stats, pipe._model_runner.model.uses_packed_forward


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model_type", "schedule", "config", "packs"),
    [
        ("llama", "zbv", {}, True),
        ("gemma2", "interleaved", {"sliding_window": 20}, True),
        ("gpt_oss", "1f1b", {"sliding_window": 20, "num_local_experts": 4}, True),
        ("mistral", "zbv", {"sliding_window": 70, "attn_implementation": "eager"}, False),
    ],
)
def test_greedy_tokens_with_prefix_caching_and_after_preemption(ranks, model_type, schedule, config, packs):
    stats, packed = ranks(2).run(crowded, model_type, schedule, config)[0]
    assert stats.num_preemptions and stats.prefix_hit_tokens and packed == packs


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_next", "mamba", "mamba2", "falcon_h1"])
def test_recurrent_models_keep_one_state_for_each_request(ranks, model_type):
    assert not ranks(2).run(crowded, model_type, "zbv", None)[0][0].prefix_hit_tokens


def watch_buffers():
    stores = watch_instances(KVCache)
    pipe, seen = fullpipe.Pipeline(tiny(), pp=2, schedule="1f1b", partition=[2, 3]), set()

    def watch():
        seen.update((kept.data_ptr(), kept.shape) for store in stores() for kept in store.pools.values())

    pipe._engine_core().run(None if pipe.rank else Script([[3, 4, 5]], 3, watch=watch))
    return [tuple(shape) for _, shape in seen]


def test_a_stage_caches_its_own_blocks_in_place(ranks):
    assert ranks(2).run(watch_buffers)[0] == [(2 * 16, 2, 8)] * 4


def failing_source():
    pipe, script = fullpipe.Pipeline(tiny(), pp=2, schedule="1f1b"), Script(make_prompts(), 6)
    before, script.emit = pipe.generate([[3]], 3), lambda tokens: 1 / 0
    engine = pipe._engine_core()
    if pipe.rank:
        engine.run(None)
    else:
        with pytest.raises(ZeroDivisionError):
            engine.run(script)
    assert pipe.generate([[3]], 3) == before


def test_a_failing_source_leaves_the_pipeline_usable(ranks):
    ranks(2).run(failing_source)


def idle(seconds):
    pipe = fullpipe.Pipeline(tiny(), pp=2, schedule="1f1b", timeout=2)
    engine, script = pipe._engine_core(), Script([[3, 4]], 3)
    poll, end, start = script.poll, time.monotonic() + seconds, time.process_time()

    def late(block):
        if time.monotonic() > end:
            return poll(block)
        time.sleep(4 * block)
        return RequestUpdates([], [], False)

    script.poll = late
    engine.run(None if pipe.rank else script)
    return len(script.outputs[0]), gather(time.process_time() - start)


@pytest.mark.sweep
def test_idle_ranks_outlast_the_timeout_without_spinning():
    tokens, busy = launch(partial(idle, 7), 2, 1)
    assert tokens == 3
    assert max(busy) < 1
