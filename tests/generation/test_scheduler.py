"""The request scheduler alone, with a cache that holds tokens and a model that answers with their number."""

from collections import Counter, defaultdict, deque
from itertools import chain

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.generation.kv_cache.size import KVCacheSize, max_running_requests
from fullpipe.generation.requests import Request, SamplingParams, TokenLogprobs
from fullpipe.generation.scheduled_batch import BLOCK_SIZE, KVCacheSpec, SamplerOutput
from fullpipe.generation.scheduler import BatchLimits, Scheduler


def request(id, length, new, start=0, **more):
    return Request(id, tuple(range(start, start + length)), new, SamplingParams(), frozenset(), **more)


class Machine:
    """Checks that each row finds its own earlier tokens in its blocks."""

    def __init__(self, in_flight, budget, chunk=256, spec=KVCacheSpec(), reserved=False, **limits):  # noqa: B008
        cache = KVCacheSize(budget, max_running_requests(spec, in_flight), chunk, reserved)
        self.scheduler = Scheduler(in_flight, cache, spec, BatchLimits(**limits))
        self.in_flight, self.spec = in_flight, spec
        self.batches, self.cache = deque(), defaultdict(lambda: [None] * BLOCK_SIZE)
        self.requests, self.outputs = [], {}

    def add(self, one):
        self.requests.append(one)
        self.scheduler.add(one)

    def tick(self):
        if len(self.batches) == self.in_flight and (batch := self.batches.popleft()):
            for token in self.scheduler.update(batch, list(map(self.sample, batch.rows))):
                self.outputs.setdefault(token.request_id, []).append(token)
        self.batches.append(batch := self.scheduler.schedule())
        for group, window in enumerate(self.spec.windows if batch else ()):
            for row in batch.rows:
                for at, token in zip(row.positions, row.tokens, strict=True):
                    self.cache[group, row.block_tables[group][at // BLOCK_SIZE]][at % BLOCK_SIZE] = token
            for row in batch.rows:
                start, stop = max(0, row.positions.start - window + 1) if window else 0, row.positions.stop
                blocks = (self.cache[group, block] for block in row.block_tables[group][start // BLOCK_SIZE :])
                cached = list(chain.from_iterable(blocks))[start % BLOCK_SIZE :][: stop - start]
                prompt = self.requests[row.key].prompt
                assert cached == [*prompt[start:stop], *range(max(start, len(prompt)), stop)]
        return batch

    def sample(self, row):
        token = row.num_computed_tokens + len(row.tokens) if row.sampling else None
        return SamplerOutput(token, None, tuple(TokenLogprobs(target, ()) for target in row.logprob_targets))


CASE = st.tuples(st.integers(1, 70), st.integers(1, 40), st.integers(0, 1), st.integers(0, 5), st.booleans())
SPECS = [
    KVCacheSpec(),
    KVCacheSpec((20,)),
    KVCacheSpec((None, 5)),
    KVCacheSpec((None,), True, True),
    KVCacheSpec((), True),
]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    cases=st.lists(st.tuples(CASE, st.none() | st.integers(0, 30)), max_size=12),
    in_flight=st.integers(1, 4),
    budget=st.integers(110, 300),
    chunk=st.integers(3, 64),
    spec=st.sampled_from(SPECS),
    share=st.sampled_from([2, 32, 10**6]),
)
def test_every_request_ends_with_its_own_tokens_within_the_budget(cases, in_flight, budget, chunk, spec, share):
    machine = Machine(in_flight, budget, chunk, spec, reserved=share < 100, client_share=share)
    for id, ((length, new, start, group, scored), _) in enumerate(cases):
        client = "ab"[group // 4], "xyz"[group // 2]
        machine.add(
            request(id, length, new, 1000 * start, group=group, client=client, num_logprobs=0, prompt_logprobs=scored)
        )
    for time in range(20_000):
        machine.scheduler.cancel(id for id, (_, leaves) in enumerate(cases) if leaves == time)
        if machine.scheduler.is_idle:
            break
        if batch := machine.tick():
            assert all(blocks <= -(-budget // BLOCK_SIZE) for blocks in batch.num_blocks)
            assert spec.unchunked_prefill or sum(len(row.tokens) for row in batch.rows if row.tokens[1:]) <= chunk
    assert machine.scheduler.is_idle and machine.scheduler.stats[:2] == (0, 0)
    for id, ((length, new, _, _, scored), leaves) in enumerate(cases):
        if leaves is None:
            first, *_ = tokens = machine.outputs[id]
            assert [one[1:3] for one in tokens] == [
                (length + n, "length" if n == new - 1 else None) for n in range(new)
            ]
            assert tuple(score.logprob for score in first.prompt_logprobs) == machine.requests[id].prompt[1:] * scored


def test_answers_to_one_prompt_read_it_once_and_share_its_blocks():
    machine, read, most = Machine(2, 1000, 64), 0, 0
    for id in range(4):
        machine.add(request(id, 20 * BLOCK_SIZE + 1, 8))
    while not machine.scheduler.is_idle:
        read += sum(len(row.tokens) for batch in [machine.tick()] if batch for row in batch.rows)
        most = max(most, machine.scheduler.stats.cached_tokens)
    assert read == 20 * BLOCK_SIZE + 4 * 8 and most == 24 * BLOCK_SIZE


def test_a_reserved_window_keeps_a_prompt_for_its_other_answers():
    machine, read = Machine(1, 4000, 64, KVCacheSpec((None, 20)), reserved=True), 0
    for id in range(8):
        machine.add(request(id, 60 * BLOCK_SIZE + 1, 2))
    while not machine.scheduler.is_idle:
        read += sum(len(row.tokens) for batch in [machine.tick()] if batch for row in batch.rows)
    assert read == 60 * BLOCK_SIZE + 8 * 2


@pytest.mark.parametrize("scored", [False, True])
def test_a_large_chunk_shrinks_for_a_long_context_and_a_scored_prompt(scored):
    machine, rows = Machine(1, 9000, 2048), []
    machine.add(request(0, 8900, 1, prompt_logprobs=scored))
    while not machine.scheduler.is_idle:
        rows += batch.rows if (batch := machine.tick()) else ()
    assert len(rows[0].tokens) == (256 if scored else 2048)
    assert max(row.num_computed_tokens * len(row.tokens) for row in rows) < 1.01 * 2048**2


def test_a_small_chunk_is_halved_for_a_long_context():
    machine, rows = Machine(1, 5000), []
    machine.add(request(0, 4600, 1))
    while not machine.scheduler.is_idle:
        rows += batch.rows if (batch := machine.tick()) else ()
    assert len(rows[0].tokens) == 256 and max(len(row.tokens) for row in rows if row.num_computed_tokens >= 4096) == 128


def test_a_window_frees_its_blocks():
    machine, most = Machine(1, 1000, 32, KVCacheSpec((2 * BLOCK_SIZE,))), 0
    machine.add(request(0, 300, 300))
    while not machine.scheduler.is_idle:
        most = max(most, *(batch.num_blocks if (batch := machine.tick()) else [0]))
    assert most <= 5


def test_rows_are_spread_over_the_batches_in_flight():
    machine = Machine(3, 1000)
    for id in range(9):
        machine.add(request(id, 4, 20, 10 * id))
    assert [len(batch.rows) for batch in [machine.tick() for _ in range(12)][-3:]] == [3, 3, 3]


def test_a_short_request_is_answered_within_a_few_batches_behind_a_client_with_200_long_ones():
    machine = Machine(2, 4000)
    for id in range(200):
        machine.add(request(id, 40, 2000, 100 * id))
    for _ in range(300):
        machine.tick()
    assert machine.scheduler.stats.num_preemptions
    machine.add(request(200, 40, 4, 10**6, group=1))
    for _ in range(2 * 5 + 1):
        machine.tick()
    assert machine.outputs[200][-1].finish_reason == "length"


HEAVY, LIGHT = ("10.0.0.1", "heavy"), ("10.0.0.2", "light")
FLOODS = {  # the requests' number, length and new tokens, and what else they are given
    "all the slots": (300, 4, 400, lambda id: {}),
    "all the cache with one request": (1, 3900, 90, lambda id: {}),
    "all the cache with many": (60, 200, 800, lambda id: {"start": 10**4 * id, "group": id}),
    "answers to one long prompt": (128, 3000, 900, lambda id: {}),
    "scored prompts": (30, 1500, 1, lambda id: {"prompt_logprobs": True, "num_logprobs": 20, "group": id}),
    "many users": (300, 20, 400, lambda id: {"client": (HEAVY[0], str(id)), "group": id, "start": 100 * id}),
}


def flooded(flood, spec=KVCacheSpec()):  # noqa: B008
    machine, (count, length, new, more) = Machine(2, 4000, spec=spec, client_share=32), FLOODS[flood]
    for id in range(count):
        machine.add(request(id, length, new, **{"client": HEAVY} | more(id)))
    for _ in range(24):
        machine.tick()
    return machine, count


@pytest.mark.parametrize("spec", [KVCacheSpec(), KVCacheSpec((None,), True)])
@pytest.mark.parametrize(
    ("flood", "client"),
    [
        (flood, client)
        for flood in FLOODS
        for client in (LIGHT, (HEAVY[0], "other"))
        if (flood, client[1]) != ("many users", "other")
    ],
)
def test_a_newcomer_has_the_next_batches_to_itself_whatever_another_client_holds(flood, client, spec):
    machine, id = flooded(flood, spec)
    machine.add(request(id, 30, 4, 10**7, group=-1, client=client))
    batches = [machine.tick() for _ in range(3)]
    assert id in machine.outputs
    assert all(sum(len(row.tokens) for row in batch.rows if row.key != id) <= 1 for batch in batches[:2] if batch)


@pytest.mark.parametrize("flood", FLOODS)
def test_batches_stay_short_while_a_light_client_decodes(flood):
    machine, id = flooded(flood)
    machine.add(request(id, 8, 20, 10**7, group=-1, client=LIGHT))
    batches = [machine.tick() for _ in range(2 * 20 + 1)]
    assert machine.outputs[id][-1].finish_reason
    assert max(sum(len(row.tokens) for row in batch.rows) for batch in batches[:-1] if batch) <= 2 * 32 + 1


def test_newcomers_without_end_leave_another_client_most_of_the_batches():
    (machine, first), batches = flooded("all the slots"), Counter()
    for id in range(first, first + 200):
        machine.add(request(id, 200, 1, 10**4 * id, group=id, client=LIGHT))
        batches.update({machine.requests[row.key].client for row in machine.tick().rows})
    assert min(batches[HEAVY], batches[LIGHT]) > 150


def test_two_clients_share_the_cache_by_blocks_and_do_not_keep_preempting_each_other():
    machine = Machine(2, 4000)
    for id in range(200):
        client, length = (HEAVY, 500) if id < 100 else (LIGHT, 100)
        machine.add(request(id, length, 200, 10**4 * id, group=id // 100, client=client))
        machine.tick()
    held, before = Counter(), machine.scheduler.stats.num_preemptions
    for _ in range(400):
        for row in batch.rows if (batch := machine.tick()) else ():
            held[machine.requests[row.key].client] += row.num_computed_tokens
    assert 0.35 < held[HEAVY] / held.total() < 0.65
    assert machine.scheduler.stats.num_preemptions - before < 30


def test_a_batch_reads_a_bounded_number_of_keys():
    machine = Machine(1, 4000, context_tokens=4000)
    for id in range(40):
        machine.add(request(id, 1000, 3))
    while not machine.scheduler.is_idle:
        rows = batch.rows if (batch := machine.tick()) else ()
        assert sum(row.num_computed_tokens for row in rows if len(row.tokens) == 1) < 4000 + 1003


def test_an_answer_waits_for_its_mask_and_holds_up_no_other():
    machine = Machine(1, 1000)
    machine.add(request(0, 4, 3, grammar_mask=b"first"))
    machine.add(request(1, 4, 9))
    batches = [machine.tick() for _ in range(4)]
    assert [[row.grammar_mask for row in batch.rows] for batch in batches] == [[b"first", None], *[[None]] * 3]
    assert machine.scheduler.awaits_masks
    machine.scheduler.set_masks([(0, b"second")])
    assert [row.grammar_mask for row in machine.tick().rows] == [b"second", None]


def stream_past(machine, client_of, ticks, until=lambda: False):
    """Keep eight small requests open, which together hold over a quarter of the cache."""
    open_ids = set()
    for _ in range(ticks):
        open_ids = {id for id in open_ids if not machine.outputs.get(id) or not machine.outputs[id][-1].finish_reason}
        while len(open_ids) < 8:
            open_ids.add(id := len(machine.requests))
            machine.add(request(id, 150, 20 + id % 7, 10**4 * id, group=id, client=client_of(id)))
        machine.tick()
        if until():
            return


@pytest.mark.parametrize("spec", [KVCacheSpec(), KVCacheSpec((None,), True)])
@pytest.mark.parametrize("client_of", [lambda id: LIGHT, lambda id: (HEAVY[0], str(id)), lambda id: (str(id), "")])
def test_a_stream_of_small_requests_does_not_starve_one_that_needs_most_of_the_cache(client_of, spec):
    machine = Machine(2, 2000, spec=spec, client_share=32)
    machine.add(request(0, 1700, 100, 10**8, group=-1, client=HEAVY))
    stream_past(machine, client_of, 1500, until=lambda: len(machine.outputs.get(0, ())) == 100)
    assert [token.token for token in machine.outputs[0]] == list(range(1700, 1800))
    assert len(machine.outputs) > 30  # nor does it starve them


def test_a_request_that_its_own_address_kept_waiting_does_not_hold_up_another_address():
    machine = Machine(2, 2000, client_share=32)
    machine.add(request(0, 1900, 100, 10**8, group=-1, client=HEAVY))
    stream_past(machine, lambda id: (HEAVY[0], str(id)), 1500, until=lambda: 0 in machine.outputs)
    machine.add(request(id := len(machine.requests), 200, 4, 10**9, group=-2, client=LIGHT))
    for _ in range(8):
        machine.tick()
    assert 0 in machine.outputs and id in machine.outputs
