"""Connections that are made when needed and kept for the next call.

psycopg_pool reconnects in the background, so a wrong password or a dead server would reach the
caller only as a timeout. Here the caller connects, and gets the cause at once.
"""

import asyncio
import copy
from collections.abc import Awaitable, Callable

from towpath.runtime.clock import monotonic
from towpath.runtime.reactor import wait_for
from towpath.storage.failures import NoRoom, NotSent
from towpath.storage.transport.connection import Connection
from towpath.storage.transport.deadline import Deadline

REFUSAL_LASTS = 5  # seconds for which a server that had no room is not asked again


class Pool:
    """first: when connections are scarce it is served first, and lends only the last one."""

    def __init__(
        self,
        pools: "Pools",
        connect: Callable[[float], Awaitable[Connection]],
        size: int,
        first: bool = False,
    ) -> None:
        self.connect = connect
        self.first = first
        self.idle: list[Connection] = []
        self._pools = pools
        self._size = size
        self._permits = asyncio.Semaphore(size)
        pools.members.append(self)

    def is_full(self) -> bool:
        self._pools.recall_loan()
        return self._permits.locked()

    async def take(self, timeout: float) -> Connection:
        deadline = Deadline(timeout)
        if self._permits.locked() or not self.has_idle():
            self._pools.recall_loan()
        await self._permit(timeout)
        try:
            return await self._pools.find(self, deadline)
        except BaseException:
            self._permits.release()
            raise

    async def lend(self, recall: Callable[[], None]) -> Connection | None:
        """An idle connection that nobody is waiting for, to keep until `recall` is called."""
        if self.is_full() or not self._pools.has_room():
            return None
        if not (self.has_idle() and self.idle[-1].can_be_lent()):
            return None
        connection = await self.take(0)
        self._pools.recall = recall
        return connection

    def give_back(self, connection: Connection) -> None:
        self._pools.put_back(self, connection)
        self._permits.release()

    def close_idle(self) -> None:
        while self.idle:
            self.idle.pop().close()

    def has_idle(self) -> bool:
        while self.idle and self.idle[-1].closed.is_set():
            self.idle.pop()
        return bool(self.idle)

    async def _permit(self, timeout: float) -> None:
        if not self._permits.locked():
            await self._permits.acquire()
            return
        try:
            async with asyncio.timeout(timeout):
                await self._permits.acquire()
        except TimeoutError:
            raise NotSent(
                f"Nothing was sent: all {self._size} connections were busy for {timeout:.3g} "
                "seconds. The database is slow or out of reach, or pool_size is too small."
            ) from None


class Pools:
    """A queue's pools. When the server has room for no more, they share what they have."""

    def __init__(self) -> None:
        self.members: list[Pool] = []
        self.recall: Callable[[], None] | None = None  # asks for the connection that is on loan
        self._busy = 0  # connections that are in use or being made
        self._refusal = NoRoom()
        self._refused_until = 0.0
        self._line: list[asyncio.Event] = []

    def has_room(self) -> bool:
        """Whether a call that finds no idle connection can be expected to get a new one."""
        return not self._line and monotonic() >= self._refused_until

    def recall_loan(self) -> None:
        recall, self.recall = self.recall, None
        if recall:
            recall()

    async def find(self, pool: Pool, deadline: Deadline) -> Connection:
        if pool.has_idle() and (pool.first or not self._line):
            return self._use(pool)
        while True:
            if monotonic() >= self._refused_until or not self._count():
                try:
                    return await self._connect(pool, deadline.left())
                except NoRoom as refusal:
                    self._refusal, self._refused_until = refusal, monotonic() + REFUSAL_LASTS
            if connection := await self._wait_in_line(pool, deadline):
                return connection

    def put_back(self, pool: Pool, connection: Connection) -> None:
        self._busy -= 1
        if connection.closed.is_set():
            self._refused_until = 0  # which makes room
        else:
            pool.idle.append(connection)
        self._wake()

    def close_idle(self) -> None:
        self.recall_loan()
        for pool in self.members:
            pool.close_idle()
        self._refused_until = 0
        self._wake()

    def _use(self, owner: Pool) -> Connection:
        self._busy += 1
        return owner.idle.pop()

    async def _connect(self, pool: Pool, timeout: float) -> Connection:
        self._busy += 1
        try:
            return await pool.connect(timeout)
        except BaseException:
            self._busy -= 1
            self._wake()
            raise

    async def _wait_in_line(self, pool: Pool, deadline: Deadline) -> Connection | None:
        """None once the server may be asked again."""
        self.recall_loan()
        turn = asyncio.Event()
        self._line.insert(0 if pool.first else len(self._line), turn)
        try:
            while True:
                if self._line[0] is turn and (lender := self._lender(pool)):
                    return self._use(lender)
                if not self._count() or deadline.is_near():
                    raise copy.copy(self._refusal)
                if (lasts := self._refused_until - monotonic()) <= 0:
                    return None
                turn.clear()
                await wait_for(turn, min(lasts, deadline.left()))
        finally:
            self._line.remove(turn)
            self._wake()

    def _lender(self, borrower: Pool) -> Pool | None:
        for pool in (borrower, *self.members):
            if pool.has_idle() and (pool is borrower or not pool.first or self._count() == 1):
                return pool
        return None

    def _count(self) -> int:
        return self._busy + sum(len(pool.idle) for pool in self.members if pool.has_idle())

    def _wake(self) -> None:
        for turn in self._line:
            turn.set()
