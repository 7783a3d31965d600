"""Named leases: a block that at most `limit` holders, anywhere, are inside at once."""

import asyncio
from collections.abc import Sequence
from types import TracebackType
from typing import Protocol, Self

from towpath.errors import InvalidInput, LeaseHeld, LeaseLost
from towpath.handler.calls import Scope
from towpath.handler.flow import Flow
from towpath.handler.lines import Place
from towpath.handler.port import Acquire, CoolDown, Port, Release
from towpath.handler.verdict import RELEASED
from towpath.model import checks
from towpath.model.checks import Duration
from towpath.runtime.blocking import ENTER_IT, Block, Unused, is_blocking, result_of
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

    def __init__(self, grantor: Grantor, name: str, limit: int, ttl: float) -> None:
        self._grantor = grantor
        self._inside = False
        self.name, self._limit = check_lease(name, limit)
        self._ttl = ttl
        self._token: int | None = None
        self._lost = False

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
        self._inside = True
        try:
            self._token = await self._grantor.acquire(self.name, self._limit, self._ttl)
        except BaseException:
            self._inside = False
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
            self._inside = False
        if self._lost and error is None:
            raise lost(self.name)


def check_lease(name: object, limit: object) -> tuple[str, int]:
    return checks.name("A lease's name", name), checks.integer("A lease's limit", limit, 1)


def lost(name: str) -> LeaseLost:
    return LeaseLost(f"The lease {name!r} was lost inside its block, so another may have held it.")


class RunGrantor(Scope):
    """Serves a Lease inside a job, whose run owns the grant."""

    def __init__(self, flow: Flow, others: Sequence[Port] = ()) -> None:
        self._flow = flow
        self._others = others  # the rest of its batch

    async def acquire(self, name: str, limit: int, ttl: float) -> int:
        flow = self._flow
        flow.unentered.pop(self, None)
        if flow.port.interruption == "lease_lost":  # as for a handler's other writes
            flow.close(RELEASED)
            raise LeaseLost(f"This run of job {flow.port.fence.job_id} no longer holds its lease.")
        flow.check()
        if sum(scope.lease == name for scope in list(flow.scopes)) >= limit:
            raise InvalidInput(
                f"This job is already inside the lease {name!r} as often as its limit of "
                f"{limit} allows, so it would be deferred for ever, waiting for itself."
            )
        self.lease = name
        flow.add_scope(self)
        try:
            token = await self._take(name, limit, ttl)
        except BaseException:
            flow.remove_scope(self)
            raise
        self.open()
        return token

    async def _take(self, name: str, limit: int, ttl: float) -> int:
        flow, others = self._flow, [port.fence for port in self._others]
        place = Place(flow, "lease", self._others)
        while not (token := await flow.request(Acquire(name, limit, ttl, others, place.asking()))):
            await place.wait([name])
        place.left([name])
        flow.has_moved_on = True
        return token

    def cool_down(self, token: int, duration: float) -> None:
        self._flow.port.send(CoolDown(token, duration))

    def is_lost(self, token: int) -> bool:
        return self._flow.port.has_lost_lease

    async def release(self, token: int) -> bool:
        flow = self._flow
        self.close()
        try:
            if flow.running:  # a step whose caller was cancelled may still be in its thread
                await flow.outlast(
                    lambda: not any(s.is_cut_off and self in s.around for s in flow.running)
                )
            return await flow.request(Release(token))
        finally:
            flow.remove_scope(self)


class QueueGrantor:
    """Serves one Lease outside any job."""

    def __init__(self, handle: Handle) -> None:
        self._core = handle
        self._task: asyncio.Task[object] | None = None
        self._cancelled = False
        self._unentered = Unused("queue.lease", ENTER_IT)

    async def acquire(self, name: str, limit: int, ttl: float) -> int:
        self._unentered.name = None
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
