"""Ties towpath's schema and connections to Django's migrations and test databases."""

import sys
from typing import Any, TextIO

from django.apps import AppConfig
from django.conf import settings
from django.core import checks
from django.db import connections
from django.db.backends.base.base import NO_DB_ALIAS, BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate, pre_migrate

from towpath.api.core import core_of
from towpath.api.queue import Queue
from towpath.integrations.django import database, sandbox
from towpath.integrations.django.queues import APP, Entry, all_entries, backend_aliases, get_entry


class TowpathConfig(AppConfig):
    name = APP
    label = "towpath"
    verbose_name = "towpath"

    def ready(self) -> None:
        sandbox.note_real_settings()
        # Before the project's own migrations, so that those can enqueue.
        pre_migrate.connect(_migrate, sender=self)
        post_migrate.connect(_flush, sender=self)
        connection_created.connect(_on_connection)
        checks.register(_check)


def _is_configured() -> bool:
    """With neither setting, a project may well be on SQLite just now, with other TASKS."""
    return hasattr(settings, "TOWPATH") or bool(backend_aliases())


def _check(**_: Any) -> list[checks.CheckMessage]:
    """A backend of TASKS reports on its own queue."""
    return get_entry().check() if _is_configured() and not backend_aliases() else []


def _entries_in(alias: str) -> list[Entry]:
    if not _is_configured() and connections[alias].vendor != "postgresql":
        return []
    return [entry for entry in all_entries() if entry.database == alias]


def _migrate(*, using: str, verbosity: int, stdout: TextIO | None = None, **_: Any) -> None:
    """On every `migrate`, not as a migration, so that upgrading towpath needs no new file."""
    for entry in _entries_in(using):
        used = core_of(entry.queue).settings
        # Not the entry's own queue, whose connections would outlast the command.
        with Queue(schema=used.schema, password=used.password) as queue:
            core_of(queue).target.framework = database.FollowSettings(using)
            if queue.sync.migrate() and verbosity >= 1:
                (stdout or sys.stdout).write(f'Migrated towpath\'s schema "{used.schema}".\n')


def _flush(*, using: str, **details: Any) -> None:
    """`flush` knows only of Django's own tables. Outside tests it must leave the jobs alone."""
    if "plan" not in details and sandbox.is_test_database(using) and _entries_in(using):
        sandbox.empty(connections[using])


def _on_connection(*, connection: BaseDatabaseWrapper, **_: Any) -> None:
    if connection.alias == NO_DB_ALIAS:
        # Django connects this way to clone or drop a test database, which must then be unused.
        for entry in Entry.made:
            core_of(entry.queue).close_idle()
    elif sandbox.is_test_database(connection.alias) and _entries_in(connection.alias):
        sandbox.watch(connection.alias)
