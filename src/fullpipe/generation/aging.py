"""Keep a request that needs more than its client's share of the KV cache from starving. Imports no torch.

By shares alone, a stream of smaller requests would pass it for ever. So one waiting request at a time ages, by the
service that goes to later requests of other clients. Once it is overdue it preempts them, and they cannot preempt it
until it has made some more tokens. Service within its own address gives it no claim on any other address.
"""

from fullpipe.generation.fairness import Usage
from fullpipe.generation.request_state import RequestState

_PATIENCE = 4  # the others are served this many times as much as its own prefill would cost
_QUANTUM = 64  # tokens that it then gets to make


class StarvationGuard:
    def __init__(self, sequence: RequestState, chunk: int) -> None:
        self.state = sequence
        self._patience = _PATIENCE * (len(sequence.tokens) + chunk)
        self._next_attempt: float = self._patience
        self._output_goal = sequence.num_output_tokens + _QUANTUM
        self._service_missed = Usage()

    @property
    def is_done(self) -> bool:
        return self.state.num_output_tokens >= self._output_goal

    def record_service(self, other: RequestState, cost: float) -> None:
        """Count service that another request got while this one waited."""
        if other.key > self.state.key and other.request.client != self.state.request.client:
            self._service_missed.add(other.request.client, cost)

    def claim_attempt(self) -> bool:
        """Whether it may preempt others now. A try can fail after some preemptions, so tries are far apart."""
        if self._service_missed.total < self._next_attempt or self.state.awaits_token or self.state.awaits_mask:
            return False
        self._next_attempt = self._service_missed.total + self._patience
        return True

    def has_priority(self, first: RequestState, second: RequestState) -> bool:
        """Whether `first` is this request, and is overdue as far as the client of `second` is concerned."""
        if first is not self.state or second is first or first.awaits_mask:
            return False
        own_side, _ = self._service_missed.compare(first.request.client, second.request.client)
        return self._service_missed.total - own_side >= self._patience
