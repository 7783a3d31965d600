"""Joins, events and sleeps."""

import asyncio
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any

import msgspec

from towpath.errors import ChildFailed, InvalidInput
from towpath.handler import pledges
from towpath.handler.calls import Call, Scope, enclosing
from towpath.handler.flow import Flow
from towpath.handler.joined import Joined
from towpath.handler.port import AddChildren
from towpath.model import checks, codec, values
from towpath.model.checks import Duration
from towpath.model.options import NewJob, job_list
from towpath.storage.calls.journal import Ask
from towpath.storage.calls.waits import Counts

When = Duration | datetime


async def join(
    flow: Flow,
    name: str,
    jobs: Iterable[NewJob] | None,
    allow_failures: bool,
    timeout: When | None,
    fail_fast: bool,
) -> Joined:
    name = checks.name("A join's name", name)
    ask = _ask("join", name, "timeout", timeout)
    ask.allow_failures = checks.flag("allow_failures", allow_failures)
    ask.fail_fast = checks.flag("fail_fast", fail_fast)
    if allow_failures and fail_fast:
        raise InvalidInput("fail_fast raises at the first failure, so leave out allow_failures.")
    ask.name = _group_name(flow, name)
    call, text = await _wait(flow, ask, jobs)
    counts = msgspec.json.decode(text, type=Counts)
    if counts.timed_out:
        flow.fail(call, TimeoutError(f"The jobs of the join {name!r} did not end in time."))
    if counts.error and not allow_failures:
        flow.fail(call, ChildFailed(counts.error))
    if counts.error:
        flow.make_final([call.entry])
    return Joined(flow, ask.name, counts)


async def open_group(flow: Flow, name: str) -> str | None:
    """The name to add a page of children under, or None if an earlier run has closed that join."""
    stored = _group_name(flow, name)
    if flow.journal.latest("join", stored):
        raise InvalidInput(
            f"The group {name!r} has been joined, so it takes no more jobs. Use another name."
        )
    if not flow.journal.is_loaded:
        await flow.load(flow.new_call())
    return None if stored in flow.journal.joined else stored


def _group_name(flow: Flow, name: str) -> str:
    """A join that is made again after a failure has children of its own, and so another name."""
    stored, number = name, 1
    while (latest := flow.journal.latest("join", stored)) and flow.journal.may_repeat(latest):
        stored = f"{name} (try {(number := number + 1)})"
    return stored


async def wait_for(flow: Flow, name: str, timeout: When | None, type: Any) -> Any:
    ask = _ask("event", checks.name("An event's name", name), "timeout", timeout)
    converter = values.PLAIN if type is None else values.for_type(type)
    call, text = await _wait(flow, ask)
    if call.entry.status == "timed_out":
        raise TimeoutError(f"The event {name!r} did not come in time.")
    try:
        sent_as, form = codec.decode("event", text)
        if sent_as and type is None:
            raise ValueError(f"was sent as {sent_as}, and would arrive as plain JSON")
        return values.read(converter, form)
    except ValueError as problem:
        flow.refuse(
            f"The event {name!r} {str(problem).rstrip('.')}. Give wait_for a type= that it fits, "
            "and replay the job."
        )


async def sleep(flow: Flow, name: str, end: When) -> None:
    if end is None:
        checks.duration("duration", end)
    await _wait(flow, _ask("sleep", checks.name("A sleep's name", name), "duration", end))


def _ask(kind: str, name: str, field: str, when: When | None) -> Ask:
    """A time that has passed is allowed, since "the time left" is negative in a later run."""
    if when is None:
        return Ask(kind, name)
    if isinstance(when, datetime):
        return Ask(kind, name, due_at=checks.instant(field, when))
    is_past = isinstance(when, int | float | timedelta) and checks.seconds(when) < 0
    return Ask(kind, name, delay=0 if is_past else checks.duration(field, when))


async def _wait(flow: Flow, ask: Ask, children: Iterable[NewJob] | None = None) -> tuple[Call, str]:
    flow.check()
    for scope in enclosing.get():
        if isinstance(scope, Scope) and scope.lease and scope.is_open:
            flow.refuse(
                f"The {ask.kind} {ask.name!r} is inside the lease {scope.lease!r}, which a job "
                "cannot keep while it waits. Wait outside the lease, or put these jobs in a "
                "strict lane."
            )
    call = await flow.enter(ask.kind, ask.name)
    entry = call.entry
    try:
        if entry.turn is None and entry.cancelled_after is None:
            await _begin(flow, call, ask, children)
        return call, await flow.answer(call)
    except asyncio.CancelledError as cancel:
        flow.cancelled(call, cancel)
        raise


async def _begin(flow: Flow, call: Call, ask: Ask, children: Iterable[NewJob] | None) -> None:
    if flow.pledges and (what := await pledges.uncommitted(flow, call)):
        flow.refuse(
            f"The {ask.kind} {ask.name!r} begins before the transaction of {what} has committed, "
            "and a transaction cannot outlast a wait. Commit first."
        )
    if children is not None and ask.name not in flow.journal.joined:
        try:
            jobs = job_list("jobs", children)
            await flow.until_safe(call)  # children are an effect, as a step is
            await flow.request(AddChildren(ask.name, jobs))
        except Exception:
            flow.take_back(call)
            raise
    flow.ask(call, ask)
