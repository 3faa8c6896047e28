"""The request scheduler alone, with a cache that holds tokens and a model that answers with their number."""

from collections import Counter, deque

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
    """Checks that each row finds its own earlier tokens in its pages."""

    def __init__(self, in_flight, budget, chunk=256, needs=KVCacheSpec(), reserved=False, **limits):  # noqa: B008
        cache = KVCacheSize(budget, max_running_requests(needs, in_flight), chunk, reserved)
        self.scheduler = Scheduler(in_flight, cache, needs, BatchLimits(**limits))
        self.in_flight, self.needs = in_flight, needs
        self.flying, self.cache, self.requests, self.outputs = deque(), {}, [], {}

    def add(self, one):
        self.requests.append(one)
        self.scheduler.add(one)

    def beat(self):
        if len(self.flying) == self.in_flight and (turn := self.flying.popleft()):
            for token in self.scheduler.update(turn, list(map(self.draw, turn.rows))):
                self.outputs.setdefault(token.request_id, []).append(token)
        self.flying.append(turn := self.scheduler.schedule())
        for kind, window in enumerate(self.needs.windows if turn else ()):
            for row in turn.rows:
                for at, token in enumerate(row.tokens, row.num_computed_tokens):
                    self.cache[kind, row.block_tables[kind][at // BLOCK_SIZE], at % BLOCK_SIZE] = token
            for row in turn.rows:
                prompt, stop = self.requests[row.key].prompt, row.num_computed_tokens + len(row.tokens)
                for at in range(max(0, row.num_computed_tokens - window + 1) if window else 0, stop):
                    assert (
                        self.cache[kind, row.block_tables[kind][at // BLOCK_SIZE], at % BLOCK_SIZE]
                        == (prompt[at:] or [at])[0]
                    )
        return turn

    def draw(self, row):
        token = row.cached + len(row.tokens) if row.sampling else None
        return SamplerOutput(token, None, tuple(TokenLogprobs(target, ()) for target in row.targets))


CASE = st.tuples(st.integers(1, 70), st.integers(1, 40), st.integers(0, 1), st.integers(0, 5), st.booleans())
NEEDS = [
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
    needs=st.sampled_from(NEEDS),
    share=st.sampled_from([2, 32, 10**6]),
)
def test_every_request_ends_with_its_own_tokens_within_the_budget(cases, in_flight, budget, chunk, needs, share):
    machine = Machine(in_flight, budget, chunk, needs, reserved=share < 100, share=share)
    for id, ((length, new, start, group, scored), _) in enumerate(cases):
        client = "ab"[group // 4], "xyz"[group // 2]
        machine.add(request(id, length, new, 1000 * start, group=group, client=client, top=0, scores_prompt=scored))
    for time in range(20_000):
        machine.scheduler.cancel(id for id, (_, leaves) in enumerate(cases) if leaves == time)
        if machine.scheduler.is_idle:
            break
        if turn := machine.beat():
            assert all(pages <= -(-budget // BLOCK_SIZE) for pages in turn.pages)
            assert needs.unchunked_prefill or sum(len(row.tokens) for row in turn.rows if row.tokens[1:]) <= chunk
    assert machine.scheduler.is_idle and machine.scheduler.stats[:2] == (0, 0)
    for id, ((length, new, _, _, scored), leaves) in enumerate(cases):
        if leaves is None:
            first, *_ = tokens = machine.outputs[id]
            assert [one[1:3] for one in tokens] == [
                (length + n, "length" if n == new - 1 else None) for n in range(new)
            ]
            assert tuple(score.logprob for score in first.prompt_logprobs) == machine.requests[id].prompt[1:] * scored


def test_answers_to_one_prompt_read_it_once_and_share_its_pages():
    machine, read, most = Machine(2, 1000, 64), 0, 0
    for id in range(4):
        machine.add(request(id, 20 * BLOCK_SIZE + 1, 8))
    while not machine.scheduler.is_idle:
        read += sum(len(row.tokens) for turn in [machine.beat()] if turn for row in turn.rows)
        most = max(most, machine.scheduler.stats.cached_tokens)
    assert read == 20 * BLOCK_SIZE + 4 * 8 and most == 24 * BLOCK_SIZE


def test_a_reserved_window_keeps_a_prompt_for_its_other_answers():
    machine, read = Machine(1, 4000, 64, KVCacheSpec((None, 20)), reserved=True), 0
    for id in range(8):
        machine.add(request(id, 60 * BLOCK_SIZE + 1, 2))
    while not machine.scheduler.is_idle:
        read += sum(len(row.tokens) for turn in [machine.beat()] if turn for row in turn.rows)
    assert read == 60 * BLOCK_SIZE + 8 * 2


@pytest.mark.parametrize("scored", [False, True])
def test_a_large_chunk_shrinks_for_a_long_context_and_a_scored_prompt(scored):
    machine, rows = Machine(1, 9000, 2048), []
    machine.add(request(0, 8900, 1, scores_prompt=scored))
    while not machine.scheduler.is_idle:
        rows += turn.rows if (turn := machine.beat()) else ()
    assert len(rows[0].tokens) == (256 if scored else 2048)
    assert max(row.cached * len(row.tokens) for row in rows) < 1.01 * 2048**2


def test_a_small_chunk_is_halved_for_a_long_context():
    machine, rows = Machine(1, 5000), []
    machine.add(request(0, 4600, 1))
    while not machine.scheduler.is_idle:
        rows += turn.rows if (turn := machine.beat()) else ()
    assert len(rows[0].tokens) == 256 and max(len(row.tokens) for row in rows if row.cached >= 4096) == 128


def test_a_window_frees_its_pages():
    machine, most = Machine(1, 1000, 32, KVCacheSpec((2 * BLOCK_SIZE,))), 0
    machine.add(request(0, 300, 300))
    while not machine.scheduler.is_idle:
        most = max(most, *(turn.pages if (turn := machine.beat()) else [0]))
    assert most <= 5


def test_rows_are_spread_over_the_turns_in_flight():
    machine = Machine(3, 1000)
    for id in range(9):
        machine.add(request(id, 4, 20, 10 * id))
    assert [len(turn.rows) for turn in [machine.beat() for _ in range(12)][-3:]] == [3, 3, 3]


def test_a_short_request_is_answered_within_a_few_turns_behind_a_client_with_200_long_ones():
    machine = Machine(2, 4000)
    for id in range(200):
        machine.add(request(id, 40, 2000, 100 * id))
    for _ in range(300):
        machine.beat()
    assert machine.scheduler.stats.num_preemptions
    machine.add(request(200, 40, 4, 10**6, group=1))
    for _ in range(2 * 5 + 1):
        machine.beat()
    assert machine.outputs[200][-1].finish == "length"


HEAVY, LIGHT = ("10.0.0.1", "heavy"), ("10.0.0.2", "light")
FLOODS = {  # the requests' number, length and new tokens, and what else they are given
    "all the slots": (300, 4, 400, lambda id: {}),
    "all the cache with one request": (1, 3900, 90, lambda id: {}),
    "all the cache with many": (60, 200, 800, lambda id: {"start": 10**4 * id, "group": id}),
    "answers to one long prompt": (128, 3000, 900, lambda id: {}),
    "scored prompts": (30, 1500, 1, lambda id: {"scores_prompt": True, "top": 20, "group": id}),
    "many users": (300, 20, 400, lambda id: {"client": (HEAVY[0], str(id)), "group": id, "start": 100 * id}),
}


def flooded(flood, needs=KVCacheSpec()):  # noqa: B008
    machine, (count, length, new, more) = Machine(2, 4000, needs=needs, share=32), FLOODS[flood]
    for id in range(count):
        machine.add(request(id, length, new, **{"client": HEAVY} | more(id)))
    for _ in range(24):
        machine.beat()
    return machine, count


@pytest.mark.parametrize("needs", [KVCacheSpec(), KVCacheSpec((None,), True)])
@pytest.mark.parametrize(
    ("flood", "client"),
    [
        (flood, client)
        for flood in FLOODS
        for client in (LIGHT, (HEAVY[0], "other"))
        if (flood, client[1]) != ("many users", "other")
    ],
)
def test_a_newcomer_has_the_next_turns_to_itself_whatever_another_client_holds(flood, client, needs):
    machine, id = flooded(flood, needs)
    machine.add(request(id, 30, 4, 10**7, group=-1, client=client))
    turns = [machine.beat() for _ in range(3)]
    assert id in machine.outputs
    assert all(sum(len(row.tokens) for row in turn.rows if row.key != id) <= 1 for turn in turns[:2] if turn)


@pytest.mark.parametrize("flood", FLOODS)
def test_turns_stay_short_while_a_light_client_decodes(flood):
    machine, id = flooded(flood)
    machine.add(request(id, 8, 20, 10**7, group=-1, client=LIGHT))
    turns = [machine.beat() for _ in range(2 * 20 + 1)]
    assert machine.outputs[id][-1].finish
    assert max(sum(len(row.tokens) for row in turn.rows) for turn in turns[:-1] if turn) <= 2 * 32 + 1


def test_newcomers_without_end_leave_another_client_most_of_the_turns():
    (machine, first), turns = flooded("all the slots"), Counter()
    for id in range(first, first + 200):
        machine.add(request(id, 200, 1, 10**4 * id, group=id, client=LIGHT))
        turns.update({machine.requests[row.key].client for row in machine.beat().rows})
    assert min(turns[HEAVY], turns[LIGHT]) > 150


def test_two_clients_share_the_cache_by_pages_and_do_not_keep_preempting_each_other():
    machine = Machine(2, 4000)
    for id in range(200):
        client, length = (HEAVY, 500) if id < 100 else (LIGHT, 100)
        machine.add(request(id, length, 200, 10**4 * id, group=id // 100, client=client))
        machine.beat()
    held, before = Counter(), machine.scheduler.stats.num_preemptions
    for _ in range(400):
        for row in turn.rows if (turn := machine.beat()) else ():
            held[machine.requests[row.key].client] += row.cached
    assert 0.35 < held[HEAVY] / held.total() < 0.65
    assert machine.scheduler.stats.num_preemptions - before < 30


def test_a_turn_reads_a_bounded_number_of_keys():
    machine = Machine(1, 4000, keys=4000)
    for id in range(40):
        machine.add(request(id, 1000, 3))
    while not machine.scheduler.is_idle:
        rows = turn.rows if (turn := machine.beat()) else ()
        assert sum(row.cached for row in rows if len(row.tokens) == 1) < 4000 + 1003


def test_an_answer_waits_for_its_mask_and_holds_up_no_other():
    machine = Machine(1, 1000)
    machine.add(request(0, 4, 3, mask=b"first"))
    machine.add(request(1, 4, 9))
    turns = [machine.beat() for _ in range(4)]
    assert [[row.allowed for row in turn.rows] for turn in turns] == [[b"first", None], *[[None]] * 3]
    assert machine.scheduler.awaits_masks
    machine.scheduler.set_masks([(0, b"second")])
    assert [row.allowed for row in machine.beat().rows] == [b"second", None]


def stream_past(machine, client_of, beats, until=lambda: False):
    """Keep eight small requests open, which together hold over a quarter of the cache."""
    open_ids = set()
    for _ in range(beats):
        open_ids = {id for id in open_ids if not machine.outputs.get(id) or not machine.outputs[id][-1].finish}
        while len(open_ids) < 8:
            open_ids.add(id := len(machine.requests))
            machine.add(request(id, 150, 20 + id % 7, 10**4 * id, group=id, client=client_of(id)))
        machine.beat()
        if until():
            return


@pytest.mark.parametrize("needs", [KVCacheSpec(), KVCacheSpec((None,), True)])
@pytest.mark.parametrize("client_of", [lambda id: LIGHT, lambda id: (HEAVY[0], str(id)), lambda id: (str(id), "")])
def test_a_stream_of_small_requests_does_not_starve_one_that_needs_most_of_the_cache(client_of, needs):
    machine = Machine(2, 2000, needs=needs, share=32)
    machine.add(request(0, 1700, 100, 10**8, group=-1, client=HEAVY))
    stream_past(machine, client_of, 1500, until=lambda: len(machine.outputs.get(0, ())) == 100)
    assert [token.token for token in machine.outputs[0]] == list(range(1700, 1800))
    assert len(machine.outputs) > 30  # nor does it starve them


def test_a_request_that_its_own_address_kept_waiting_does_not_hold_up_another_address():
    machine = Machine(2, 2000, share=32)
    machine.add(request(0, 1900, 100, 10**8, group=-1, client=HEAVY))
    stream_past(machine, lambda id: (HEAVY[0], str(id)), 1500, until=lambda: 0 in machine.outputs)
    machine.add(request(id := len(machine.requests), 200, 4, 10**9, group=-2, client=LIGHT))
    for _ in range(8):
        machine.beat()
    assert 0 in machine.outputs and id in machine.outputs
