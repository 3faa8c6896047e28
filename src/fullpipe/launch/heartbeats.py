"""Heartbeats and failures of torchrun's ranks, exchanged through torchrun's store, which outlives any rank."""

import json
import os
import time
import uuid
from dataclasses import asdict
from datetime import timedelta
from typing import Any

from fullpipe.launch.failure import Failure
from fullpipe.launch.watchdog import DEFAULT_TIMEOUT, Heartbeat

_CALL_SECONDS = 10
_POLL_SECONDS = 0.05


def connect_to_store(seconds: float = _CALL_SECONDS) -> Any:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    return TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=seconds))


class HeartbeatStore:
    """One attempt's keys in torchrun's store. Creating it is collective. Calls raise RuntimeError if it is gone."""

    def __init__(self, rank: int, size: int) -> None:
        from torch.distributed import PrefixStore  # type: ignore[attr-defined]

        self.rank, self.size = rank, size
        store = connect_to_store()
        self._prefix = f"fullpipe/{_agree_on_attempt(store, rank, size)}"
        self._store = PrefixStore(self._prefix, store)

    def group_store(self) -> Any:
        """Returns a store for a new process group, which has no addresses of an earlier attempt in it."""
        from torch.distributed import PrefixStore  # type: ignore[attr-defined]

        count = self._store.add(f"groups/{self.rank}", 1)
        # A client serves one call at a time, so the group's long waits need their own.
        return PrefixStore(f"{self._prefix}/group/{count}", connect_to_store(DEFAULT_TIMEOUT))

    def post(self, heartbeat: Heartbeat) -> None:
        self._store.set(f"status/{self.rank}", json.dumps(asdict(heartbeat)))

    def read_all(self) -> dict[int, Heartbeat]:
        keys = {rank: f"status/{rank}" for rank in range(self.size)}
        if not self._store.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if self._store.check([key])}
        values = self._store.multi_get(list(keys.values()))
        return {rank: Heartbeat(**json.loads(value)) for rank, value in zip(keys, values, strict=True)}

    def failure(self) -> Failure | None:
        return Failure(**json.loads(self._store.get("failure"))) if self._store.check(["failure"]) else None

    def record_failure(self, failure: Failure) -> Failure:
        """Records `failure` unless another rank has recorded one, and returns the one that came first."""
        return Failure(**json.loads(self._store.compare_set("failure", "", json.dumps(asdict(failure)))))

    def claim_reporting(self) -> bool:
        """Returns True for only the first caller on each node, since each node has its own log."""
        return self._store.add(f"speakers/{os.environ.get('GROUP_RANK')}", 1) == 1


def _agree_on_attempt(store: Any, rank: int, size: int) -> str:
    """Returns a name for this attempt that all ranks share. Collective.

    The store keeps its keys over restarts, and nodes count restarts differently. So each rank asks under a fresh name
    and rank 0 answers with its own, and nothing left over passes for an answer.
    """
    token, deadline = uuid.uuid4().hex, time.monotonic() + DEFAULT_TIMEOUT
    if rank:
        store.set(f"fullpipe/ask/{rank}", token)
    missing = set(range(1, size))
    while time.monotonic() < deadline:
        if rank and store.check([f"fullpipe/answer/{token}"]):
            attempt: str = store.get(f"fullpipe/answer/{token}").decode()
            store.set(f"fullpipe/{attempt}/joined/{rank}", "")
            return attempt
        if not rank:
            missing = {peer for peer in missing if not store.check([f"fullpipe/{token}/joined/{peer}"])}
            if not missing:
                return token
            for key in (f"fullpipe/ask/{peer}" for peer in missing):
                if store.check([key]):
                    store.set(f"fullpipe/answer/{store.get(key).decode()}", token)
        time.sleep(_POLL_SECONDS)
    raise TimeoutError(f"rank {0 if rank else min(missing)} did not start within {DEFAULT_TIMEOUT:g} s")
