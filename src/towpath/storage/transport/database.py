"""Runs operations on towpath's own connections."""

import asyncio
import contextlib
import math
import random
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

from towpath.errors import ConfigurationError, SchemaError, TowpathError
from towpath.runtime.blocking import result_of
from towpath.runtime.clock import monotonic
from towpath.runtime.reactor import Reactor
from towpath.storage import sealing
from towpath.storage.calls.operation import Operation, as_procedure
from towpath.storage.failures import (
    ConnectionLost,
    Contended,
    NoPassword,
    NotSent,
    ReadOnly,
    Unreachable,
)
from towpath.storage.locate.location import EMBEDDED, Location
from towpath.storage.locate.secrecy import HidingFrames
from towpath.storage.locate.settings import Settings
from towpath.storage.transport import migrate
from towpath.storage.transport.connection import Connection
from towpath.storage.transport.deadline import GRACE, Deadline, transfer_time
from towpath.storage.transport.pool import Pool, Pools

T = TypeVar("T")

_SHORTEST_CONNECT = 2


class Database:
    """`call` and `stop` are for any thread or loop. All else is for the reactor."""

    has_own_connections = True  # so a call may be made at any time, as by a timer

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.reactor = Reactor()
        self.prepared = False
        self.locked_out = False  # a login was refused, and nothing has worked since
        self._preparing: asyncio.Task[None] | None = None
        self._has_seen_schema = False
        self._migrating = False
        self._migrated_at = 0.0
        self._location: Location | None = None
        self._last_connect = 0.0  # how long it took
        self.coalescers: dict[object, Any] = {}  # see coalescer.py
        self._pools = Pools()
        self.shared = Pool(self._pools, self._connect_within, settings.pool_size)
        self._spare = Pool(self._pools, self._connect_within, 1)

    async def call(self, operation: Operation[T], *, urgent: bool = False) -> T:
        deadline, cipher = Deadline(self.settings.timeout), self.settings.cipher
        operation = sealing.seal(cipher, operation)
        reply = self.reactor.submit(self._reply(operation, deadline, urgent=urgent))
        # Decoded by the caller, so that a large page does not hold up the reactor.
        return sealing.decode(cipher, operation, await result_of(reply))

    def stop(self) -> Future[None]:
        self.reactor.soon(self.close_idle)
        return self.reactor.stop()

    async def execute(
        self,
        operation: Operation[T],
        pool: Pool | None = None,
        timeout: float | Deadline | None = None,
        *,
        urgent: bool = False,
        begun: Connection | None = None,
    ) -> T:
        """Makes the call in a transaction of its own.

        Args:
            timeout: By default the queue's, for the whole call. Background work gives a number of
                seconds instead, which each step of the call may take.
            urgent: Like background work, it does not queue behind callers who fill the shared pool.
            begun: A connection of the shared pool, on which a borrower has sent this very call.
        """
        if not isinstance(timeout, Deadline):
            timeout = Deadline(timeout or self.settings.timeout, per_step=bool(timeout))
        operation = sealing.seal(cipher := self.settings.cipher, operation)
        reply = await self._reply(operation, timeout, pool, urgent, begun)
        return sealing.decode(cipher, operation, reply)

    @contextlib.contextmanager
    def own_pool(self, *, first: bool = False) -> Iterator[Pool]:
        """A connection for one purpose alone, which no other traffic can keep busy."""
        pool = Pool(self._pools, self.connect, 1, first)
        try:
            yield pool
        finally:
            pool.close_idle()
            self._pools.members.remove(pool)

    def close_idle(self) -> None:
        self._pools.close_idle()

    # Connecting

    async def connect(self, timeout: float) -> Connection:
        """Takes longer than `timeout` where that could never be enough for this server."""
        return await self._connect_within(max(timeout, _SHORTEST_CONNECT, 2 * self._last_connect))

    async def _connect_within(self, timeout: float) -> Connection:
        settings = self.settings
        if self._location is None and not callable(settings.address.url):
            # With no deadline, since this may have the embedded server to make.
            self._location = await asyncio.to_thread(settings.locate)
        deadline = Deadline(timeout)
        try:
            location = await self._login(deadline)
            with HidingFrames():
                opened = await Connection.open(
                    location, settings.schema, deadline.left(), settings.role
                )
        except (ConfigurationError, NoPassword):
            self.locked_out = True
            raise
        except Unreachable:
            self.locked_out = False  # an outage, for all that can be told
            if self._location and self._location.embedded:
                self._location = None  # looking for it again restarts it
            raise
        self._last_connect = monotonic() - deadline.began
        return opened

    async def _login(self, deadline: Deadline) -> Location:
        """What the application gives as a function is asked for each connection: tokens expire."""
        location = self._location
        if location and not callable(self.settings.address.url) and not self.settings.password:
            return location
        asking = asyncio.ensure_future(asyncio.to_thread(self._ask, location))
        try:
            await asyncio.wait([asking], timeout=deadline.for_reply())
            if not asking.done():
                raise Unreachable("The function for the database's password gave none in time.")
        finally:
            asking.cancel()
        return asking.result()

    def _ask(self, known: Location | None) -> Location:
        settings = self.settings
        location = None if callable(settings.address.url) else known
        try:
            self._location = location = location or settings.locate()
            if settings.password is None:
                return location
            with HidingFrames():
                return location.with_password(settings.password())
        except TowpathError:
            raise
        except (Exception, SystemExit) as error:
            if not (known or location):
                raise  # it has never worked, so this is a mistake in the settings
            raise NoPassword(
                f"The function for the database's password raised {error!r}."
            ) from error

    # The schema

    async def migrate(self, *, is_asked: bool = True) -> bool:
        deadline = Deadline(self.settings.timeout)
        changed = await self._use(
            self.shared, deadline, lambda each: self._migrate(each, deadline, is_asked), True
        )
        self.prepared = self._has_seen_schema = True
        return changed

    async def prepare(self, deadline: Deadline | None = None) -> None:
        """Checks or migrates the schema, once. Callers that arrive together share one attempt."""
        if self.prepared:
            return
        if self._preparing is None or self._preparing.done():
            self._preparing = self.reactor.spawn(self._prepare())
            self._preparing.add_done_callback(lambda task: task.cancelled() or task.exception())
        preparing = self._preparing
        if deadline and not deadline.per_step:
            await asyncio.wait([preparing], timeout=deadline.for_reply() + GRACE)
            is_starting_server = self._location is None and self.settings.address.url in (
                None,
                EMBEDDED,
            )
            if not (preparing.done() or self._migrating or is_starting_server):
                raise NotSent(
                    f"Nothing was sent: the database gave no answer in {deadline.timeout:.3g} "
                    "seconds."
                )
        await asyncio.shield(preparing)

    async def _prepare(self) -> None:
        # A schema that has vanished is probably being restored, and a new one would be in the way.
        is_embedded = self._location is not None and self._location.embedded
        if self.settings.migrate and (is_embedded or not self._has_seen_schema):
            await self.migrate(is_asked=False)
            return
        deadline, schema = Deadline(self.settings.timeout), self.settings.schema
        await self._use(
            self.shared,
            deadline,
            lambda connection: migrate.verify(connection, schema, deadline.for_reply()),
            True,
        )
        self.prepared = self._has_seen_schema = True

    async def _migrate(self, connection: Connection, deadline: Deadline, is_asked: bool) -> bool:
        if not await migrate.is_behind(connection, self.settings.schema, deadline.for_reply()):
            return False
        self._migrating = True
        try:
            schema, timeout = self.settings.schema, self.settings.timeout
            changed = await migrate.migrate(connection, schema, timeout, is_asked=is_asked)
        finally:
            self._migrating = False
        self._migrated_at = monotonic()
        return changed

    # Calling

    async def _reply(
        self,
        operation: Operation[T],
        deadline: Deadline,
        pool: Pool | None = None,
        urgent: bool = False,
        begun: Connection | None = None,
    ) -> bytes:
        if not begun:
            await self.prepare(deadline)
        if self._migrated_at > deadline.began:  # that wait is not counted
            deadline = replace(deadline, began=self._migrated_at)
        if more := transfer_time(operation.arguments):
            deadline = replace(deadline, timeout=deadline.timeout + more)

        async def send(connection: Connection) -> bytes | None:
            schema = self.settings.schema
            statement = as_procedure(schema, operation, deadline.for_locks())
            try:
                if not connection.is_checked:
                    await migrate.check_copy(connection, schema, deadline.for_reply())
                return await connection.fetch(
                    statement, operation.arguments, timeout=deadline.for_reply()
                )
            except SchemaError:
                await migrate.refuse_newer(connection, schema, deadline.for_reply())
                raise

        if pool is None:
            cannot_queue = urgent or deadline.per_step
            pool = self._spare if cannot_queue and self.shared.is_full() else self.shared
        try:
            reply = await self._use(pool, deadline, send, operation.repeatable, begun)
        except SchemaError:
            self.prepared = False
            raise
        self.locked_out = False
        return reply or b"null"

    async def _use(
        self,
        pool: Pool,
        deadline: Deadline,
        action: Callable[[Connection], Awaitable[T]],
        repeatable: bool,
        begun: Connection | None = None,
    ) -> T:
        """Tries again only where the first try surely changed nothing, or a second does no harm."""
        reconnected = False
        while True:
            connection, begun = begun or await pool.take(deadline.for_step()), None
            try:
                return await action(connection)
            except Contended:
                if deadline.is_near() or deadline.lock_patience < math.inf:
                    raise
            except (ConnectionLost, ReadOnly) as error:
                self.close_idle()  # they lead to the same server
                safe = repeatable or isinstance(error, ReadOnly)
                if reconnected or not safe or deadline.is_near():
                    raise
                reconnected = True
            finally:
                pool.give_back(connection)
            await asyncio.sleep(random.uniform(0, 0.05))
