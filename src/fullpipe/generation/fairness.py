"""Count what each client holds or has used, so that a shared resource can be divided fairly. Imports no torch.

A client is a path, such as (address, user). Two clients are compared at the first level where their paths differ, so
the users of one address share that address's part, however many of them there are.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

Client = tuple[str, ...]

_NEGLIGIBLE = 0.5


class Usage:
    """An amount for each client, which also counts towards every prefix of the client's path."""

    def __init__(self, amounts: Iterable[tuple[Client, float]] = ()) -> None:
        self._amounts: dict[Client, float] = {}
        for client, amount in amounts:
            self.add(client, amount)

    @property
    def total(self) -> float:
        return self._amounts.get((), 0)

    def add(self, client: Client, amount: float) -> None:
        """A negative amount gives something back. A client that has nothing left is forgotten."""
        for prefix in ((), *_prefixes(client)):
            self._amounts[prefix] = self._amounts.get(prefix, 0) + amount
            if self._amounts[prefix] < _NEGLIGIBLE:
                del self._amounts[prefix]

    def decay(self, factor: float) -> None:
        scaled = ((prefix, amount * factor) for prefix, amount in self._amounts.items())
        self._amounts = {prefix: amount for prefix, amount in scaled if amount >= _NEGLIGIBLE}

    def by_level(self, client: Client) -> tuple[float, ...]:
        """The amount at each level of the path. As a sort key it puts the lightest client first."""
        return tuple(self._amounts.get(prefix, 0) for prefix in _prefixes(client))

    def compare(self, first: Client, second: Client) -> tuple[float, float]:
        """The amounts of two clients at the level where their paths part. Both are 0 for one and the same client."""
        for own, other in zip(_prefixes(first), _prefixes(second), strict=True):
            if own != other:
                return self._amounts.get(own, 0), self._amounts.get(other, 0)
        return 0, 0

    def fair_share(self, client: Client, capacity: float) -> float:
        """The client's part, if `capacity` is split evenly at each level between it and those that hold something."""
        for prefix in _prefixes(client):
            siblings = {other for other in self._amounts if other and other[:-1] == prefix[:-1]}
            capacity /= len(siblings | {prefix})
        return capacity


def lightest_client(clients: Sequence[Client], weight: Callable[[Client, int], tuple[float, ...]]) -> Client:
    """The lightest user of each address stands for that address. `weight` takes a client and a level of its path."""
    for level in reversed(range(len(clients[0]))):
        weights = {client: weight(client, level) for client in clients}
        by_parent: dict[Client, Client] = {}
        for client in sorted(weights, key=weights.__getitem__):
            by_parent.setdefault(client[:level], client)
        clients = list(by_parent.values())
    return clients[0]


@lru_cache(4096)
def _prefixes(client: Client) -> tuple[Client, ...]:
    return tuple(client[: level + 1] for level in range(len(client)))
