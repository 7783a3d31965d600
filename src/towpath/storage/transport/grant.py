"""One holding of a named lease: acquired, renewed and released on the reactor."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from towpath.errors import TowpathError
from towpath.runtime.blocking import promise, result_of
from towpath.runtime.clock import monotonic
from towpath.runtime.reactor import wait_for
from towpath.runtime.reporting import log
from towpath.storage.calls import work
from towpath.storage.calls.operation import Operation
from towpath.storage.calls.wire import Acquired, Fence
from towpath.storage.transport.database import Database

T = TypeVar("T")


class Grant:
    """Its public methods are for any thread or loop."""

    def __init__(
        self, database: Database, name: str, ttl: float, on_lost: Callable[[], object] | None
    ) -> None:
        """With no `on_lost`, nothing rests on the lease, so its troubles get no warning."""
        self._level = logging.WARNING if on_lost else logging.DEBUG
        self._database = database
        self._name = name
        self._ttl = ttl
        self._on_lost = on_lost
        self._wake = asyncio.Event()
        self._cool_downs: list[float] = []
        self._releasing = False
        self._released: Future[None] = promise()
        self.lost = False

    async def acquire(
        self, limit: int, fence: Fence | None, others: Sequence[Fence] = (), turn: str = "waiting"
    ) -> Acquired:
        acquire = work.acquire_lease(self._name, limit, self._ttl, fence, others, turn)
        acquired: Future[Acquired] = promise()

        def finish(holding: Future[None]) -> None:
            if not acquired.done():
                acquired.set_exception(holding.exception())
            self._released.set_result(None)

        self._database.reactor.submit(self._hold(acquire, acquired)).add_done_callback(finish)
        try:
            return await result_of(acquired)
        except BaseException:
            self.release()  # a caller that was cancelled may still be granted it
            raise

    def cool_down(self, duration: float) -> None:
        self._cool_downs.append(monotonic() + duration)
        self._database.reactor.soon(self._wake.set)

    def release(self) -> Future[None]:
        self._releasing = True
        self._database.reactor.soon(self._wake.set)
        return self._released

    async def _hold(self, acquire: Operation[Acquired], acquired: Future[Acquired]) -> None:
        await self._database.prepare()
        asked_at = monotonic()
        reply = await self._database.execute(acquire, timeout=10)
        acquired.set_result(reply)
        if reply.token is None:
            return
        try:
            await self._keep(reply.token, asked_at)
        except asyncio.CancelledError:
            self._lose()  # the queue was closed under it
            raise
        try:
            await self._send_cool_downs()
            release = work.release_lease(self._name, reply.token)
            if not await self._send(release):
                self.lost = True
        except TowpathError as error:
            log.log(self._level, "The lease %r is left to expire. %s", self._name, error)

    async def _keep(self, token: int, renewed_at: float) -> None:
        lapse = self._lapse_timer(renewed_at)
        due_at = renewed_at + self._ttl / 3
        try:
            while not self._releasing:
                await wait_for(self._wake, due_at - monotonic())
                self._wake.clear()
                if self._releasing:
                    break
                sent_at = monotonic()
                try:
                    await self._send_cool_downs()
                    renew = work.renew_lease(self._name, token, self._ttl)
                    owned = await self._send(renew)
                except TowpathError:
                    due_at = monotonic() + min(self._ttl / 10, 1)
                    continue
                lapse.cancel()
                lapse, due_at = self._lapse_timer(sent_at), sent_at + self._ttl / 3
                if not owned:
                    self._lose()
        finally:
            lapse.cancel()

    async def _send_cool_downs(self) -> None:
        while self._cool_downs:
            remaining = max(self._cool_downs[0] - monotonic(), 0)
            cool_down = work.cool_down(self._name, remaining)
            await self._send(cool_down)
            del self._cool_downs[0]

    def _lapse_timer(self, renewed_at: float) -> asyncio.TimerHandle:
        # A little early, so that the holder has stopped by the time another can be granted it.
        lapses_at = renewed_at + self._ttl - min(self._ttl / 10, 1)
        return self._database.reactor.loop.call_later(lapses_at - monotonic(), self._lose)

    async def _send(self, operation: Operation[T]) -> T:
        timeout = min(max(self._ttl / 3, 3), 10)
        return await self._database.execute(operation, timeout=timeout)

    def _lose(self) -> None:
        if not self.lost:
            self.lost = True
            log.log(self._level, "The lease %r was lost before its block had ended", self._name)
            if self._on_lost:
                self._on_lost()
