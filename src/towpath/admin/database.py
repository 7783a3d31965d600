"""Pointing a command at its database, and installing the schema there."""

import os
from contextlib import AbstractContextManager

from towpath.admin.actions import Outcome
from towpath.api import inheritance
from towpath.api.core import core_of
from towpath.api.queue import Queue, queue_without_app
from towpath.storage.locate.location import EMBEDDED
from towpath.storage.locate.url import parse_url
from towpath.storage.schema import script
from towpath.storage.transport import transaction

__all__ = ["VERSION", "queue_without_app"]

VERSION = script.version()


def use_flags(url: str | None, schema: str | None) -> None:
    """Checks --database-url and --schema. Call it before the application is imported."""
    if schema is not None:
        script.check_name(schema)
    if url is not None:
        if url.strip() != EMBEDDED:
            parse_url(url, "--database-url")
        # So that the app's other queues, and its child processes, agree.
        os.environ["TOWPATH_DATABASE_URL"] = url


def direct(queue: Queue, url: str | None, schema: str | None) -> None:
    core_of(queue).target.flags.update(inheritance.as_changes(url, schema))


def forbid_installing(queue: Queue) -> None:
    """A command that only looks must not put a schema in a database that was named by mistake."""
    core = core_of(queue)
    if not core.settings.locate().embedded:
        core.target.flags["migrate"] = False


def migrate(queue: Queue) -> Outcome:
    name, changed = core_of(queue).settings.schema, queue.sync.migrate()
    fate = f"was migrated to version {VERSION}" if changed else "is up to date"
    value = {"schema": name, "version": VERSION, "changed": changed}
    return Outcome(f'The schema "{name}" {fate}.', value)


def migration(queue: Queue, installed: int) -> dict[str, object]:
    """The script that `migrate` would run."""
    name = core_of(queue).settings.schema
    return {"schema": name, "version": VERSION, "sql": script.script(name, installed)}


def in_one_transaction(queue: Queue) -> AbstractContextManager[object]:
    """Gives a value for `connection=`, and commits if the block ends with no exception."""
    return transaction.transaction(core_of(queue).database)
