"""Count what each client holds or has used, so that a shared resource can be divided fairly. Imports no torch.

A client is a path, such as (address, user). Two clients are compared at the first level where their paths differ, so
the users of one address share that address's part, however many of them there are.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

Client = tuple[str, ...]

_NEGLIGIBLE = 0.5


class Usage:
    """How much of a resource each client uses. An amount also counts towards each prefix of the client's path."""

    def __init__(self, amounts: Iterable[tuple[Client, float]] = ()) -> None:
        self._amounts: dict[Client, float] = {}
        for client, amount in amounts:
            self.add(client, amount)

    @property
    def total(self) -> float:
        return self._amounts.get((), 0)

    def add(self, client: Client, amount: float) -> None:
        """Adds to a client's usage, or subtracts if `amount` is negative. A client with nothing left is forgotten."""
        for prefix in ((), *_prefixes(client)):
            self._amounts[prefix] = self._amounts.get(prefix, 0) + amount
            if self._amounts[prefix] < _NEGLIGIBLE:
                del self._amounts[prefix]

    def decay(self, factor: float) -> None:
        scaled = ((prefix, amount * factor) for prefix, amount in self._amounts.items())
        self._amounts = {prefix: amount for prefix, amount in scaled if amount >= _NEGLIGIBLE}

    def by_level(self, client: Client) -> tuple[float, ...]:
        """Returns the usage at each level of the client's path. As a sort key it puts the lightest client first."""
        return tuple(self._amounts.get(prefix, 0) for prefix in _prefixes(client))

    def compare(self, first: Client, second: Client) -> tuple[float, float]:
        """Returns two clients' usage at the first level where their paths differ, or (0, 0) if they are equal."""
        for of_first, of_second in zip(_prefixes(first), _prefixes(second), strict=True):
            if of_first != of_second:
                return self._amounts.get(of_first, 0), self._amounts.get(of_second, 0)
        return 0, 0

    def fair_share(self, client: Client, capacity: float) -> float:
        """Returns the client's share if `capacity` is split evenly, level by level, among it and the active clients."""
        for prefix in _prefixes(client):
            siblings = {other for other in self._amounts if other and other[:-1] == prefix[:-1]}
            capacity /= len(siblings | {prefix})
        return capacity


def lightest_client(clients: Sequence[Client], weight: Callable[[Client, int], tuple[float, ...]]) -> Client:
    """Returns the client with the least `weight(client, level)`: first within each address, then among addresses."""
    for level in reversed(range(len(clients[0]))):
        weights = {client: weight(client, level) for client in clients}
        by_parent: dict[Client, Client] = {}
        for client in sorted(weights, key=weights.__getitem__):
            by_parent.setdefault(client[:level], client)
        clients = list(by_parent.values())
    return clients[0]


@lru_cache(4096)
def _prefixes(client: Client) -> tuple[Client, ...]:
    """Returns the prefixes of a client's path: (address,), and then (address, user)."""
    return tuple(client[: level + 1] for level in range(len(client)))
