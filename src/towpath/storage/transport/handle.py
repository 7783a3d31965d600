"""A Database that opens on first use, and afresh after a close, a fork or a change of settings."""

import contextlib
import os
from collections.abc import AsyncIterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from towpath.errors import ConfigurationError, JobNotFound
from towpath.model import checks
from towpath.model.keys import JobKey, JobRef, no_job_with
from towpath.model.records import Enqueued
from towpath.runtime.blocking import result_of
from towpath.runtime.platform import Lock
from towpath.storage import sealing
from towpath.storage.calls import produce, read
from towpath.storage.calls.operation import Operation
from towpath.storage.calls.waiting import Seen
from towpath.storage.calls.wire import JobSpec
from towpath.storage.locate.settings import Address, Settings, Target
from towpath.storage.transport import borrowed, migrate
from towpath.storage.transport.coalescer import Coalescer
from towpath.storage.transport.database import Database
from towpath.storage.transport.lent import Enclosing, Finder, LentDatabase, call_in_test
from towpath.storage.transport.waiters import Waiters

T = TypeVar("T")

_LARGEST_SHARED_PAYLOAD = 64 * 1024


class _Opened:
    def __init__(self, settings: Settings) -> None:
        self.database = Database(settings)
        # A job with a dedup key can wait for another's open transaction, so those go apart.
        self.enqueues = Coalescer(self.database, produce.enqueue, lends=True)
        self.keyed_enqueues = Coalescer(self.database, produce.enqueue, lends=True, may_wait=True)
        self.waiters = Waiters(self.database)
        _in_use.add(self)

    def stop(self) -> Future[None]:
        _in_use.discard(self)
        return self.database.stop()


# A child shares its parent's sockets and selectors. Closing them, even by garbage collection, would
# break the parent's, so only the process that opened them takes them out of here.
_in_use: set[_Opened] = set()


@dataclass(slots=True)
class _InProcess:
    lock: Any = field(default_factory=Lock)
    opened: _Opened | None = None


class Handle:
    def __init__(self, settings: Settings) -> None:
        self.target = Target(settings)
        self._by_pid: dict[int, _InProcess] = {}
        self._caller_migrates = False
        self.find_enclosing: Finder | None = None  # a framework's
        self.lent: LentDatabase | None = None
        self.test_connection: object = None  # the one that `eager` was given

    @property
    def _here(self) -> _InProcess:
        """By the process's id, since uWSGI forks without running Python's hooks."""
        pid = os.getpid()
        if (here := self._by_pid.get(pid)) is None:
            here = self._by_pid.setdefault(pid, _InProcess())
            self._by_pid = {pid: here}  # an ancestor's id can come round again
        return here

    @property
    def settings(self) -> Settings:
        return self.target.resolve()

    @property
    def database(self) -> Database:
        return self.lent or self._opened().database

    def configure(self, address: Address) -> None:
        opened = self._here.opened
        known = (self.target.configured.get("address"), self.settings.address)
        if opened and opened.database.prepared and address not in known:
            raise ConfigurationError(
                "This queue is already using a database. Call configure() before its first "
                "use, or close() it first."
            )
        self.target.configured = {"address": address}

    def close_idle(self) -> None:
        if opened := self._here.opened:
            opened.database.reactor.soon(opened.database.close_idle)

    async def enclosing(self) -> Enclosing | None:
        return await self.find_enclosing() if self.find_enclosing else None

    async def application_transaction(self) -> object:
        """The connection on which a framework has a transaction open that is not a test's."""
        found = await self.enclosing()
        return found.connection if found and not found.is_test else None

    async def joined(self, connection: object) -> object:
        """For a call that joins a transaction: the connection that it was given, or else one that
        a framework or a test has a transaction open on.
        """
        if connection is None and self.find_enclosing and (found := await self.find_enclosing()):
            return found.connection
        return self.test_connection if connection is None and not self.lent else connection

    @contextlib.asynccontextmanager
    async def lending(self, connection: object) -> AsyncIterator[None]:
        """Makes all of the queue's own calls in that connection's transaction, if it has one."""
        await self._prepare_for_caller()
        database = LentDatabase(self.settings, connection)
        try:
            self.lent = database if await database.open() else None
            yield
        finally:
            self.lent = None
            await result_of(database.stop())

    async def call(self, operation: Operation[T], connection: object = None) -> T:
        """In a transaction of its own, or else in the one that `connection` has open."""
        if connection is not None:
            run = borrowed.runner(connection)
            await self._prepare_for_caller()
            return await run(self.settings.schema, self.through_cipher(operation))
        if self.test_connection is not None and not self.lent:
            await self._prepare_for_caller()
            return await call_in_test(
                self.test_connection, self.settings.schema, self.through_cipher(operation)
            )
        if self.lent or not (found := await self.enclosing()):
            return await self.database.call(operation)
        if found.is_test:
            return await call_in_test(
                found.connection, self.settings.schema, self.through_cipher(operation)
            )
        try:
            return await self.database.call(operation)
        except JobNotFound as error:
            raise JobNotFound(
                f"{error} If the transaction around this call has enqueued it, make the call "
                "after the commit."
            ) from None

    def through_cipher(self, operation: Operation[T]) -> Operation[T]:
        return sealing.through(self.settings.cipher, operation)

    async def _prepare_for_caller(self) -> None:
        # A caller that has migrated may not have committed yet, and would then wait for itself.
        if self.settings.migrate and not self._caller_migrates and not self.database.prepared:
            await result_of(self.database.reactor.submit(self.database.prepare()))

    async def enqueue(self, specs: list[JobSpec], connection: object) -> list[Enqueued]:
        if connection is None and len(specs) == 1 and _can_share(specs[0]) and not self.lent:
            opened, (spec,) = self._opened(), specs
            shared = opened.keyed_enqueues if "dedup_key" in spec.options else opened.enqueues
            return [await shared.call(spec, len(spec.payload))]
        return await self.call(produce.enqueue(specs), connection)

    async def wait(
        self, job_id: int, timeout: float, seen: Seen | None = None, at_once: bool = True
    ) -> bytes:
        """As `Waiters.add`."""
        return await result_of(self._opened().waiters.add(job_id, timeout, seen, at_once))

    async def find(self, job: JobRef, connection: object = None) -> int | None:
        """Its id. A key is looked up in the transaction that may have enqueued its job."""
        if not isinstance(job, JobKey):
            return checks.job_id(job)
        connection = await self.application_transaction() if connection is None else connection
        return await self.call(read.job_with_key(job), connection)

    async def id_of(self, job: JobRef, connection: object = None) -> int:
        if (id := await self.find(job, connection)) is None:
            assert isinstance(job, JobKey)
            raise no_job_with(job)
        return id

    async def migrate(self, connection: object = None) -> bool:
        if connection is None:
            database = self.database
            return await result_of(database.reactor.submit(database.migrate()))
        schema = self.settings.schema
        fetch = borrowed.fetcher(connection, schema)
        changed = await migrate.migrate_within(fetch, schema, self.settings.timeout)
        self._caller_migrates = True
        return changed

    async def close(self) -> None:
        here = self._here
        with here.lock:
            opened, here.opened = here.opened, None
        if opened:
            await result_of(opened.stop())

    def __del__(self) -> None:
        if opened := self._here.opened:
            opened.stop()

    def _opened(self) -> _Opened:
        settings, here = self.settings, self._here
        with here.lock:
            used = here.opened.database.settings if here.opened else settings
            if here.opened and used is not settings and used != settings:
                here.opened.stop()
                here.opened = None
            if here.opened is None:
                here.opened = _Opened(settings)
            return here.opened


def _can_share(spec: JobSpec) -> bool:
    return len(spec.payload) <= _LARGEST_SHARED_PAYLOAD and "dependencies" not in spec.options
