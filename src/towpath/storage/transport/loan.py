"""A connection that a lone caller uses on its own thread or loop.

Passing a call to the reactor and back costs as much as a quick statement does. So the caller makes
a first try by itself, and knows only how to succeed at once. If the reply is slow or is an error,
or the caller is cancelled, the reactor finishes that same try, with its deadlines and its retries.

That makes one enqueue at a time 1.57 times as fast (`scripts/benchmark enqueue`).
"""

import asyncio
import os
from typing import Any, Generic, TypeVar

from towpath.runtime.blocking import is_blocking
from towpath.runtime.platform import Lock
from towpath.runtime.reactor import Reactor, wait_for
from towpath.storage.transport.connection import Connection, is_readable
from towpath.storage.transport.pool import Pool

Call = TypeVar("Call")

_PATIENCE = 0.025  # seconds; after that long, the cost of passing a call on no longer shows


class Loan(Generic[Call]):
    """`take`, `fetch` and `recall` are for any thread or loop. All else is for the reactor."""

    def __init__(self, reactor: Reactor, pool: Pool) -> None:
        self._reactor = reactor
        self._pool = pool
        self._lock = Lock()
        self._connection: Connection | None = None
        self._is_recalled = False
        self._is_attended = False  # its borrower is in `fetch`, or about to be
        self._changed = asyncio.Event()
        self.call: Call | None = None  # the one that has begun, and has not had its reply

    def take(self, call: Call) -> bool:
        """Returns False if it is in use, is over, or its connection has died while idle."""
        with self._lock:
            if self._is_recalled or self.call is not None:
                return False
            if not (self._connection and self._connection.is_quiet()):
                return False
            self.call, self._is_attended = call, True
            return True

    async def fetch(self, sql: bytes, arguments: tuple[bytes | None, ...]) -> bytes | None:
        """For whoever has taken it. None means that the call is the reactor's to finish."""
        reply = None
        try:
            with self._lock:
                if not (self._connection and self._connection.begin(sql, arguments)):
                    return None
                # A descriptor of its own, since the reactor may close the connection's meanwhile.
                descriptor = os.dup(self._connection.fileno())
            try:
                await _until_readable(descriptor)
            finally:
                os.close(descriptor)
            with self._lock:
                if self._connection and (reply := self._connection.collect()):
                    self.call = None
                return reply
        except OSError:  # no descriptors are left
            return None
        finally:
            self._is_attended = False
            if not reply or self._is_recalled:
                self._is_recalled = True
                self._reactor.soon(self._changed.set)

    def recall(self) -> None:
        if not self._is_recalled:
            self._is_recalled = True
            self._reactor.soon(self._changed.set)

    async def run(self) -> Connection | None:
        """Lasts until it is recalled. Returns the connection if `call` is still to be finished."""
        if self._is_recalled or not (connection := await self._pool.lend(self._return_if_idle)):
            return None
        connection.lend()
        self._connection = connection
        try:
            await self._changed.wait()
            self._changed.clear()
            if self._is_attended:  # but its loop may be blocked, even by the call that is waiting
                await wait_for(self._changed, _PATIENCE)
        except asyncio.CancelledError:
            if held := self._end():
                held.close()
            raise
        with self._lock:
            self._return_if_idle()
            return self._end()

    def _return_if_idle(self) -> None:
        with self._lock:
            self.recall()
            if self.call is None and (connection := self._end()):
                self._pool.give_back(connection)

    def _end(self) -> Connection | None:
        with self._lock:
            connection, self._connection = self._connection, None
        if connection:
            connection.take_back()
        return connection


async def _until_readable(descriptor: int) -> None:
    if is_blocking():
        is_readable(descriptor, _PATIENCE)
        return
    loop = asyncio.get_running_loop()
    over: asyncio.Future[Any] = loop.create_future()

    def wake() -> None:
        if not over.done():
            over.set_result(None)

    timer = loop.call_later(_PATIENCE, wake)
    loop.add_reader(descriptor, wake)
    try:
        await over
    finally:
        timer.cancel()
        loop.remove_reader(descriptor)
