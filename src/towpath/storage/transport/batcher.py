"""Sends single enqueues that are waiting anyway as one statement, and so one commit."""

import asyncio
import copy
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

from towpath.errors import InvalidInput
from towpath.model.records import Enqueued
from towpath.runtime.blocking import promise, result_of
from towpath.runtime.platform import Lock, can_wait_on_sockets, new_future, on_reactor
from towpath.runtime.reactor import closed
from towpath.storage.calls import produce
from towpath.storage.calls.operation import as_procedure
from towpath.storage.calls.wire import JobSpec
from towpath.storage.failures import Contended, NotSent
from towpath.storage.transport.connection import Connection
from towpath.storage.transport.database import Database
from towpath.storage.transport.deadline import Deadline
from towpath.storage.transport.loan import Loan

_LARGEST_PAYLOAD = 64 * 1024
_LARGEST_BATCH = 500
_KEY_PATIENCE = 0.05


class _Entry(NamedTuple):
    spec: JobSpec
    future: Future[Enqueued]
    deadline: Deadline


def can_share(spec: JobSpec) -> bool:
    return len(spec.payload) <= _LARGEST_PAYLOAD and "dependencies" not in spec.options


def _limit(entry: _Entry, gives_up: bool) -> Deadline:
    return replace(entry.deadline, lock_patience=_KEY_PATIENCE) if gives_up else entry.deadline


class Batcher:
    """Nothing waits for company: a batch is whatever arrived during the last round trip.

    keyed: its jobs have dedup keys. One can wait for another's open transaction, which must not
    hold up the rest. So such a batch soon gives up, and its jobs then go each on its own.

    After a call that had no company, it lends a connection to the next such calls.
    """

    def __init__(self, database: Database, *, keyed: bool = False) -> None:
        self._database = database
        self._keyed = keyed
        self._lock = Lock()
        self._waiting: list[_Entry] = []
        self._sending = False
        self._loan: Loan[_Entry] | None = None

    async def enqueue(self, spec: JobSpec) -> Enqueued:
        """From any thread or loop."""
        database = self._database
        entry = _Entry(spec, new_future(), Deadline(database.settings.timeout))
        if (
            (loan := self._loan)
            and database.prepared
            and can_wait_on_sockets()
            and not on_reactor()
        ):
            call, within = produce.enqueue([spec]), _limit(entry, self._keyed).for_locks()
            sql = as_procedure(database.settings.schema, call.signature, within)
            if loan.take(entry):
                reply = await loan.fetch(sql, call.arguments)
                return call.decode(reply)[0] if reply else await result_of(entry.future)
        with self._lock:
            self._waiting.append(entry)
            start, self._sending = not self._sending, True
            if self._loan:
                self._loan.recall()
        if start:
            database.reactor.submit(self._send_all()).add_done_callback(self._abandon)
        return await result_of(entry.future)

    async def _send_all(self) -> None:
        was_alone = False
        while True:
            with self._lock:
                taken = self._waiting[:_LARGEST_BATCH]
                del self._waiting[:_LARGEST_BATCH]
                if not (taken or was_alone):
                    self._sending = False
                    return
                self._loan = None if taken else Loan(self._database.reactor, self._database.shared)
            if self._loan:
                was_alone = await self._lend(self._loan)
                continue
            # A caller that was cancelled before its turn is left out.
            batch = [entry for entry in taken if entry.future.set_running_or_notify_cancel()]
            await self._see_through(batch, shared=True)
            was_alone = len(batch) == 1

    async def _lend(self, loan: Loan[_Entry]) -> bool:
        """Returns whether it had a call to finish for the borrower."""
        try:
            begun = await loan.run()
        except asyncio.CancelledError:
            if loan.call and loan.call.future.set_running_or_notify_cancel():
                loan.call.future.set_exception(closed())
            raise
        self._loan = None
        if not (begun and (entry := loan.call)):
            return False
        if not entry.future.set_running_or_notify_cancel():  # it has been sent all the same
            entry = entry._replace(future=promise())
        await self._see_through([entry], shared=True, begun=begun)
        return True

    async def _see_through(
        self, batch: list[_Entry], shared: bool, begun: Connection | None = None
    ) -> None:
        left = batch
        try:
            apart = await self._send(batch, shared and self._keyed, begun)
            left = [entry for entry in batch if entry.future not in apart]
            for entry in batch:
                if entry.future in apart:
                    self._database.reactor.spawn(self._see_through([entry], shared=False))
        finally:
            for _, future, _ in left:
                if not future.done():
                    future.set_exception(closed())

    async def _send(
        self, batch: list[_Entry], gives_up: bool, begun: Connection | None = None
    ) -> set[Future[Enqueued]]:
        """Returns those that are to go apart."""
        while batch:
            soonest = batch[0].deadline
            enqueue = produce.enqueue([entry.spec for entry in batch])
            try:
                added = await self._database.execute_by(enqueue, _limit(batch[0], gives_up), begun)
            except Exception as error:
                begun = None
                if gives_up and isinstance(error, Contended | NotSent):
                    return {entry.future for entry in batch}
                if isinstance(error, InvalidInput) and len(batch) > 1:
                    # Nothing was stored. Halving finds whose refusal it is.
                    first = await self._send(batch[: len(batch) // 2], gives_up)
                    return first | await self._send(batch[len(batch) // 2 :], gives_up)
                # If time ran out with nothing stored, those who came later have some left.
                may_go_on = isinstance(error, Contended | NotSent) and soonest.is_near()
                for entry in batch:
                    if not may_go_on or entry.deadline.is_near():
                        entry.future.set_exception(copy.copy(error) if len(batch) > 1 else error)
                batch = [entry for entry in batch if not entry.future.done()]
            else:
                for entry, enqueued in zip(batch, added, strict=True):
                    entry.future.set_result(enqueued)
                break
        return set()

    def _abandon(self, sender: Future[None]) -> None:
        if error := sender.exception():
            with self._lock:
                waiting, self._waiting, self._sending = self._waiting, [], False
            for _, future, _ in waiting:
                if future.set_running_or_notify_cancel():
                    future.set_exception(error)
