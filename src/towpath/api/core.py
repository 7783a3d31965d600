"""What a Queue is made of. Front ends reach it through `core_of`, and users not at all."""

import importlib
import inspect
import os
import sys
import traceback
import weakref
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

from towpath.api import inheritance
from towpath.errors import ConfigurationError, DatabaseUnavailable, TowpathError
from towpath.handler.batch import jobs_in
from towpath.handler.registry import Registry
from towpath.model import checks
from towpath.model.policy import Policy, WorkerOptions, WorkerSettings
from towpath.runtime.platform import require_posix
from towpath.storage.calls.operation import Operation
from towpath.storage.locate.settings import Settings
from towpath.storage.transport.handle import Handle

if TYPE_CHECKING:
    from towpath.worker.worker import Worker

T = TypeVar("T")

every_core: "weakref.WeakSet[Core]" = weakref.WeakSet()  # for the pytest plugin to disconnect


class Core(Handle):
    """A queue's connection, what its program has declared, and its worker in this process."""

    def __init__(self, settings: Settings, policy: Policy, imports: Sequence[str] = ()) -> None:
        file, scope, self._module = _caller()
        is_in_order = self._module is not None or not jobs_in()
        self.origin = inheritance.origin(f"{file}:{scope}", settings, is_in_order=is_in_order)
        super().__init__(replace(settings, made_in=file))
        self.policy = policy
        self.registry = Registry()
        self.worker: Worker | None = None
        self.imports = _check_imports(imports)
        # For a framework. What it returns is pickled, and is the first thing that a child calls.
        self.find_in_child: Callable[[], Callable[[], object]] | None = None
        # For `eager`. It is given the jobs, and the connection whose transaction has them, if any.
        self.after_work_added: Callable[[list[int], object], Awaitable[None]] | None = None
        self.app_name: str | None = None  # module:attribute, as the command line named it
        every_core.add(self)
        is_it = partial(_has_core, weakref.ref(self))
        self.target.inherited = partial(inheritance.changes_for, self.target, self.origin, is_it)

    def name(self) -> str | None:
        """As module:attribute, if the queue can be imported."""
        return self.app_name or _names_of_queues().get(self)

    def child_setup(self) -> inheritance.ChildSetup:
        names = _names_of_queues()
        queues = [
            inheritance.describe(core.target, core.app_name or names.get(core), core.origin)
            for core in list(every_core)
        ]
        modules = dict.fromkeys([(self.app_name or "").partition(":")[0], self._module])
        set_up_framework = self.find_in_child and self.find_in_child()
        return inheritance.ChildSetup(
            queues, set_up_framework, [*filter(None, modules)], self.imports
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


def _caller() -> tuple[str | None, str, str | None]:
    """The file and the function or class that make a Queue, and the module being imported."""
    file, scope = None, ""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        name = str(frame.f_globals.get("__name__"))
        if name.startswith("towpath."):
            continue
        if file is None:
            file, scope = os.path.abspath(frame.f_code.co_filename), frame.f_code.co_qualname
        if frame.f_code.co_name == "<module>":
            is_imported = name in sys.modules and name not in ("__main__", "__mp_main__")
            return file, scope, name if is_imported else None
    return file, scope, None


def _names_of_queues() -> dict["Core", str]:
    """The first name, as module:attribute, under which each queue is found.

    `__main__` is searched last, since a child does not run its `if __name__ == "__main__"` block.
    """
    names: dict[Core, str] = {}
    for module in sorted(sys.modules.copy(), key=lambda name: name in ("__main__", "__mp_main__")):
        if type(loaded := sys.modules.get(module)) is ModuleType:
            for attribute, value in vars(loaded).copy().items():
                if issubclass(type(value), HasCore):
                    names.setdefault(core_of(value), f"{module}:{attribute}")
    return names


def _has_core(core: "weakref.ref[Core]", queue: object) -> bool:
    return isinstance(queue, HasCore) and core_of(queue) is core()


def _check_imports(names: object) -> tuple[str, ...]:
    wanted = 'a list of module names, as in ["shop.tasks"]'
    if not isinstance(names, list | tuple):
        checks.refuse("imports", wanted, names)
    for name in names:
        if not (isinstance(name, str) and all(name.split("."))):
            checks.refuse("imports", wanted, name)
    return tuple(names)


class HasCore:
    """The base class of Queue. Modules that Queue imports use it, to avoid a circular import."""

    _core: Core


def core_of(queue: HasCore) -> Core:
    return queue._core
