"""Sends calls of one kind that overlap as one statement, so that they share a commit.

No call waits for others to arrive: a batch is whatever came during the previous round trip.
"""

import copy
import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from towpath.errors import InvalidInput
from towpath.runtime.blocking import promise, result_of
from towpath.runtime.clock import monotonic
from towpath.runtime.platform import Lock, can_wait_on_sockets, new_future, on_reactor
from towpath.runtime.reactor import closed
from towpath.storage import sealing
from towpath.storage.calls.operation import Operation, as_procedure
from towpath.storage.failures import Contended, NotSent
from towpath.storage.transport.connection import Connection
from towpath.storage.transport.database import Database
from towpath.storage.transport.deadline import Deadline
from towpath.storage.transport.loan import Loan

Item = TypeVar("Item")
Reply = TypeVar("Reply")

_MOST_ITEMS = 1000
_MOST_BYTES = 4 * 1024 * 1024
_LOCK_PATIENCE = 0.05


class Receiver(Protocol):
    """The part of a Future that is needed here. A whole one costs more to make."""

    def set_result(self, reply: Any, /) -> None: ...

    def set_exception(self, error: BaseException, /) -> None: ...


class _Nobody:
    def set_result(self, reply: Any, /) -> None:
        pass

    def set_exception(self, error: BaseException, /) -> None:
        pass


_NOBODY = _Nobody()


class _Entry(NamedTuple):
    item: Any
    size: int
    receiver: Receiver
    deadline: Deadline
    begin: Callable[[], bool] = lambda: True  # returns False if the caller has been cancelled


class Coalescer(Generic[Item, Reply]):
    """Its public methods are for any thread or loop.

    Args:
        build: Makes one operation of many items. Its reply has a part for each, in order.
        lends: After a call that went alone, the next caller borrows a connection (loan.py).
        may_wait: An item can wait for a lock that another transaction holds. A batch then gives up
            soon, and each of its items is sent on its own, so that one does not hold up the rest.
    """

    def __init__(
        self,
        database: Database,
        build: Callable[[list[Item]], Operation[list[Reply]]],
        *,
        lends: bool = False,
        may_wait: bool = False,
    ) -> None:
        self._database = database
        self._build = build
        self._lends = lends
        self._patience = _LOCK_PATIENCE if may_wait else math.inf
        self._lock = Lock()
        self._waiting: deque[_Entry] = deque()
        self._in_flight: list[_Entry] = []
        self._riders: list[tuple[Item, int]] = []
        self._riders_due = math.inf
        self._is_sending = False
        self._sender: Future[None] | None = None
        self._loan: Loan[_Entry] | None = None

    async def call(self, item: Item, size: int = 0) -> Reply:
        """If the caller is cancelled before its batch is sent, the item is left out."""
        database, loan = self._database, self._loan
        future: Future[Reply] = new_future()
        deadline = Deadline(database.settings.timeout)
        entry = _Entry(item, size, future, deadline, future.set_running_or_notify_cancel)
        if loan and database.prepared and can_wait_on_sockets() and not on_reactor():
            operation = sealing.seal(database.settings.cipher, self._build([item]))
            within = min(self._patience, deadline.for_locks())
            statement = as_procedure(database.settings.schema, operation, within)
            if loan.take(entry):
                reply = await loan.fetch(statement, operation.arguments)
                return operation.decode(reply)[0] if reply else await result_of(future)
        self._add(entry)
        return await result_of(future)

    def submit(self, item: Item, size: int = 0) -> Future[Reply]:
        """The item is sent even if its caller is cancelled."""
        future: Future[Reply] = promise()
        self.send(item, size, future)
        return future

    def send(self, item: Item, size: int, receiver: Receiver) -> None:
        self._add(_Entry(item, size, receiver, Deadline(self._database.settings.timeout)))

    def send_along(self, item: Item, size: int, within: float) -> None:
        """With the next batch, or else after `within` seconds. Nothing says if it gets lost."""
        due, reactor = monotonic() + within, self._database.reactor
        with self._lock:
            self._riders.append((item, size))
            is_sooner, self._riders_due = due < self._riders_due, min(due, self._riders_due)
        if is_sooner and self._database.has_own_connections:
            reactor.soon(reactor.loop.call_later, within, self._send_riders, due)

    async def flush(self) -> None:
        """Sends the items that wait for company, and returns once nothing is in flight."""
        if self._riders:
            self._add()
        if self._sender:
            await result_of(self._sender)

    def _send_riders(self, due: float) -> None:
        with self._lock:
            self._riders_due = math.inf if self._riders_due == due else self._riders_due
        if self._riders:
            self._add()

    def _add(self, *entries: _Entry) -> None:
        with self._lock:
            if self._riders:
                riders, self._riders = self._riders, []
                deadline = Deadline(self._database.settings.timeout)
                self._waiting += [_Entry(item, size, _NOBODY, deadline) for item, size in riders]
            self._waiting += entries
            was_sending, self._is_sending = self._is_sending, True
            if self._loan:
                self._loan.recall()
        if not was_sending:
            self._sender = sender = self._database.reactor.submit(self._send_all())
            sender.add_done_callback(self._abandon)

    def _take(self) -> list[_Entry]:
        batch: list[_Entry] = []
        size = 0
        while self._waiting and len(batch) < _MOST_ITEMS and size < _MOST_BYTES:
            if (entry := self._waiting.popleft()).begin():
                batch.append(entry)
                size += entry.size
        return batch

    async def _send_all(self) -> None:
        was_alone = False
        while True:
            with self._lock:
                self._in_flight = self._take()
                if not (self._in_flight or (was_alone and self._lends)):
                    self._is_sending = False
                    return
                if not self._in_flight:
                    self._loan = Loan(self._database.reactor, self._database.shared)
            begun = await self._lend(self._loan) if self._loan else None
            was_alone = len(self._in_flight) == 1
            await self._deliver(self._in_flight, self._patience, begun)

    async def _lend(self, loan: Loan[_Entry]) -> Connection | None:
        """If the borrower leaves its call unfinished, puts that in flight and returns the
        connection on which it was begun.
        """
        try:
            return await loan.run()
        finally:
            self._loan = None
            if entry := loan.call:
                if not entry.begin():  # it was sent all the same
                    entry = entry._replace(receiver=promise())
                self._in_flight = [entry]

    async def _deliver(
        self, batch: list[_Entry], patience: float, begun: Connection | None = None
    ) -> None:
        """Removes each entry from `batch` once its receiver has been served."""
        count = len(batch)
        while part := batch[:count]:
            deadline = replace(part[0].deadline, lock_patience=patience)
            try:
                operation = self._build([entry.item for entry in part])
                replies = await self._database.execute(operation, timeout=deadline, begun=begun)
            except Exception as error:
                begun = None
                stored_nothing = isinstance(error, Contended | NotSent)
                if isinstance(error, InvalidInput) and len(part) > 1:
                    count = len(part) // 2  # split the batch in two, to find the invalid item
                    continue
                if stored_nothing and patience < math.inf:
                    for entry in part:
                        self._deliver_alone(entry)
                else:
                    if stored_nothing and deadline.is_near():  # later callers have time left
                        part = [entry for entry in part if entry.deadline.is_near()]
                    _fail(part, error)
            else:
                for entry, reply in zip(part, replies, strict=True):
                    entry.receiver.set_result(reply)
            del batch[: len(part)]
            count *= 2

    def _deliver_alone(self, entry: _Entry) -> None:
        left = [entry]
        sent = self._database.reactor.submit(self._deliver(left, math.inf))
        sent.add_done_callback(lambda _: _fail(left, closed()))

    def _abandon(self, sender: Future[None]) -> None:
        """The sender fails only if the reactor stops."""
        if error := sender.exception():
            with self._lock:
                left, self._in_flight, self._is_sending = self._in_flight, [], False
                while self._waiting:
                    left += self._take()
            _fail(left, error)


def _fail(entries: list[_Entry], error: BaseException) -> None:
    for entry in entries:
        # Each caller gets its own copy, and so a traceback of its own.
        entry.receiver.set_exception(copy.copy(error) if len(entries) > 1 else error)


def coalescer_for(
    database: Database, build: Callable[[list[Item]], Operation[list[Reply]]]
) -> Coalescer[Item, Reply]:
    """The one that all callers of `build` share on this database."""
    if build not in database.coalescers:  # setdefault, since two threads may get here at once
        database.coalescers.setdefault(build, Coalescer(database, build))
    found: Coalescer[Item, Reply] = database.coalescers[build]
    return found
