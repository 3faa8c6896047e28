"""The quotas on admitted requests, which bound the server's memory and keep one client from crowding out another."""

from typing import Generic, Protocol, TypeVar

from fullpipe.generation.fairness import Client, Usage
from fullpipe.serving.protocol.errors import ApiError

MAX_OVERCOMMIT = 2


class Holder(Protocol):
    client: Client


H = TypeVar("H", bound=Holder)


class Quota(Generic[H]):
    """A limited amount of one resource, such as places in the queue. A lone client may have all of it.

    What a client holds cannot be taken back without failing its requests. So once the capacity is used up, other
    clients may overcommit it, each up to its fair share or for one request. At `MAX_OVERCOMMIT` times the capacity
    that ends too, and the newest requests of a client that holds more are evicted.
    """

    def __init__(self, capacity: int, unit: str) -> None:
        self._capacity, self._unit = capacity, unit
        self._usage = Usage()
        self._held: dict[H, int] = {}  # the oldest first

    @property
    def total(self) -> int:
        return int(self._usage.total)

    def full_error(self) -> ApiError:
        message = f"this client's share of the server's {self._capacity} {self._unit} is in use; try again soon."
        return ApiError(429, message, code="queue_full")

    def find_victims(self, client: Client, amount: int) -> list[H]:
        """Returns the holders to evict for the client to have `amount`, usually none, or raises ApiError."""
        if amount > self._capacity:
            message = f"that asks for {amount} {self._unit}, and the most is {self._capacity}; ask for fewer at once."
            raise ApiError(400, message, code="invalid_value")
        if not amount or self.total + amount <= self._capacity:
            return []
        mine = self._usage.by_level(client)[-1]
        if mine and mine + amount > self._usage.fair_share(client, self._capacity):
            raise self.full_error()
        if self.total + amount <= MAX_OVERCOMMIT * self._capacity:
            return []
        victims: list[H] = []
        held = dict(reversed(self._held.items()))
        usage = Usage((holder.client, count) for holder, count in held.items())
        while usage.total + amount > MAX_OVERCOMMIT * self._capacity:
            sides = {holder: usage.compare(holder.client, client) for holder in held}
            heavier = [holder for holder, (other, mine) in sides.items() if other > mine + amount]
            if not heavier:
                raise self.full_error()
            victims.append(max(heavier, key=lambda holder: usage.by_level(holder.client)))
            usage.add(victims[-1].client, -held.pop(victims[-1]))
        return victims

    def acquire(self, holder: H, amount: int) -> None:
        """Records that `holder` has `amount`, for which `find_victims` has made room."""
        if amount:
            self._held[holder] = amount
            self._usage.add(holder.client, amount)

    def release(self, holder: H, amount: int | None = None) -> None:
        """Gives back `amount` of what the holder has, or all of it."""
        if held := self._held.get(holder):
            amount = held if amount is None else amount
            self._usage.add(holder.client, -amount)
            self._held[holder] -= amount
            if not self._held[holder]:
                del self._held[holder]
