"""Named leases: a block that at most `limit` holders, anywhere, are inside at once."""

import asyncio
from collections.abc import Sequence
from types import TracebackType
from typing import Protocol, Self

from towpath.errors import InvalidInput, LeaseHeld, LeaseLost
from towpath.handler.run import Link, Run
from towpath.handler.verdict import Deferred
from towpath.model import checks
from towpath.model.checks import Duration
from towpath.runtime.blocking import Block, is_blocking, result_of
from towpath.storage.transport.grant import Grant
from towpath.storage.transport.handle import Handle


class Grantor(Protocol):
    """Where a Lease gets its grant: from the queue, or through a running job."""

    async def acquire(self, name: str, limit: int, ttl: float) -> int:
        """Returns the token, or raises."""

    def cool_down(self, token: int, duration: float) -> None: ...

    def is_lost(self, token: int) -> bool: ...

    async def release(self, token: int) -> bool:
        """Returns whether it was held to the end."""


class Lease(Block):
    """Use it with `async with`, or with `with` in blocking code.

    It is renewed while the block runs, and released on any exit. If it is lost, an async block is
    cancelled; blocking code can watch `lost`. Either way, leaving the block raises LeaseLost.
    """

    def __init__(
        self, grantor: Grantor, name: str, limit: int, ttl: float, blocks: "Blocks | None" = None
    ) -> None:
        self._grantor = grantor
        self._blocks = blocks or Blocks()
        self.name = checks.name("A lease's name", name)
        self._limit = checks.integer("A lease's limit", limit, 1)
        self._ttl = ttl
        self._token: int | None = None
        self._lost = False

    @property
    def _inside(self) -> bool:
        return self in self._blocks.open

    @property
    def token(self) -> int:
        """Rises with each grant. Pass it to a system that can refuse an older holder's writes."""
        if self._token is None:
            raise InvalidInput(f"The lease {self.name!r} is not held: enter it with `async with`.")
        return self._token

    @property
    def lost(self) -> bool:
        """Whether it could not be kept, so that another may hold it."""
        return self._grantor.is_lost(self.token) if self._inside else self._lost

    def cool_down(self, duration: Duration) -> None:
        """Nobody is granted this name for `duration` from now, as after a provider's 429."""
        seconds = checks.duration("cool_down's duration", duration)
        if not self._inside:
            raise InvalidInput("Call cool_down inside the lease's block, while it is held.")
        self._grantor.cool_down(self.token, seconds)

    async def __aenter__(self) -> Self:
        if self._inside:
            raise InvalidInput("This Lease is in use. Call lease() again for each block.")
        self._blocks.enter(self, self._limit)
        try:
            self._token = await self._grantor.acquire(self.name, self._limit, self._ttl)
        except BaseException:
            del self._blocks.open[self]
            raise
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self._lost = not await self._grantor.release(self.token)
        finally:
            del self._blocks.open[self]
        if self._lost and error is None:
            raise lost(self.name)


class Blocks:
    """The lease blocks that one run of a job is inside or entering, each with its task."""

    def __init__(self) -> None:
        self.open: dict[Lease, asyncio.Task[object] | None] = {}

    def enter(self, lease: Lease, limit: int) -> None:
        if sum(other.name == lease.name for other in list(self.open)) >= limit:
            raise InvalidInput(
                f"This job is already inside the lease {lease.name!r} as often as its limit of "
                f"{limit} allows, so it would be deferred for ever, waiting for itself."
            )
        self.open[lease] = None if is_blocking() else asyncio.current_task()


def lost(name: str) -> LeaseLost:
    return LeaseLost(f"The lease {name!r} was lost inside its block, so another may have held it.")


class RunGrantor:
    """Serves a Lease inside a job, whose run owns the grant."""

    def __init__(self, link: Link, others: Sequence[Link] = ()) -> None:
        self._ask = link.ask
        self._others = others  # the rest of its batch

    async def acquire(self, name: str, limit: int, ttl: float) -> int:
        try:
            return await self._ask(Run.acquire, name, limit, ttl)
        except Deferred:
            for link in self._others:
                await link.ask(Run.wait_for_lease, name, limit)
            raise

    def cool_down(self, token: int, duration: float) -> None:
        self._ask(Run.cool_down, token, duration)

    def is_lost(self, token: int) -> bool:
        return self._ask(Run.is_lost, token)

    async def release(self, token: int) -> bool:
        return await self._ask(Run.release, token)


class QueueGrantor:
    """Serves one Lease outside any job."""

    def __init__(self, handle: Handle) -> None:
        self._core = handle
        self._task: asyncio.Task[object] | None = None
        self._cancelled = False

    async def acquire(self, name: str, limit: int, ttl: float) -> int:
        loop = None if is_blocking() else asyncio.get_running_loop()

        def on_lost() -> None:
            if loop and not loop.is_closed():
                loop.call_soon_threadsafe(self._interrupt)

        self._name, self._cancelled = name, False
        self._grant = Grant(self._core.database, name, ttl, on_lost)
        reply = await self._grant.acquire(limit, None)
        if reply.token is None:
            state = f"cooling down for {reply.cooling_for:.1f} s" if reply.cooling_for else "held"
            raise LeaseHeld(f"The lease {name!r} is {state}. Try again later.")
        if self._grant.lost:
            await result_of(self._grant.release())
            raise lost(name)
        self._task = asyncio.current_task() if loop else None
        return reply.token

    def cool_down(self, token: int, duration: float) -> None:
        self._grant.cool_down(duration)

    def is_lost(self, token: int) -> bool:
        return self._grant.lost

    async def release(self, token: int) -> bool:
        task, self._task = self._task, None
        await result_of(self._grant.release())
        # The cancellation was ours, unless someone else has asked for one too.
        if task and self._cancelled and task.uncancel() == 0:
            raise lost(self._name) from None
        return not self._grant.lost

    def _interrupt(self) -> None:
        if self._task:
            self._cancelled = self._task.cancel()
