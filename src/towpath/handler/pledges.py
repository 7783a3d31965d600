"""Steps and checkpoints that commit with a handler's own transaction (sql/waits/pledges.sql)."""

import asyncio
from typing import TypeVar

from towpath.errors import SchemaError
from towpath.handler.calls import Call
from towpath.handler.flow import Flow
from towpath.handler.journal import write_of
from towpath.handler.port import AsStored, Execute, Pledged, Prepare, Seal
from towpath.model.options import NewJob
from towpath.model.records import Enqueued
from towpath.runtime.blocking import is_blocking, run_blocking
from towpath.runtime.threads import in_thread, outlast
from towpath.storage.calls import journal
from towpath.storage.calls.journal import Entry
from towpath.storage.calls.operation import Operation
from towpath.storage.transport import borrowed

T = TypeVar("T")


async def check_connection(flow: Flow, connection: object, what: str, entry: Entry | None) -> None:
    """Before the work is done. The transaction must not have `entry` already."""
    name, occurrence = (entry.name, entry.occurrence) if entry else ("", 0)
    try:
        before = journal.before_pledge(flow.port.fence, name, occurrence)
        sees_run, has_step = await _run(flow, connection, before)
    except SchemaError:
        sees_run = has_step = False
    if not sees_run:
        flow.refuse(
            f"The connection of {what} leads to another database than the queue's, so the two "
            "cannot commit together. Leave connection out, and commit inside the step."
        )
    if has_step:
        flow.refuse_name("step", name)
    if not borrowed.is_in_transaction(connection):
        flow.refuse(
            f"The connection of {what} commits each statement by itself, so there is no "
            "transaction to store it in. Begin one around it, as with atomic() or "
            "connection.transaction()."
        )


async def pledge_step(flow: Flow, connection: object, call: Call, value: str) -> None:
    entry = call.entry
    await flow.store_output()
    with flow.holding(turn=True):
        with flow.lock:
            write, entry.undo = write_of(entry), None
            write.status, write.turn, write.given = "ok", flow.journal.take_turn(), True
        transaction = await _run(
            flow, connection, journal.pledge_step(flow.port.fence, write, value)
        )
        _note(flow, entry, transaction, f"the step {entry.name!r}", call)
        await flow.outlast(lambda: not flow.journal.is_busy)  # it may have earlier turns
        with flow.lock:
            entry.status, entry.turn, entry.value, entry.given = "ok", write.turn, value, True
            flow.note_stored(call, "ok")


async def pledge_checkpoint(
    flow: Flow, connection: object, cursor: str, jobs: list[NewJob], group: str | None
) -> list[Enqueued]:
    await check_connection(flow, connection, "the checkpoint", None)
    specs = await flow.request(Prepare(jobs))
    stored = await flow.request(AsStored(cursor))
    pledge = journal.pledge_checkpoint(flow.port.fence, stored, group, specs)
    transaction, added = await _run(flow, connection, pledge)
    _note(flow, Entry("checkpoint", ""), transaction, "a checkpoint", flow.new_call())
    return added


def _note(flow: Flow, entry: Entry, transaction: str, what: str, call: Call) -> None:
    flow.pledges[entry] = transaction, what, call.task or call.thread
    flow.port.send(Pledged(transaction, what))


async def uncommitted(flow: Flow, call: Call) -> str | None:
    """What rests on a transaction that is still open and that this call is holding up, in words.
    Another task that is still going may be about to commit its own.
    """
    own = {
        transaction: what
        for transaction, what, owner in list(flow.pledges.values())
        if transaction
        and (
            owner in (call.task or call.thread, flow.home)
            or (isinstance(owner, asyncio.Task) and owner.done())
        )
    }
    still_open = await flow.request(Execute(journal.open_transactions(list(own)))) if own else []
    for entry, (transaction, what, owner) in list(flow.pledges.items()):
        if transaction in own and transaction not in still_open:
            flow.pledges[entry] = "", what, owner  # so that it is not asked about again
    return own[still_open[0]] if still_open else None


async def _run(flow: Flow, connection: object, operation: Operation[T]) -> T:
    async def run() -> T:
        return await borrowed.runner(connection)(flow.port.schema, operation)

    operation = await flow.port.call(Seal(operation))
    if is_blocking() or not borrowed.is_blocking_kind(connection):
        return await run()
    reply: T = await outlast(in_thread(lambda: run_blocking(run())))
    return reply
