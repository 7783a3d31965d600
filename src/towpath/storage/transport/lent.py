"""A queue's own calls, made inside a test's transaction that will be rolled back."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

from towpath.errors import InvalidInput
from towpath.runtime.blocking import run_blocking
from towpath.storage import failures
from towpath.storage.calls import testing
from towpath.storage.calls.operation import Operation
from towpath.storage.locate.settings import Settings
from towpath.storage.transport import borrowed
from towpath.storage.transport.database import Database

T = TypeVar("T")

_ABORTED = "25P02"


@dataclass(frozen=True)
class Enclosing:
    """The transaction that a framework has open around a call."""

    connection: object  # as the caller's thread or loop can use it
    is_test: bool  # it will never commit, so every call has to look there
    lend: Callable[[], AbstractContextManager[object]]  # gives it, and to handlers' threads too


Finder = Callable[[], Awaitable[Enclosing | None]]


async def call_in_test(connection: object, schema: str, operation: Operation[T]) -> T:
    made = await borrowed.runner(connection)(schema, testing.as_if_alone(schema, operation))
    return operation.decode(_reply_of(made, schema))


def _reply_of(made: testing.Alone, schema: str) -> bytes:
    if made.error:
        raise failures.from_reply(*made.error, schema)
    return (made.reply or "null").encode()


class LentDatabase(Database):
    """Its calls would each have committed. So when a handler's own rollback takes some of them
    along, it makes them again.
    """

    has_own_connections = False

    def __init__(self, settings: Settings, connection: object) -> None:
        """Make it on the loop that an async connection belongs to."""
        super().__init__(settings)
        self.prepared = True
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self._one_at_a_time = asyncio.Lock()
        self._series = f"calls{uuid.uuid4().hex[:8]}"
        self._made: list[Operation[Any]] = []

    async def open(self) -> bool:
        """Returns whether the connection has a transaction at all."""

        async def look() -> bool:
            isolation = await self._fetch("SELECT current_setting('transaction_isolation')")
            if not borrowed.is_in_transaction(self._connection):
                return False
            if isolation != "read committed":
                raise InvalidInput(f"Jobs can run only under read committed, not {isolation}.")
            await self._fetch("SAVEPOINT towpath_run", replies=False)
            return True

        return await self._on_connection(look())

    async def _reply(self, operation: Operation[Any], *_: Any, **__: Any) -> bytes:
        async with self._one_at_a_time:
            return await self._on_connection(self._make(operation))

    async def _on_connection(self, work: Coroutine[Any, Any, T]) -> T:
        if borrowed.is_blocking_kind(self._connection):
            return await asyncio.to_thread(run_blocking, work)
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def _make(self, operation: Operation[Any]) -> bytes:
        pending, reply = [operation], b""
        while pending:
            made = await self._try(pending[0])
            if made.standing is not None:
                # Not a lease, whose block has ended too, and whose token would be another.
                undone = [it for it in self._made[made.standing :] if "_lease_" not in it.name]
                del self._made[made.standing :]
                pending = undone + pending
                continue
            reply = _reply_of(made, self.settings.schema)
            self._made.append(done := pending.pop(0))
            if done.name.startswith("exchange"):
                await self._fetch("SAVEPOINT towpath_run", replies=False)
        return reply

    async def _try(self, operation: Operation[Any]) -> testing.Alone:
        schema, run = self.settings.schema, borrowed.runner(self._connection)
        call = testing.as_if_alone(schema, operation, self._series, len(self._made) + 1)
        try:
            return await run(schema, call)
        except Exception as error:
            if borrowed.report_of(error)[0] != _ABORTED:
                raise
        # A statement of the handler's has failed, which outside a test would end only that.
        await self._fetch("ROLLBACK TO towpath_run", replies=False)
        return await run(schema, call)

    async def _fetch(self, sql: str, *, replies: bool = True) -> Any:
        return await borrowed.fetcher(self._connection, self.settings.schema)(sql, replies=replies)
