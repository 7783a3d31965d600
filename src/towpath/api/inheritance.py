"""Sets a child process up like its worker: the same modules, and queues that connect alike.

A child imports the application afresh, and so makes its own Queue objects. They know nothing of a
flag, or of a call to `configure`, that sent the worker's queues elsewhere. So the worker hands over
those settings, each under the name by which its queue can be imported.
"""

import functools
import importlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from towpath.errors import ConfigurationError
from towpath.runtime.reporting import log
from towpath.storage.locate.settings import Address, Settings, Target

_VARIABLE = "TOWPATH_QUEUE_FLAGS"


class Handed(NamedTuple):
    """One of a parent's queues."""

    name: str | None  # module:attribute, if it is at the top level of a module
    changes: dict[str, Any]  # to its Settings
    declared: tuple[Address, str] | None = None  # its URL and schema, to match one with no name
    configured: dict[str, Any] | None = None


def describe(target: Target, name: str | None) -> Handed:
    changes = {**target.configured, **(target.inherited or dict)(), **target.flags}
    return Handed(name, changes, _declared(target.declared), target.configured)


def _declared(settings: Settings) -> tuple[Address, str] | None:
    return None if callable(settings.address.url) else (settings.address, settings.schema)


def changes_for(target: Target, is_it: Callable[[object], bool], is_new: bool) -> dict[str, Any]:
    """What the parent had changed in the queue that `target` stands for.

    Args:
        is_it: Whether an object is that queue.
        is_new: A handler made the queue, so it stands for none of the parent's unless it is named.
    """
    if not received:  # as in any process but a child
        return {}
    for each in received:
        if each.name and is_it(_look_up(each.name)):
            return each.changes
    alike = [
        each.changes
        for each in received
        if not is_new
        and not (each.name and _look_up(each.name))
        and each.declared == _declared(target.declared)
        and target.configured in ({}, each.configured)
    ]
    if any(changes != alike[0] for changes in alike):
        raise ConfigurationError(
            "The worker has several queues that were made alike and lead to different databases, "
            "and this process cannot tell which of them this one is. Give it its URL, or keep it "
            "in a variable at the top level of a module."
        )
    return alike[0] if alike else {}


def _look_up(name: str) -> object:
    module, _, path = name.partition(":")
    return functools.reduce(
        lambda owner, part: getattr(owner, part, None), path.split("."), sys.modules.get(module)
    )


def export(name: str, url: str | None, schema: str | None) -> None:
    """Passes the command line's flags to any Python process that this one starts."""
    os.environ[_VARIABLE] = json.dumps([name, url, schema])


def as_changes(url: str | None, schema: str | None) -> dict[str, Any]:
    changes = {"address": url and Address(url), "schema": schema}
    return {field: value for field, value in changes.items() if value}


def _exported() -> list[Handed]:
    if not (text := os.environ.get(_VARIABLE)):
        return []
    name, url, schema = json.loads(text)
    return [Handed(name, as_changes(url, schema))]


received = _exported()


@dataclass(frozen=True)
class ChildSetup:
    """Made in a worker, and called in each of its children before the first job."""

    queues: list[Handed]
    set_up_framework: Callable[[], object] | None
    app_modules: list[str]
    imports: tuple[str, ...]

    def __call__(self) -> None:
        received[:] = self.queues
        if self.set_up_framework:
            self.set_up_framework()
        for name in self.app_modules:
            try:
                importlib.import_module(name)
            except Exception as error:  # as when it binds a port; the handler may not need it
                message = "A child process could not import %s, and goes on without it: %r"
                log.warning(message, name, error)
        for name in self.imports:
            importlib.import_module(name)
