"""The failures that one run has been given, and which of them its handler has acted on."""

import threading
from collections.abc import Iterator

from towpath.handler.calls import Call
from towpath.handler.tasks import TaskTree
from towpath.model import tracebacks
from towpath.storage.calls.journal import Entry

_POOLS = ("concurrent.futures.thread", "threading")


class Failures:
    def __init__(self) -> None:
        self._raised: dict[int, tuple[BaseException, Entry]] = {}  # by the exception's id
        self._inside: dict[Entry, tuple[Entry, ...]] = {}  # those in a failed step's function
        self._in_threads: dict[Entry, tuple[threading.Thread, BaseException]] = {}

    def add(self, call: Call, error: BaseException, tasks: TaskTree | None) -> None:
        entry = call.entry
        self._raised[id(error)] = error, entry
        self._inside[entry] = call.failures
        if step := call.step:
            step.failures += (entry,)
        if tasks and (node := tasks.node_of(call.task)):
            tasks.fail(node, entry, error)
        else:
            self._in_threads[entry] = call.thread, error

    def acted_on_by(self, calls: list[Call], tasks: TaskTree | None, home: object) -> list[Entry]:
        """Those that these calls make final."""
        seen = [entry for call in calls for entry in self.behind(call.handling)]
        if tasks:
            seen += tasks.acted_on_by([tasks.node_of(call.task) or tasks.root for call in calls])
        for entry, (thread, error) in list(self._in_threads.items()):
            if any(_could_see(call, thread, error, home) for call in calls):
                seen.append(entry)
                del self._in_threads[entry]
        for entry in seen:
            seen += self._inside.pop(entry, ())
        return [entry for entry in dict.fromkeys(seen) if not entry.final]

    def behind(self, error: BaseException | None) -> Iterator[Entry]:
        """The failures that led to this exception."""
        pending, seen = [error], set()
        while pending:
            if (each := pending.pop()) is None or id(each) in seen:
                continue
            seen.add(id(each))
            if id(each) in self._raised:
                yield self._raised[id(each)][1]
            pending += [each.__cause__, each.__context__]
            if isinstance(each, BaseExceptionGroup):
                pending += each.exceptions

    def final_behind(self, error: BaseException | None) -> Entry | None:
        return next((entry for entry in self.behind(error) if entry.final), None)

    def remark_on(self, error: BaseException) -> None:
        if entry := self.final_behind(error):
            vars(error)[tracebacks.REMARK] = (
                f"The handler went on after the {entry.kind} {entry.name!r} had failed, so that "
                "failure is final: a retry or a replay will meet it again."
            )


def _could_see(call: Call, thread: threading.Thread, error: BaseException, home: object) -> bool:
    """In a pool, a failure that has ended its piece of work is for the handler's own thread."""
    if call.task or call.thread is home:
        return True
    frames = error.__traceback__
    has_ended_work = frames is not None and frames.tb_frame.f_globals.get("__name__") in _POOLS
    return thread is home or (call.thread is thread and not has_ended_work)
