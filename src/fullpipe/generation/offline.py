"""Generate for a list of prompts that is known at the start."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from fullpipe.distributed.mesh import Mesh
from fullpipe.errors import FullpipeError, check_count
from fullpipe.generation.engine_core import EngineCore
from fullpipe.generation.requests import Request, RequestUpdates, SamplingParams, TokenOutput, as_token_ids
from fullpipe.generation.text_stream import TextOptions, TextStream, stop_strings
from fullpipe.limits import MAX_ANSWERS
from fullpipe.models.randomness import derive_seed


class OfflineSource:
    """A source that hands over all its requests at once, and cancels those that reach a stop string."""

    def __init__(self, requests: list[Request], stop: Sequence[str] = (), tokenizer: Any = None) -> None:
        if (stop := stop_strings(stop)) and tokenizer is None:
            raise FullpipeError(f"stop={list(stop)!r} needs the text of the tokens; pass tokenizer= as well.")
        self.requests, self.stop, self.tokenizer = requests, stop, tokenizer
        self.outputs: list[list[int]] = [[] for _ in requests]
        self._streams = [TextStream(tokenizer, one.prompt, TextOptions(stop)) for one in requests if stop]
        self._updates = RequestUpdates(requests, [], True)

    def poll(self, block: bool) -> RequestUpdates:
        news, self._updates = self._updates, RequestUpdates([], [], True)
        return news

    def emit(self, tokens: list[TokenOutput]) -> None:
        for request, token, *_ in tokens:
            self.outputs[request].append(token)
            if self._streams:
                self._streams[request].add(token)
                if self._streams[request].stopped:
                    self._updates.cancelled.append(request)


def make_requests(
    decoder: EngineCore,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    sampling: SamplingParams,
    stop_tokens: Sequence[int] | None,
    samples: int = 1,
) -> list[Request]:
    check_count("max_new_tokens", max_new_tokens)
    check_count("n", samples)
    if samples > 1 and not sampling.temperature:
        raise FullpipeError(f"n={samples} greedy answers would all be the same; give a temperature above 0.")
    prompts = list(prompts)
    if len(prompts) * samples > MAX_ANSWERS:
        raise FullpipeError(
            f"{len(prompts):,} prompts with n={samples} make {len(prompts) * samples:,} answers, and the most is "
            f"{MAX_ANSWERS:,}; ask for them in several calls."
        )
    if not sampling.temperature:  # the ranks compare their requests, and need not agree on a seed that nothing reads
        sampling = replace(sampling, seed=0)
    elif decoder.replica:
        sampling = replace(sampling, seed=derive_seed(sampling.seed, "replica", decoder.replica))
    ends = decoder.stop_tokens if stop_tokens is None else frozenset(as_token_ids("stop_tokens", stop_tokens))
    requests: list[Request] = []
    for number, prompt in enumerate(prompts):
        ids = as_token_ids(f"prompts[{number}]", prompt)
        for _ in range(samples):
            requests.append(Request(len(requests), ids, max_new_tokens, sampling, ends))
        try:
            decoder.check_request(requests[-1])
        except FullpipeError as error:
            raise FullpipeError(f"prompts[{number}]: {error}") from None
    return list(with_distinct_seeds(requests))


def with_distinct_seeds(requests: Iterable[Request]) -> Iterator[Request]:
    """Give each repetition of a prompt a seed of its own, since whoever repeats one wants another sample of it."""
    seen: Counter[tuple[int, ...]] = Counter()
    for request in requests:
        sampling, repeats = request.sampling, seen[request.prompt]
        seen[request.prompt] += 1
        yield (
            replace(request, sampling=replace(sampling, seed=derive_seed(sampling.seed, repeats)))
            if repeats
            else request
        )


def generate_offline(decoder: EngineCore, mesh: Mesh, batch: OfflineSource) -> list[list[int]]:
    """This replica's outputs, on each of its ranks."""
    # Only numbers have the same hash in every process.
    given = tuple((one.prompt, one.max_new_tokens, one.sampling, one.stop_tokens) for one in batch.requests)
    digests = set(mesh.all_gather_object((mesh.dp_rank, hash(given))))
    if len(digests) > mesh.dp:
        raise FullpipeError("the ranks of one replica were given different prompts or options; pass the same on each.")
    first, own = (mesh.dp_rank - mesh.ep_rank) * mesh.tp, slice(None)
    if mesh.ep > 1:  # replicas that share their experts all decode all their prompts
        requests, stops = zip(*mesh.all_gather_object((batch.requests, batch.stop)), strict=True)
        if len(set(stops)) > 1:
            raise FullpipeError("under ep the replicas decode together, so they cannot differ in stop; pass the same.")
        parts = requests[first : first + mesh.ep * mesh.tp : mesh.tp]
        own = slice(start := sum(map(len, parts[: mesh.ep_rank])), start + len(batch.requests))
        batch = OfflineSource(
            [replace(one, id=at) for at, one in enumerate(chain(*parts))], batch.stop, batch.tokenizer
        )
    decoder.run(batch if mesh.rank == first else None, batch.requests)
    return mesh.all_gather_object(batch.outputs)[first][own]
