"""Lets a queue's calls join the `atomic()` block around them, as those of Django's own tasks do."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial

from asgiref.sync import AsyncToSync, sync_to_async
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from towpath.integrations.django import sandbox
from towpath.runtime.blocking import is_blocking
from towpath.storage.transport import borrowed
from towpath.storage.transport.lent import Enclosing

# The connections of a test that is draining its jobs, which their handlers use in any thread.
lent: ContextVar[tuple[BaseDatabaseWrapper, ...]] = ContextVar("towpath.lent", default=())


async def find(alias: str) -> Enclosing | None:
    if is_blocking():
        return _find_here(alias, is_awaited=False)
    # Async code is inside a block only if blocking code has called it, whose thread has the block.
    if getattr(AsyncToSync.executors, "current", None):
        return await sync_to_async(_find_here)(alias, is_awaited=True)
    return None


def _find_here(alias: str, is_awaited: bool) -> Enclosing | None:
    inside = [each for each in connections.all(initialized_only=True) if each.in_atomic_block]
    own = next((each for each in inside if each.alias == alias), None)
    if own is None or own.vendor != "postgresql" or sandbox.refusal(alias):
        return None
    return Enclosing(
        borrowed.Relayed(own, sync_to_async) if is_awaited else own,
        sandbox.is_test_database(alias),
        partial(_lend, own, tuple(inside)),
    )


@contextlib.contextmanager
def _lend(own: BaseDatabaseWrapper, shared: tuple[BaseDatabaseWrapper, ...]) -> Iterator[object]:
    token = lent.set(shared)
    for each in shared:
        each.inc_thread_sharing()
    try:
        yield own
    finally:
        for each in shared:
            each.dec_thread_sharing()
        lent.reset(token)


def adopt_lent() -> None:
    """In a thread that runs some of a handler, before and after that."""
    for each in lent.get():
        connections[each.alias] = each
        each.needs_rollback = False  # the queue itself rolls back a statement that has failed
