"""The queues that a project's settings describe. None of this needs a tasks framework."""

import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, ClassVar

import django
from django.apps import apps
from django.conf import settings
from django.core import checks as system_checks
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS
from django.utils.module_loading import autodiscover_modules, import_string

from towpath.api.core import core_of
from towpath.api.queue import Queue
from towpath.errors import InvalidInput
from towpath.integrations.django import database, transactions
from towpath.integrations.django.cleanup import Cleanup
from towpath.model import checks

APP = "towpath.integrations.django"

_QUEUE_OPTIONS = (
    *("schema", "retry", "retention", "unhandled_timeout", "imports"),
    *("pool_size", "database_timeout", "password", "on_failure", "cipher"),
)
_OPTIONS = ("database", *_QUEUE_OPTIONS)


class OnTowpath:
    """Marks a backend of TASKS as ours, for code that cannot import a tasks framework."""


@dataclass
class Entry:
    """A queue, with what the settings say about it."""

    alias: str
    options: dict[str, Any]
    queue: Queue
    # The backend's way to learn of Django tasks in a module that has been discovered.
    adopt: Callable[[ModuleType], None] | None = None
    _discovered: bool = field(default=False, init=False)

    # Django makes a backend for each thread. They share one Queue, for as long as the options stay.
    made: ClassVar[list["Entry"]] = []

    @property
    def database(self) -> str:
        return str(self.options.get("database", DEFAULT_DB_ALIAS))

    def discover(self) -> None:
        """Imports each app's `tasks` and the modules in "imports". A job's type is only ever looked
        up among the tasks found: nothing in the database can have a module imported.
        """
        if self._discovered:
            return
        autodiscover_modules("tasks")
        modules = [import_module(name) for name in self.options.get("imports", ())]
        names = (f"{app.name}.tasks" for app in apps.get_app_configs())
        modules += [sys.modules[name] for name in names if name in sys.modules]
        if self.adopt:
            for module in modules:
                self.adopt(module)
        self._discovered = True

    def check(self) -> list[system_checks.CheckMessage]:
        try:
            database.require_postgresql(self.database)
        except ImproperlyConfigured as error:
            return [system_checks.Error(str(error), id="towpath.E002")]
        return []


_lock = threading.Lock()


def entry_for(alias: str, own: Mapping[str, Any]) -> Entry:
    """`own` are the OPTIONS of an entry of TASKS, which win over TOWPATH. Raises InvalidInput for
    a mistake in them.
    """
    shared = getattr(settings, "TOWPATH", {})
    try:
        if not isinstance(shared, Mapping):
            checks.refuse("the setting", 'a dict, as in {"schema": "jobs"}', shared)
        checks.known_options(shared, _OPTIONS)
    except InvalidInput as error:
        raise ImproperlyConfigured(f"In TOWPATH: {error}") from None
    checks.known_options(own, (*_OPTIONS, "defaults"))
    options = {**shared, **own}
    with _lock:
        for entry in Entry.made:
            if (entry.alias, entry.options) == (alias, options):
                return entry
        Entry.made.append(entry := _make(alias, options))
        return entry


def _make(alias: str, options: dict[str, Any]) -> Entry:
    given = {name: options[name] for name in _QUEUE_OPTIONS if name in options}
    entry = Entry(alias, options, Queue(migrate=False, **given))
    core = core_of(entry.queue)
    core.imports += (f"{APP}.discovery",)
    core.find_in_child = _for_child
    core.target.framework = database.FollowSettings(entry.database)
    core.find_enclosing = partial(transactions.find, entry.database)
    Cleanup(entry.queue)
    return entry


def _for_child() -> Callable[[], None]:
    names = {
        alias: str(each["NAME"]) for alias, each in settings.DATABASES.items() if each.get("NAME")
    }
    return partial(_set_up_child, names)


def _set_up_child(database_names: dict[str, str]) -> None:
    """The names differ from those in the settings' module while tests run."""
    for alias, name in database_names.items():
        if alias in settings.DATABASES:
            settings.DATABASES[alias]["NAME"] = name
    if not apps.ready:
        django.setup()


def backend_aliases() -> list[str]:
    """The entries of TASKS that use towpath."""
    return [
        alias
        for alias, given in getattr(settings, "TASKS", {}).items()
        if issubclass(import_string(given["BACKEND"]), OnTowpath)
    ]


def get_entry(alias: str | None = None) -> Entry:
    ours = backend_aliases()
    if alias is None and not ours:
        try:
            return entry_for("default", {})
        except InvalidInput as error:
            raise ImproperlyConfigured(f"In TOWPATH: {error}") from None
    if alias is not None and alias not in ours:
        raise ImproperlyConfigured(
            f'TASKS has no entry {alias!r} whose "BACKEND" is "{APP}.TowpathBackend". Add one.'
        )
    from towpath.integrations.django.framework import task_backends

    backend: Any = task_backends[alias or ours[0]]
    entry: Entry = backend._entry
    return entry


def all_entries() -> list[Entry]:
    return [get_entry(alias) for alias in backend_aliases()] or [get_entry()]


def get_queue(backend: str | None = None) -> Queue:
    """The project's Queue, on Django's database and with the options of the setting TOWPATH.

    With towpath in TASKS, it is the Queue behind the first such entry, or behind `backend`.
    """
    return get_entry(backend).queue
