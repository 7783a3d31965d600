"""Notices what a handler has written to a database and not yet committed.

A step or a checkpoint that is stored on its own would outlive a rollback of those writes, and the
job would then go on without them.
"""

import contextlib
import functools
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from towpath.runtime.blocking import is_blocking
from towpath.storage.transport import borrowed

_WRITE = re.compile(
    r"(\s|--[^\n]*\n|/\*.*?\*/)*+((INSERT|UPDATE|DELETE|MERGE|COPY|TRUNCATE|CREATE|ALTER|DROP)\b"
    r"|WITH\b.*\b(INSERT\s+INTO|DELETE\s+FROM|UPDATE\s+\S+\s+SET)\b"
    r"|SELECT\b.{0,200}\._?(enqueue|send_event|cancel_at_commit)\w*\()",
    re.IGNORECASE | re.DOTALL,
)
# The count may include earlier transactions of the session, so only its rise says anything.
_ROWS_WRITTEN = """
    SELECT CASE WHEN pg_current_xact_id_if_assigned() IS NOT NULL THEN concat(
        pg_current_xact_id_if_assigned(), ' ',
        (SELECT sum(n_tup_ins + n_tup_upd + n_tup_del) FROM pg_stat_xact_user_tables)) END
"""

Ledger = dict[int, Callable[[], bool]]  # by connection: whether its writes are still open

_ledger: ContextVar[Ledger | None] = ContextVar("towpath.writes", default=None)
_sessions: ContextVar[tuple["weakref.ref[Any]", ...]] = ContextVar("towpath.sessions", default=())
# A test's connection, and its savepoints so far. What is written there counts as committed, unless
# that is in a later savepoint.
_tests: ContextVar[tuple[Any, Any]] = ContextVar("towpath.test_connection", default=(None, None))
_is_in_job: Callable[[], object] = bool


def watch_libraries(is_in_job: Callable[[], object]) -> None:
    """Hooks into those that the application has imported."""
    global _is_in_job
    _is_in_job = is_in_job
    if "sqlalchemy.engine" in sys.modules:
        _watch_sqlalchemy("sqlalchemy.orm" in sys.modules)
    if "django.db.backends.signals" in sys.modules:
        _watch_django()


@contextlib.contextmanager
def ignoring_transaction_of(connection: Any) -> Iterator[None]:
    connection, savepoints = getattr(connection, "sync_connection", connection), None
    if borrowed.is_djangos(connection):
        savepoints = len(connection.savepoint_ids)
        _watch_connection(connection)
    elif not borrowed.is_bare(connection):
        savepoints = connection.get_nested_transaction()
    token = _tests.set((connection, savepoints))
    try:
        yield
    finally:
        _tests.reset(token)


def has_uncommitted() -> bool:
    """In the calling task or thread, since its run began."""
    ledger = _ledger.get()
    return bool(ledger and any(is_open() for is_open in ledger.values())) or bool(_unflushed())


class StepWrites:
    """Those of one step's function. `begin` and `end` are for the context that it runs in."""

    __slots__ = ("_before", "_connections", "_outer", "_own", "_unflushed")

    def __init__(self, arguments: Iterable[object]) -> None:
        self._connections = [each for each in arguments if borrowed.is_connection(each)]

    async def begin(self) -> None:
        self._before = []
        for each in self._connections:
            if borrowed.is_session(each):
                _note_session(each)
            self._before.append(await _written(each))
        self._unflushed = _unflushed()
        self._own: Ledger = {}
        self._outer = _ledger.get()
        _ledger.set(self._own)

    def end(self) -> None:
        _ledger.set({**(self._outer or {}), **self._own} if self._own else self._outer)

    async def are_uncommitted(self) -> bool:
        if not (self._own or self._connections or _sessions.get()):
            return False
        if any(is_open() for is_open in self._own.values()) or _unflushed() - self._unflushed:
            return True
        for each, before in zip(self._connections, self._before, strict=True):
            after = await _written(each)
            if after and after != before and not after.endswith(" 0"):
                return True
        return False


async def _written(connection: object) -> str | None:
    """A driver's own connection has no hooks, so its server is asked."""
    if borrowed.is_blocking_kind(connection) != is_blocking() or not borrowed.is_bare(connection):
        return None
    if connection is _tests.get()[0] or not borrowed.is_in_transaction(connection):
        return None
    written: str | None = await borrowed.fetcher(connection, "")(_ROWS_WRITTEN)
    return written


def _ledger_for(connection: object, statement: object) -> Ledger | None:
    """The ledger to note this statement in, unless it is no write or adds nothing."""
    ledger = _ledger.get()
    if ledger and (is_open := ledger.get(id(connection))) and is_open():
        return None
    if not (_is_in_job() and isinstance(statement, str) and _WRITE.match(statement)):
        return None
    if ledger is None:
        _ledger.set(ledger := {})
    return ledger


# SQLAlchemy


@functools.cache
def _watch_sqlalchemy(has_orm: bool) -> None:
    from sqlalchemy import Engine, event

    if not event.contains(Engine, "after_cursor_execute", _after_sqlalchemy_statement):
        event.listen(Engine, "after_cursor_execute", _after_sqlalchemy_statement)
    if has_orm:
        from sqlalchemy.orm import Session

        for name in ("after_begin", "after_attach"):
            event.listen(Session, name, _on_session)


def _after_sqlalchemy_statement(
    connection: Any, cursor: object, statement: str, *_: object
) -> None:
    if (ledger := _ledger_for(connection, statement)) is None:
        return
    transaction = connection.get_transaction()
    if connection is (test := _tests.get())[0]:
        transaction = connection.get_nested_transaction()
        transaction = None if transaction is test[1] else transaction
    if (
        transaction
        and getattr(connection.connection.dbapi_connection, "autocommit", False) is not True
    ):
        ledger[id(connection)] = lambda: transaction.is_active


def _on_session(session: Any, *_: object) -> None:
    if _is_in_job():
        _note_session(session)


def _note_session(session: Any) -> None:
    session = session() if callable(session) else session  # a scoped one is a factory
    session = getattr(session, "sync_session", session)
    known = [ref for ref in _sessions.get() if ref() is not None]
    if not any(ref() is session for ref in known):
        _sessions.set((*known, weakref.ref(session)))


def _unflushed() -> set[tuple[int, str]]:
    """The changes that sessions hold in memory, by object."""
    changes: set[tuple[int, str]] = set()
    for ref in _sessions.get():
        if (session := ref()) is not None:
            changes.update((id(each), "") for each in (*session.new, *session.deleted))
            for each in session.dirty:
                attributes = sys.modules["sqlalchemy"].inspect(each).attrs
                changed = [(a.key, a.history.added) for a in attributes if a.history.has_changes()]
                changes.update((id(each), f"{key} {[*map(id, new)]}") for key, new in changed)
    return changes


# Django


@functools.cache
def _watch_django() -> None:
    from django.db import connections
    from django.db.backends.signals import connection_created

    connection_created.connect(_watch_connection)
    if sys.modules["django.conf"].settings.configured:
        for each in connections.all(initialized_only=True):
            _watch_connection(each)


def _watch_connection(connection: Any, **_: object) -> None:
    if _around_django_statement not in connection.execute_wrappers:
        # First, since each block of `execute_wrapper` takes the last one off as it ends.
        connection.execute_wrappers.insert(0, _around_django_statement)


class _Commit:
    """Django calls it at the commit, and drops it at a rollback."""

    has_come = False

    def __call__(self) -> None:
        self.has_come = True


def _around_django_statement(
    execute: Callable[..., Any], sql: str, params: object, many: bool, context: dict[str, Any]
) -> Any:
    result, connection = execute(sql, params, many, context), context["connection"]
    if not connection.in_atomic_block or (ledger := _ledger_for(connection, sql)) is None:
        return result
    if connection is (test := _tests.get())[0]:
        if own := connection.savepoint_ids[test[1] :]:
            ledger[id(connection)] = lambda: own[0] in connection.savepoint_ids[test[1] :]
    else:
        connection.on_commit(commit := _Commit())
        pending = weakref.ref(commit)
        ledger[id(connection)] = lambda: (hook := pending()) is not None and not hook.has_come
    return result
