"""What one run is in the middle of. Its Flow keeps this, and its other parts decide by it."""

import abc
import asyncio
import threading
from typing import Any

from towpath.handler.calls import Call, Scope
from towpath.handler.journal import Journal
from towpath.handler.port import Port
from towpath.handler.tasks import TaskTree
from towpath.handler.verdict import Closing
from towpath.runtime.platform import Lock

Home = asyncio.Task[Any] | threading.Thread | None  # where the handler itself runs; None in a batch

GRACE = 10.0  # seconds that a handler's tasks get to end, to become idle or to cancel a call again


class RunState(abc.ABC):
    """Change it only under `lock`."""

    # Defaults live on the class, since most runs never change them.
    loop: asyncio.AbstractEventLoop | None = None
    tasks: TaskTree | None = None
    # Waits inside a library whose helper tasks block on events until the wait is over. Such a task
    # is no reason to stay.
    waits_with_helpers = 0
    refusals = 0  # how often a quota or a lease has turned it away
    has_ended = False  # the handler has returned or raised

    def __init__(self, port: Port, home: Home, is_first_run: bool) -> None:
        self.port = port
        self.home = home
        self.lock = Lock()
        self.journal = Journal(is_first_run)
        self.blocked: dict[Call, None] = {}
        self.waits: dict[Call, None] = {}  # those of them that only the outside can answer
        self.running: dict[Call, None] = {}  # steps, while their functions are
        self.scopes: dict[Scope, None] = {}  # that are open or being entered
        self.grants: dict[Scope, Call | None] = {}  # that no stored step covers, with their steps
        self.callers: set[asyncio.Task[Any] | threading.Thread] = set()
        self.unwinding: set[object] = set()  # the tasks that have been told of the run's end

    @property
    def is_over(self) -> bool:
        port = self.port
        return bool(self.has_ended or port.closing or port.interruption)

    def would_pay_again(self, call: Call) -> bool:
        """Whether parking in this call would repeat a spend. One that another task or step is in
        the middle of does not count, since the run waits for that anyway.
        """
        return any(
            (step is None or step in call.around) and (not grant.is_open or grant in call.around)
            for grant, step in self.grants.items()
        )

    def close(self, closing: Closing) -> None:
        self.port.close(closing)
        self.changed()

    @abc.abstractmethod
    def changed(self) -> None:
        """Something has happened that may let a call on."""
