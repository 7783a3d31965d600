"""Gives each run what Django gives each request: working connections, released afterwards."""

import contextlib
import pickle
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import django
from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
from django.apps import apps
from django.db import Error, connections, reset_queries
from django.db.backends.base.base import BaseDatabaseWrapper

from towpath.api.core import core_of
from towpath.api.queue import Queue
from towpath.handler.job import Job
from towpath.handler.registry import is_async
from towpath.integrations.django import sandbox, transactions
from towpath.runtime.platform import running_loop
from towpath.runtime.threads import thread_cleanups, thread_setups
from towpath.runtime.threads import unwrap as unwrap_ending


class Cleanup:
    """As hooks of the Queue, so that it serves towpath's own tasks as well as Django's."""

    def __init__(self, queue: Queue) -> None:
        self._handlers = core_of(queue).registry.handlers
        self._lock = threading.Lock()
        self._idle: set[BaseDatabaseWrapper] = set()  # kept open by CONN_MAX_AGE, between runs
        if _close_all not in thread_cleanups:
            thread_setups.append(transactions.adopt_lent)
            thread_cleanups.append(_close_all)
        queue.around_worker(self._around_worker)
        queue.around_run(self._around_async_run)
        queue.around_run(self._around_plain_run)

    async def _around_worker(self) -> AsyncIterator[None]:
        for type, handler in list(self._handlers.items()):
            if handler.executor and not isinstance(handler.function, _ForChild):
                self._handlers[type] = replace(handler, function=_ForChild(handler.function))
        try:
            yield
        finally:
            if self._idle:
                await sync_to_async(self._close_idle, thread_sensitive=False)()

    def _close_idle(self) -> None:
        """Their threads are about to end, and would leave them open."""
        with self._lock:
            while self._idle:
                (connection := self._idle.pop()).inc_thread_sharing()
                with contextlib.suppress(Error):
                    connection.close()
                connection.dec_thread_sharing()

    def _around_plain_run(self, job: Job) -> Iterator[None]:
        if running_loop():  # the handler is async, or runs in a child process
            yield
            return
        with self._lock:
            self._idle.difference_update(connections.all(initialized_only=True))
        not_ours = _before()
        try:
            yield
        finally:
            _after(not_ours, keep=True)
            with self._lock:
                self._idle.update(set(_in_use()) - not_ours)

    async def _around_async_run(self, job: Job) -> AsyncIterator[None]:
        if not self._handlers[job.type].is_async:
            yield
            return
        # A thread for this run's ORM calls, as under ASGI. All runs would otherwise queue up for
        # one thread, and share its connection.
        own_thread: Callable[[], contextlib.AbstractAsyncContextManager[object]]
        own_thread = ThreadSensitiveContext
        async with own_thread():
            not_ours = await sync_to_async(_before)()
            try:
                yield
            finally:
                await sync_to_async(_after)(not_ours, keep=False)


def _in_use() -> list[BaseDatabaseWrapper]:
    """This thread's."""
    return [each for each in connections.all(initialized_only=True) if each.connection is not None]


def _before() -> set[BaseDatabaseWrapper]:
    """Returns the connections to leave alone: a test that runs jobs may be in a transaction."""
    transactions.adopt_lent()
    reset_queries()  # which DEBUG would have grow with every job
    not_ours = {connection for connection in _in_use() if connection.in_atomic_block}
    for connection in set(_in_use()) - not_ours:
        # Whatever CONN_HEALTH_CHECKS says: one that died while idle must not cost an attempt.
        if not connection.is_usable():
            _discard(connection)
        else:
            connection.close_if_unusable_or_obsolete()
    return not_ours


def _after(not_ours: set[BaseDatabaseWrapper], *, keep: bool) -> None:
    transactions.adopt_lent()
    for connection in set(_in_use()) - not_ours:
        if connection.in_atomic_block or not keep:
            _discard(connection)
        else:
            with contextlib.suppress(Error):  # the job's work is done, and stays done
                connection.close_if_unusable_or_obsolete()


def _close_all() -> None:
    """A step's thread is about to end, and would keep its connections from the pool for good."""
    _after(set(transactions.lent.get()), keep=False)


def _discard(connection: BaseDatabaseWrapper) -> None:
    with contextlib.suppress(Error):
        connection.close()
    if connection.in_atomic_block:  # left open by the handler; Django would never reconnect it
        del connections[connection.alias]


@dataclass(frozen=True)
class _ForChild:
    """A handler for executor="process". A child has to set Django up before it can import it."""

    function: Callable[[Job], Any]

    def __call__(self, job: Job) -> Any:
        return self.function(job)

    @property
    def declaration(self) -> object:
        return getattr(self.function, "declaration", self.function)

    def __reduce__(self) -> tuple[Any, ...]:
        addresses = {alias: sandbox.address(alias) for alias in connections}
        return _load_in_child, (pickle.dumps(self.function), addresses)


def _load_in_child(pickled: bytes, addresses: dict[str, sandbox.Address]) -> Callable[[Job], Any]:
    # A child reads the settings afresh, and they name the real databases even in a test.
    for alias, address in addresses.items():
        connections.settings[alias].update(zip(sandbox.ADDRESS_KEYS, address, strict=True))
    if not apps.ready:
        django.setup()
    function = pickle.loads(pickled)

    def call(job: Job) -> Any:
        not_ours = _before()
        try:
            # async_to_sync brings the ORM's calls back to this thread, where they are cleaned up.
            if not is_async(function):
                return function(job)
            from towpath.worker.executors import calling

            return unwrap_ending(async_to_sync(calling.call_awaited)([job], lambda: function(job)))
        finally:
            _after(not_ours, keep=True)

    return call


def unwrap(function: Callable[[Job], Any]) -> Callable[[Job], Any]:
    """A handler's function as it was registered."""
    return function.function if isinstance(function, _ForChild) else function
