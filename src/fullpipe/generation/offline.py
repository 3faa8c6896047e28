"""Offline generation, for `Pipeline.generate`: all prompts are known at the start."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError, check_count
from fullpipe.generation.engine_core import EngineCore
from fullpipe.generation.kv_cache.size import blocks_needed
from fullpipe.generation.requests import Request, RequestUpdates, SamplingParams, TokenOutput, as_token_ids
from fullpipe.generation.text_stream import TextOptions, TextStream, stop_strings
from fullpipe.limits import MAX_ANSWERS
from fullpipe.models.randomness import derive_seed


class OfflineSource:
    """A request source that submits all its requests at once, collects their tokens, and applies stop strings."""

    def __init__(self, requests: list[Request], stop: Sequence[str] = (), tokenizer: Any = None) -> None:
        stop = stop_strings(stop)
        if stop and tokenizer is None:
            raise FullpipeError(f"stop={list(stop)!r} needs the text of the tokens; pass tokenizer= as well.")
        self.requests = requests
        self.stop, self.tokenizer = stop, tokenizer
        self.outputs: list[list[int]] = [[] for _ in requests]
        self._streams = [TextStream(tokenizer, request.prompt, TextOptions(stop)) for request in requests if stop]
        self._new, self._cancelled = requests, list[int]()

    def poll(self, block: bool) -> RequestUpdates:
        """Returns all requests on the first call, and later the cancellations of those that hit a stop string."""
        updates = RequestUpdates(self._new, self._cancelled, closed=True)
        self._new, self._cancelled = [], []
        return updates

    def emit(self, outputs: list[TokenOutput]) -> None:
        for request_id, token, *_ in outputs:
            self.outputs[request_id].append(token)
            if self._streams:
                self._streams[request_id].add(token)
                if self._streams[request_id].stopped:
                    self._cancelled.append(request_id)


def make_requests(
    engine: EngineCore,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    sampling: SamplingParams,
    stop_tokens: Sequence[int] | None,
    n: int = 1,
) -> list[Request]:
    """Validates the arguments of `Pipeline.generate`, and returns `n` requests for each prompt."""
    check_count("max_new_tokens", max_new_tokens)
    check_count("n", n)
    if n > 1 and not sampling.temperature:
        raise FullpipeError(f"n={n} greedy answers would all be the same; give a temperature above 0.")
    prompts = list(prompts)
    if len(prompts) * n > MAX_ANSWERS:
        raise FullpipeError(
            f"{len(prompts):,} prompts with n={n} make {len(prompts) * n:,} answers, and the most is "
            f"{MAX_ANSWERS:,}; ask for them in several calls."
        )
    if not sampling.temperature:  # the ranks compare their requests, and need not agree on a seed that nothing reads
        sampling = replace(sampling, seed=0)
    elif engine.mesh.dp_rank:
        sampling = replace(sampling, seed=derive_seed(sampling.seed, "replica", engine.mesh.dp_rank))
    stop_ids = engine.stop_tokens if stop_tokens is None else frozenset(as_token_ids("stop_tokens", stop_tokens))
    requests: list[Request] = []
    for index, prompt in enumerate(prompts):
        ids = as_token_ids(f"prompts[{index}]", prompt)
        requests += [Request(index * n + sample, ids, max_new_tokens, sampling, stop_ids) for sample in range(n)]
        try:
            engine.check_request(requests[-1])
        except FullpipeError as error:
            raise FullpipeError(f"prompts[{index}]: {error}") from None
    return list(with_distinct_seeds(requests))


def with_distinct_seeds(requests: Iterable[Request]) -> Iterator[Request]:
    """Yields the requests with a new seed for each repetition of a prompt, so that it gets a different sample."""
    seen: Counter[tuple[int, ...]] = Counter()
    for request in requests:
        sampling, repeats = request.sampling, seen[request.prompt]
        seen[request.prompt] += 1
        if repeats:
            request = replace(request, sampling=replace(sampling, seed=derive_seed(sampling.seed, repeats)))
        yield request


def generate_offline(engine: EngineCore, mesh: Mesh, source: OfflineSource) -> list[list[int]]:
    """Runs the source's requests to their end, and returns their tokens on each rank of the replica. Collective."""
    # Only numbers have the same hash in every process.
    given = tuple((item.prompt, item.max_new_tokens, item.sampling, item.stop_tokens) for item in source.requests)
    if len(set(mesh.all_gather_object((mesh.dp_rank, hash(given))))) > mesh.dp:
        raise FullpipeError("the ranks of one replica were given different prompts or options; pass the same on each.")
    driver = (mesh.dp_rank - mesh.ep_rank) * mesh.tp
    start, count = 0, len(source.requests)
    if mesh.ep > 1:  # replicas that share their experts all decode all their prompts
        requests, stops = zip(*mesh.all_gather_object((source.requests, source.stop)), strict=True)
        if len(set(stops)) > 1:
            raise FullpipeError("under ep the replicas decode together, so they cannot differ in stop; pass the same.")
        by_replica = requests[driver : driver + mesh.ep * mesh.tp : mesh.tp]
        start = sum(map(len, by_replica[: mesh.ep_rank]))
        merged = [replace(request, id=index) for index, request in enumerate(chain(*by_replica))]
        source = OfflineSource(merged, source.stop, source.tokenizer)
    engine.run(source if mesh.rank == driver else None, blocks_needed(source.requests, engine.model.cache_spec))
    return mesh.all_gather_object(source.outputs)[driver][start : start + count]
