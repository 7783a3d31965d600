"""What a Queue is made of. Front ends reach it through `core_of`, and users not at all."""

import importlib
import weakref
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Protocol, TypeVar

from towpath.api import inheritance
from towpath.errors import ConfigurationError, DatabaseUnavailable, TowpathError
from towpath.handler.registry import Registry
from towpath.model import checks
from towpath.model.policy import Policy, WorkerOptions, WorkerSettings
from towpath.runtime.platform import require_posix
from towpath.storage.calls.operation import Operation
from towpath.storage.transport.database import Settings
from towpath.storage.transport.handle import Handle

if TYPE_CHECKING:
    from towpath.worker.worker import Worker

T = TypeVar("T")

every_core: "weakref.WeakSet[Core]" = weakref.WeakSet()  # for the pytest plugin to disconnect


class Core(Handle):
    """A queue's connection, what its program has declared, and its worker in this process."""

    def __init__(self, settings: Settings, policy: Policy, imports: Sequence[str] = ()) -> None:
        self.origin = inheritance.Origin(settings)
        super().__init__(replace(settings, made_in=self.origin.file))
        self._configured: list[str] = []
        self.policy = policy
        self.registry = Registry()
        self.worker: Worker | None = None
        self.imports = _check_imports(imports)
        # For a framework. What it returns is pickled, and is the first thing that a child calls.
        self.find_in_child: Callable[[], Callable[[], object]] | None = None
        # For `eager`. It is given the jobs, and the connection whose transaction has them, if any.
        self.after_work_added: Callable[[list[int], object], Awaitable[None]] | None = None
        self.app_module: str | None = None  # as the command line named it
        every_core.add(self)
        if inheritance.inherited:
            self.inherit()

    def configure(self, url: str) -> None:
        super().configure(url)
        self._configured = [*(each for each in self._configured if each != url), url]

    def inherit(self) -> None:
        if self.origin.key in inheritance.inherited:
            self.redirect(lambda settings: self.origin.inherit(settings, self._configured))

    def as_inherited(self) -> inheritance.Inherited:
        changes = self.origin.changes(self.settings)
        return {"number": self.origin.number, "configured": self._configured, "changes": changes}

    def child_setup(self) -> inheritance.ChildSetup:
        return inheritance.ChildSetup(
            partial(_inherit, redirects()),
            self.find_in_child and self.find_in_child(),
            [name for name in dict.fromkeys([self.app_module, self.origin.module]) if name],
            self.imports,
        )

    def import_modules(self) -> None:
        for name in self.imports:
            try:
                importlib.import_module(name)
            except ModuleNotFoundError as error:
                if not f"{name}.".startswith(f"{error.name}."):
                    raise  # the module is there, and its traceback shows what it lacks
                raise ConfigurationError(
                    f"Queue(imports=...) names {name!r}, but there is no such module."
                ) from None

    def new_worker(self, options: WorkerOptions) -> "Worker":
        require_posix("A worker")
        from towpath.worker.worker import Worker  # a producer has no need of it

        settings = WorkerSettings.check(options)
        if self.worker and self.worker.is_alive():
            raise TowpathError(
                "This queue already runs a worker in this process. Stop it first, or raise its "
                "concurrency."
            )
        self.import_modules()
        self.worker = Worker(self, self.registry, self.policy, settings, self.child_setup)
        return self.worker

    def call_within(self, operation: Operation[T], timeout: float) -> T:
        """Blocks for `timeout` at most, connecting included: a monitor will not wait for longer."""
        database = self.database
        reply = database.reactor.submit(database.execute(operation, timeout=timeout))
        try:
            return reply.result(timeout)
        except TimeoutError:
            reply.cancel()
            raise DatabaseUnavailable(f"The database gave no answer in {timeout:.3g} s.") from None


def redirects() -> inheritance.Redirects:
    """How the queues of this process have come to differ from what their code says."""
    found: inheritance.Redirects = {}
    for core in list(every_core):
        found.setdefault(core.origin.key, []).append(core.as_inherited())
    return {key: made for key, made in found.items() if any(each["changes"] for each in made)}


def _inherit(given: inheritance.Redirects) -> None:
    inheritance.inherited.update(given)
    for core in list(every_core):  # those of the main module, which a child imports first
        core.inherit()


def _check_imports(names: object) -> tuple[str, ...]:
    wanted = 'a list of module names, as in ["shop.tasks"]'
    if not isinstance(names, list | tuple):
        checks.refuse("imports", wanted, names)
    for name in names:
        if not (isinstance(name, str) and all(name.split("."))):
            checks.refuse("imports", wanted, name)
    return tuple(names)


class _HasCore(Protocol):
    _core: Core


def core_of(queue: _HasCore) -> Core:
    return queue._core
