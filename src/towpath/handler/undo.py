"""Describing the job that undoes a step; sql/repair/undo.sql enqueues it."""

from typing import Protocol, runtime_checkable

from towpath.handler.flow import Flow
from towpath.handler.port import Prepare
from towpath.model import checks, codec
from towpath.model.options import NewJob
from towpath.runtime.reporting import log
from towpath.storage.calls.journal import Undo

# An undo commits with an ending, which can neither wait for a key nor be refused. And it must run.
_LEFT_OUT = ("dedup_", "dependencies", "expires_")


@runtime_checkable
class Undoing(Protocol):
    """A task, with or without options."""

    @property
    def name(self) -> str: ...

    def job(self, value: object, /) -> NewJob: ...

    def _parameter_for_one(self) -> str | None: ...


def check_undo(undo: object) -> None:
    if isinstance(undo, Undoing):
        undo._parameter_for_one()
    elif isinstance(undo, str):
        checks.name("undo", undo)
    elif undo is not None:
        checks.refuse("undo", "a task that takes the step's value, or a job type's name", undo)


async def describe(flow: Flow, undo: Undoing | str, value: object, text: str) -> Undo:
    """The step has had its effect by now, so this must not fail. If the value does not fit the
    task, the undo gets it all the same, and takes it to the DLQ.
    """
    type = undo if isinstance(undo, str) else undo.name
    try:
        job = NewJob(type, codec.decode("step", text)) if isinstance(undo, str) else undo.job(value)
        [spec] = await flow.port.call(Prepare([job]))
    except Exception:
        log.exception("The undo %r could not be given its options, so it will have none", type)
        name = None if isinstance(undo, str) else undo._parameter_for_one()
        return Undo({"type": type}, f"{{{codec.encode('name', name)}:{text}}}" if name else text)
    options = {name: it for name, it in spec.options.items() if not name.startswith(_LEFT_OUT)}
    return Undo(options, spec.payload)
