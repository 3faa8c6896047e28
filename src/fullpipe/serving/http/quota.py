"""Decide which requests the server takes on, so that its memory is bounded and no client crowds out another."""

from typing import Generic, Protocol, TypeVar

from fullpipe.generation.fairness import Client, Usage
from fullpipe.serving.protocol.errors import ApiError

MAX_OVERCOMMIT = 2


class Holder(Protocol):
    client: Client


H = TypeVar("H", bound=Holder)


class Quota(Generic[H]):
    """So much of something, such as places in the queue, which a lone client may have all of.

    What a client holds cannot be taken back without failing its requests. So once the capacity is used up, other
    clients may overdraw it, each up to its fair share or for one request. At `MAX_OVERCOMMIT` times the capacity that ends
    too, and the newest requests of a client that holds more are evicted.
    """

    def __init__(self, capacity: int, what: str) -> None:
        self._capacity, self._resource_name = capacity, what
        self._usage = Usage()
        self._held: dict[H, int] = {}  # the oldest first

    @property
    def total(self) -> int:
        return int(self._usage.total)

    def full_error(self) -> ApiError:
        message = (
            f"this client's share of the server's {self._capacity} {self._resource_name} is in use; try again soon."
        )
        return ApiError(429, message, code="queue_full")

    def find_victims(self, client: Client, amount: int) -> list[H]:
        """The holders to evict so that the client can take `amount`, mostly none. Raises if it cannot have that."""
        if amount > self._capacity:
            message = f"that asks for {amount} {self._resource_name}, and the most is {self._capacity}; ask for fewer at once."
            raise ApiError(400, message, code="invalid_value")
        if not amount or self.total + amount <= self._capacity:
            return []
        own = self._usage.by_level(client)[-1]
        if own and own + amount > self._usage.fair_share(client, self._capacity):
            raise self.full_error()
        victims: list[H] = []
        if self.total + amount <= MAX_OVERCOMMIT * self._capacity:
            return victims
        held = dict(reversed(self._held.items()))
        usage = Usage((holder.client, count) for holder, count in held.items())
        while usage.total + amount > MAX_OVERCOMMIT * self._capacity:
            sides = {holder: usage.compare(holder.client, client) for holder in held}
            heavier = [holder for holder, (theirs, own) in sides.items() if theirs > own + amount]
            if not heavier:
                raise self.full_error()
            victims.append(max(heavier, key=lambda holder: usage.by_level(holder.client)))
            usage.add(victims[-1].client, -held.pop(victims[-1]))
        return victims

    def acquire(self, holder: H, amount: int) -> None:
        if amount:
            self._held[holder] = amount
            self._usage.add(holder.client, amount)

    def release(self, holder: H, amount: int | None = None) -> None:
        """Give back so much of what the holder has, or all of it."""
        if held := self._held.get(holder):
            amount = held if amount is None else amount
            self._usage.add(holder.client, -amount)
            self._held[holder] -= amount
            if not self._held[holder]:
                del self._held[holder]
