"""Keep a request that needs more than its client's share of the KV cache from starving. Imports no torch.

By shares alone, a stream of smaller requests would pass it for ever. So one waiting request at a time ages, by the
service that goes to later requests of other clients. Once it is overdue it preempts them, and they cannot preempt it
until it has made some more tokens. Service within its own address gives it no claim on any other address.
"""

from fullpipe.generation.fairness import Usage
from fullpipe.generation.sequence import RequestState

_PATIENCE = 4  # the others are served this many times as much as its own prefill would cost
_QUANTUM = 64  # tokens that it then gets to make


class Aging:
    def __init__(self, sequence: RequestState, chunk: int) -> None:
        self.sequence = sequence
        self._patience = _PATIENCE * (len(sequence.tokens) + chunk)
        self._next_try: float = self._patience
        self._goal = sequence.answered + _QUANTUM
        self._passed = Usage()

    @property
    def is_over(self) -> bool:
        return self.sequence.answered >= self._goal

    def pass_over(self, other: RequestState, cost: float) -> None:
        """Count service that another request got while this one waited."""
        if other.key > self.sequence.key and other.request.client != self.sequence.request.client:
            self._passed.add(other.request.client, cost)

    def take_try(self) -> bool:
        """Whether it may preempt others now. A try can fail after some preemptions, so tries are far apart."""
        if self._passed.total < self._next_try or self.sequence.drawing or self.sequence.awaits_mask:
            return False
        self._next_try = self._passed.total + self._patience
        return True

    def outranks(self, first: RequestState, second: RequestState) -> bool:
        """Whether `first` is this request, and is overdue as far as the client of `second` is concerned."""
        if first is not self.sequence or second is first or first.awaits_mask:
            return False
        own_side, _ = self._passed.compare(first.request.client, second.request.client)
        return self._passed.total - own_side >= self._patience
