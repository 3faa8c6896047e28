"""Fair sharing of the API server's resources, such as its tokenizing threads, between clients."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from fullpipe.generation.fairness import Client, Usage

T = TypeVar("T")

_PER_ADDRESS, _IN_ALL = 2, 8  # the permits of an address and of all clients, as multiples of one client's


class FairSemaphore:
    """A semaphore that gives each client at most `permits` at once, so its slow jobs queue only behind each other.

    Threads share the GIL with the event loop, and the cores with the ranks. So after a job in a thread, the client's
    permit stays taken for `cooldown` times the CPU time that the job took.
    """

    def __init__(self, permits: int = 1, cooldown: float = 0) -> None:
        self._permits, self._cooldown = permits, cooldown
        self._running = Usage()
        self._waiting: dict[Client, deque[asyncio.Future[None]]] = {}  # the client that has waited longest is first
        self._threads = ThreadPoolExecutor(_IN_ALL * permits)

    def num_waiting(self, client: Client) -> int:
        return len(self._waiting.get(client, ()))

    @asynccontextmanager
    async def acquire(self, client: Client) -> AsyncIterator[None]:
        await self._wait_for_permit(client)
        try:
            yield
        finally:
            self._release(client)

    async def run_in_thread(self, client: Client, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function in a thread under a permit, held until it returns even if the caller is cancelled."""
        loop, seconds = asyncio.get_running_loop(), 0.0

        def timed() -> T:
            nonlocal seconds
            start = time.thread_time()
            try:
                return function(*arguments)
            finally:
                seconds = time.thread_time() - start

        def release(job: asyncio.Future[T]) -> None:
            job.exception()  # or asyncio would log one that a cancelled caller never read
            loop.call_later(self._cooldown * seconds, self._release, client)

        await self._wait_for_permit(client)
        job = loop.run_in_executor(self._threads, timed)
        job.add_done_callback(release)
        await asyncio.wait([job])
        return job.result()

    async def _wait_for_permit(self, client: Client) -> None:
        granted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(client, deque()).append(granted)
        self._grant()
        try:
            await asyncio.shield(granted)
        except asyncio.CancelledError:
            if granted.done():
                self._release(client)
            else:
                self._waiting[client].remove(granted)
                if not self._waiting[client]:
                    del self._waiting[client]
            raise

    def _release(self, client: Client) -> None:
        self._running.add(client, -1)
        self._grant()

    def _grant(self) -> None:
        """Hands out free permits, each to the waiting client that holds the fewest."""
        while self._running.total < _IN_ALL * self._permits:
            clients = list(filter(self._has_room, self._waiting))
            if not clients:
                return
            client = min(clients, key=self._running.by_level)
            queue = self._waiting.pop(client)
            queue.popleft().set_result(None)
            self._running.add(client, 1)
            if queue:
                self._waiting[client] = queue

    def _has_room(self, client: Client) -> bool:
        of_address, of_user = self._running.by_level(client)
        return of_address < _PER_ADDRESS * self._permits and of_user < self._permits
