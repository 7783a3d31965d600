"""Describing the job that undoes a step; sql/repair/undo.sql enqueues it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import singledispatch

from towpath.handler.flow import Flow
from towpath.handler.port import Prepare
from towpath.model import checks, codec
from towpath.model.options import NewJob
from towpath.runtime.reporting import log
from towpath.storage.calls.journal import Undo

# An undo commits with an ending, which can neither wait for a key nor be refused. And it must run.
_LEFT_OUT = ("dedup_", "dependencies", "expires_")


@dataclass(frozen=True, slots=True)
class Undoing:
    """How one kind of task is given a step's value."""

    type: str
    job: Callable[[object, str], NewJob]  # from the value, and from its JSON
    payload: Callable[[str], str]  # from that JSON alone, whether or not it fits the task


@singledispatch
def undoing(undo: object) -> Undoing:
    """Raises if it cannot undo a step. Each kind of task registers itself here."""
    if not isinstance(undo, str):
        checks.refuse("undo", "a task that takes the step's value, or a job type's name", undo)
    type = checks.name("undo", undo)
    return Undoing(type, lambda _, text: NewJob(type, codec.decode("step", text)), str)


async def describe(flow: Flow, task: object, value: object, text: str) -> Undo:
    """The step has had its effect by now, so this must not fail. If the value does not fit the
    task, the undo gets it all the same, and takes it to the DLQ.
    """
    undo = undoing(task)
    try:
        [spec] = await flow.port.call(Prepare([undo.job(value, text)]))
    except Exception:
        log.exception("The undo %r could not be given its options, so it will have none", undo.type)
        return Undo({"type": undo.type}, undo.payload(text))
    options = {name: it for name, it in spec.options.items() if not name.startswith(_LEFT_OUT)}
    return Undo(options, spec.payload)
