"""Sets a child process up like its worker: the same modules, and queues that connect alike.

A child imports the application afresh, and so makes its own Queue objects. They know nothing of a
flag, or of a call to `configure`, that sent the worker's queues elsewhere. So the worker hands over
those settings, each under the name by which its queue can be imported. A queue that has no such
name is matched by where and how it was made.
"""

import functools
import hashlib
import importlib
import json
import os
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from towpath.errors import ConfigurationError
from towpath.runtime.reporting import log
from towpath.storage.locate.settings import Address, Settings, Target

_VARIABLE = "TOWPATH_QUEUE_FLAGS"


class Origin(NamedTuple):
    """Where and how a queue was made, which is the same for its copy in another process."""

    key: str  # a digest, since it covers the URL
    # Its place among the queues with that key. None for one that a handler has made, since
    # handlers ask for their queues in any order.
    number: int | None


_made: Counter[str] = Counter()


def origin(place: str, declared: Settings, *, is_in_order: bool) -> Origin:
    url = None if callable(declared.address.url) else declared.address.url
    key = hashlib.sha256(repr((place, declared.schema, url)).encode()).hexdigest()
    _made[key] += 1
    return Origin(key, _made[key] if is_in_order else None)


class Handed(NamedTuple):
    """One of a parent's queues."""

    name: str | None  # module:attribute, if it is at the top level of a module
    origin: Origin
    changes: dict[str, Any]  # to its Settings
    configured: dict[str, Any]


def describe(target: Target, name: str | None, origin: Origin) -> Handed:
    changes = {**target.configured, **(target.inherited or dict)(), **target.flags}
    return Handed(name, origin, _portable(changes), _portable(target.configured))


def _portable(changes: dict[str, Any]) -> dict[str, Any]:
    """Without a URL that is a function, which cannot be sent to another process."""
    return {name: it for name, it in changes.items() if not callable(getattr(it, "url", None))}


def changes_for(target: Target, origin: Origin, is_it: Callable[[object], bool]) -> dict[str, Any]:
    """What the parent had changed in its copy of a queue. `is_it` recognises that queue."""
    if not received:  # as in any process but a child
        return {}
    for each in received:
        if each.name and is_it(_look_up(each.name)):
            return each.changes
    alike = [
        each
        for each in received
        if each.origin.key == origin.key
        and origin.number in (None, each.origin.number)
        and not (each.name and _look_up(each.name))
        and target.configured in ({}, each.configured)
    ]
    if any(each.changes != alike[0].changes for each in alike):
        raise ConfigurationError(
            "The worker has several queues that were made alike and lead to different databases, "
            "and this process cannot tell which of them this one is. Give it its URL, or keep it "
            "in a variable at the top level of a module."
        )
    return alike[0].changes if alike else {}


def _look_up(name: str) -> object:
    module, _, path = name.partition(":")
    return functools.reduce(
        lambda owner, part: getattr(owner, part, None), path.split("."), sys.modules.get(module)
    )


def export(name: str | None, origin: Origin, url: str | None, schema: str | None) -> None:
    """Passes the command line's flags to any Python process that this one starts."""
    os.environ[_VARIABLE] = json.dumps([name, origin, url, schema])


def as_changes(url: str | None, schema: str | None) -> dict[str, Any]:
    changes = {"address": url and Address(url), "schema": schema}
    return {field: value for field, value in changes.items() if value}


def _exported() -> list[Handed]:
    if not (text := os.environ.get(_VARIABLE)):
        return []
    name, made, url, schema = json.loads(text)
    return [Handed(name, Origin(*made), as_changes(url, schema), {})]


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
