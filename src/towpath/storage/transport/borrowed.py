"""Runs an operation on a caller's own connection, inside the caller's transaction.

Only text goes in and out, as bound parameters, so no driver's JSON codec touches a payload and no
percent sign or colon in one is read as SQL. No library is imported here that the caller has not.
"""

import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import psycopg
from psycopg.rows import tuple_row

from towpath.errors import InvalidInput
from towpath.runtime import blocking
from towpath.storage import failures
from towpath.storage.calls.operation import Operation, as_function

T = TypeVar("T")


class Runner(Protocol):
    def __call__(self, schema: str, operation: Operation[T]) -> Awaitable[T]: ...


class Fetcher(Protocol):
    def __call__(self, sql: str, *, replies: bool = True) -> Awaitable[Any]: ...


@dataclass(frozen=True, slots=True)
class _Call:
    sql: Callable[[str], str]  # given the driver's placeholder, where {} is the argument's number
    values: list[str | None]
    replies: bool = True


def _psycopg(connection: psycopg.Connection[Any], call: _Call) -> Any:
    # Not connection.cursor(), whose class decides what a placeholder looks like. Nothing is
    # prepared, since the caller may have chosen that class for the sake of a pooler.
    with psycopg.Cursor(connection, row_factory=tuple_row) as cursor:
        cursor.execute(call.sql("%s").encode(), call.values or None, prepare=False)
        return call.replies and cursor.fetchall()[0][0]


async def _psycopg_async(connection: psycopg.AsyncConnection[Any], call: _Call) -> Any:
    async with psycopg.AsyncCursor(connection, row_factory=tuple_row) as cursor:
        await cursor.execute(call.sql("%s").encode(), call.values or None, prepare=False)
        return call.replies and (await cursor.fetchall())[0][0]


def _psycopg2(connection: Any, call: _Call) -> Any:
    with connection.cursor(cursor_factory=sys.modules["psycopg2.extensions"].cursor) as cursor:
        cursor.execute(call.sql("%s"), call.values or None)
        return call.replies and cursor.fetchone()[0]


async def _asyncpg(connection: Any, call: _Call) -> Any:
    send = connection.fetchval if call.replies else connection.execute
    return await send(call.sql("${}"), *call.values)


def _sqlalchemy(connection: Any, call: _Call) -> Any:
    # Not on the driver's connection, where SQLAlchemy may not have begun its transaction yet.
    _require_postgresql(connection.dialect.name)
    if not call.replies:
        return connection.exec_driver_sql(call.sql(""), execution_options={"no_parameters": True})
    statement = sys.modules["sqlalchemy"].text(call.sql(":p{}"))
    return connection.scalar(statement, {f"p{at}": v for at, v in enumerate(call.values, 1)})


async def _sqlalchemy_async(connection: Any, call: _Call) -> Any:
    return await connection.run_sync(_sqlalchemy, call)


def _session(session: Any, call: _Call) -> Any:
    return _sqlalchemy(session.connection(), call)


async def _session_async(session: Any, call: _Call) -> Any:
    return await _sqlalchemy_async(await session.connection(), call)


def _django(connection: Any, call: _Call) -> Any:
    _require_postgresql(getattr(connection, "vendor", "another kind of service"))
    with connection.cursor() as cursor:
        cursor.execute(call.sql("%s"), call.values or None)
        return call.replies and cursor.fetchone()[0]


@dataclass(frozen=True)
class Relayed:
    """Django's connection, for async code that blocking code has called."""

    connection: object
    to_async: Callable[[Any], Any]  # makes a function run in the thread that has the connection


async def _relayed(relayed: Relayed, call: _Call) -> Any:
    return await relayed.to_async(_django)(relayed.connection, call)


def _our_own(transaction: Any, call: _Call) -> Any:
    return transaction.fetch(call.sql("${}"), call.values)


def _require_postgresql(vendor: str) -> None:
    if vendor != "postgresql":
        raise InvalidInput(
            f"connection leads to {vendor}, but a job can share a transaction only with the "
            "PostgreSQL database that holds the queue. Leave connection out."
        )


_Send = Callable[[Any, _Call], Any]

_BLOCKING: dict[str, _Send] = {
    "psycopg.Connection": _psycopg,
    "psycopg2.extensions.connection": _psycopg2,
    "sqlalchemy.engine.Connection": _sqlalchemy,
    "sqlalchemy.orm.Session": _session,
    "sqlalchemy.orm.scoped_session": _session,
    "django.db.backends.base.base.BaseDatabaseWrapper": _django,
    "django.utils.connection.ConnectionProxy": _django,
    "towpath.storage.transport.transaction.Transaction": _our_own,
}
_ASYNC: dict[str, _Send] = {
    "towpath.storage.transport.borrowed.Relayed": _relayed,
    "psycopg.AsyncConnection": _psycopg_async,
    "asyncpg.Connection": _asyncpg,  # which a pool's proxy also claims to be
    "sqlalchemy.ext.asyncio.AsyncConnection": _sqlalchemy_async,
    "sqlalchemy.ext.asyncio.AsyncSession": _session_async,
    "sqlalchemy.ext.asyncio.async_scoped_session": _session_async,
}
_EITHER: dict[str, Any] = {**_BLOCKING, **_ASYNC}
# What hands out connections, and how to get one from it.
_SOURCES = {
    "sqlalchemy.engine.Engine": "with engine.begin() as connection",
    "sqlalchemy.ext.asyncio.AsyncEngine": "async with engine.begin() as connection",
    "sqlalchemy.orm.sessionmaker": "with Session.begin() as session",
    "sqlalchemy.ext.asyncio.async_sessionmaker": "async with Session.begin() as session",
    "psycopg_pool.ConnectionPool": "with pool.connection() as connection",
    "psycopg_pool.AsyncConnectionPool": "async with pool.connection() as connection",
    "psycopg2.pool.AbstractConnectionPool": "connection = pool.getconn()",
    "asyncpg.Pool": "async with pool.acquire() as connection",
    "django.db.utils.ConnectionHandler": 'connections["default"]',
}


def _look_up(table: dict[str, T], connection: object) -> T | None:
    for path, entry in table.items():
        module, _, name = path.rpartition(".")
        kind = getattr(sys.modules.get(module), name, None)
        if isinstance(kind, type) and isinstance(connection, kind):
            return entry
    return None


def is_connection(value: object) -> bool:
    return type(value) not in _NOT_CONNECTIONS and bool(_look_up(_EITHER, value))


_NOT_CONNECTIONS = {int, str, float, bool, bytes, list, dict, tuple, type(None)}


def is_blocking_kind(connection: object) -> bool:
    return _look_up(_BLOCKING, connection) is not None


def is_session(connection: object) -> bool:
    return _look_up(_EITHER, connection) in (_session, _session_async)


def is_djangos(connection: object) -> bool:
    return _look_up(_EITHER, connection) in (_django, _relayed)


async def outermost(connection: Any) -> object:
    """A session's own connection, whose transaction outlasts the session's own."""
    if _look_up(_EITHER, connection) is None:
        raise _refusal(connection)
    if not is_session(connection):
        return connection
    session = connection() if callable(connection) else connection  # a scoped one is a factory
    if is_connection(session.bind):
        return session.bind
    return session.connection() if is_blocking_kind(session) else await session.connection()


def for_any_thread(connection: Any) -> object:
    return connection.connection if is_djangos(connection) else connection


def is_bare(connection: object) -> bool:
    """Whether it is a driver's own, with no library around it."""
    bare = (_psycopg, _psycopg_async, _psycopg2, _asyncpg)
    return _look_up(_EITHER, connection) in bare


def is_in_transaction(connection: Any) -> bool:
    """Whether it has a transaction open that can still commit. It sends nothing."""
    send = _look_up(_EITHER, connection)
    if send is _relayed:
        return True
    if send is _django:
        return connection.connection is not None and not connection.autocommit
    if send is _asyncpg:
        return bool(connection.is_in_transaction())
    if is_bare(connection):
        return bool(connection.info.transaction_status == psycopg.pq.TransactionStatus.INTRANS)
    if is_session(connection):
        session = connection() if callable(connection) else connection  # a scoped one is a factory
        connection = getattr(session, "sync_session", session).connection()
    connection = getattr(connection, "sync_connection", connection)
    return getattr(connection.connection.dbapi_connection, "autocommit", False) is not True


def check(connection: object) -> None:
    """Raises unless it can be used from here, in a thread if need be."""
    if not is_blocking_kind(connection):
        _sender(connection)


def _refusal(connection: object) -> InvalidInput:
    # By its type alone: the value may be a URL with a password in it.
    kind = type(connection)
    given = f"connection is of type {kind.__module__.partition('.')[0]}.{kind.__qualname__}"
    given = given.replace("builtins.", "")
    if _look_up(_BLOCKING, connection):
        return InvalidInput(
            f"{given}, which blocks, but this call is awaited. Go through `.sync` instead, as in "
            "queue.sync.enqueue(...), or pass an async connection."
        )
    if _look_up(_ASYNC, connection):
        return InvalidInput(
            f"{given}, which is async, but this call blocks. Leave out `.sync` and await the call, "
            "or pass a blocking connection."
        )
    if way := _look_up(_SOURCES, connection):
        return InvalidInput(
            f"{given}, which has no transaction of its own to join. Pass what your other writes "
            f"use, as from `{way}`."
        )
    return InvalidInput(
        f"{given}, which towpath cannot use. Pass a PostgreSQL connection of psycopg, psycopg2, "
        "asyncpg or Django, or a SQLAlchemy session or connection."
    )


def report_of(error: BaseException | None) -> tuple[str | None, str]:
    """The server's SQLSTATE and message. For SQLAlchemy and Django, they are in the cause."""
    while error is not None:
        if report := getattr(error, "diag", None):  # psycopg and psycopg2
            return report.sqlstate, report.message_primary or ""
        if hasattr(error, "sqlstate") and hasattr(error, "message"):  # asyncpg
            return error.sqlstate, error.message or ""
        error = error.__cause__
    return None, ""


def _sender(connection: object) -> Callable[[str, _Call], Awaitable[Any]]:
    blocks = blocking.is_blocking()
    through = _look_up(_BLOCKING if blocks else _ASYNC, connection)
    if through is None:
        raise _refusal(connection)

    async def send(schema: str, call: _Call) -> Any:
        try:
            if not blocks:
                return await through(connection, call)
            # Inside AsyncSession.run_sync or an ORM event, a "blocking" Session lets the event loop
            # run on this thread while it waits.
            return blocking.as_not_blocking(through, connection, call)
        except Exception as error:
            if ours := failures.of_ours(*report_of(error), schema):
                raise ours from error
            raise

    return send


def runner(connection: object) -> Runner:
    """Refuses a connection that it cannot use before anything is sent."""
    send = _sender(connection)

    async def run(schema: str, operation: Operation[T]) -> T:
        values = [None if value is None else value.decode() for value in operation.arguments]
        reply = await send(schema, _Call(partial(as_function, schema, operation), values))
        return operation.decode(reply.encode() if isinstance(reply, str) else reply)

    return run


def fetcher(connection: object, schema: str) -> Fetcher:
    """For statements of towpath's own that take no arguments."""
    send = _sender(connection)

    async def fetch(sql: str, *, replies: bool = True) -> Any:
        return await send(schema, _Call(lambda _: sql, [], replies))

    return fetch
