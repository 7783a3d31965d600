"""The SQL that installs or upgrades the schema, with no I/O.

Tables change through sql/migrations, where the files that share a number make one format.
Functions and views are kept once, in their current form, and are replaced after those. A release
that changes any of them adds a migration, even an empty one, so that older code knows to leave the
newer ones in place.
"""

import functools
import hashlib
import itertools
import re
from importlib.resources import files

from towpath.model import checks

# The oldest version whose producers still work on the schema that this release installs.
OLDEST_READER = 2
OLDEST_WORKER = 3  # and whose workers do

_ROLES = ("produce", "work", "waits", "lines", "quotas", "maintenance", "operate", "repair", "read")
_FIRST = ("protocol.sql", "base.sql", "types.sql", "runnable.sql", "views.sql", "copies.sql")
_LAST = ("tidy.sql", "plans.sql")

_LOCK = "pg_advisory_xact_lock(hashtextextended('towpath/migrate/@schema@', 0))"
_OPENING = f"""\
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL lock_timeout = '2s';
SET LOCAL statement_timeout = 0;
SET LOCAL idle_in_transaction_session_timeout = '20s';
SET LOCAL client_min_messages = warning;
SET LOCAL search_path = @schema@, pg_temp;
-- Migrations join whole tables. A lookup for each row, which the planner may choose, takes seconds.
SET LOCAL enable_nestloop = off;
SET LOCAL jit = off;
DO $$ BEGIN PERFORM {_LOCK}; END $$;
-- Work queues up behind a lock that this waits for. Under deadlock_timeout, so that in a deadlock
-- it is the migration that gives way, and tries again.
SET LOCAL lock_timeout = '300ms';
"""


def check_name(schema: object) -> str:
    if not isinstance(schema, str) or not re.fullmatch(r"(?!pg_)[A-Za-z0-9_-]{1,63}", schema):
        checks.refuse("schema", "1 to 63 letters, digits, underscores or hyphens", schema)
    return schema


def _read(name: str) -> str:
    return (files(__package__) / "sql" / name).read_text("utf-8")


@functools.cache
def _migrations() -> list[str]:
    folder = files(__package__) / "sql" / "migrations"
    ordered = sorted(folder.iterdir(), key=lambda file: file.name)
    formats = itertools.groupby(ordered, key=lambda file: file.name.partition("_")[0])
    return ["\n".join(file.read_text("utf-8") for file in parts) for _, parts in formats]


@functools.cache
def _functions() -> str:
    folder = files(__package__) / "sql"
    topics = [sorted((folder / role).iterdir(), key=lambda file: file.name) for role in _ROLES]
    first, last = ([folder / name for name in names] for names in (_FIRST, _LAST))
    ordered = itertools.chain(first, *topics, last)
    return "\n".join(file.read_text("utf-8") for file in ordered)


@functools.cache
def entry_points() -> dict[str, list[str]]:
    """The types of each entry point's arguments, as its function declares them."""
    found = {}
    for definition in _functions().split("CREATE OR REPLACE FUNCTION ")[1:]:
        if marked := re.search(r"\nCALL _entry_point\('(\w+)'", definition):
            parameters = definition.partition(")")[0]
            found[marked[1]] = re.findall(r"[(,]\s*\w+ ([\w\[\]]+)", parameters)
    return found


def version() -> int:
    return len(_migrations())


@functools.cache
def checksum() -> str:
    return hashlib.sha256(_functions().encode()).hexdigest()


def opening(schema: str) -> str:
    """Begins the transaction, and takes the lock that lets one process migrate at a time."""
    return "BEGIN;\n" + _OPENING.replace("@schema@", f'"{schema}"')


def version_table(schema: str) -> str:
    """A query that has a row if the schema has towpath's table of that name. Another tool's may be
    called the same, so this goes by its columns.
    """
    return (
        "SELECT true FROM pg_attribute a JOIN pg_class c ON c.oid = attrelid"
        " JOIN pg_namespace n ON n.oid = relnamespace"
        f" WHERE nspname = '{schema}' AND relname = 'schema_version' AND attname = 'oldest_reader'"
    )


def _routines_and_version() -> str:
    return (
        f"{_functions()}\n"
        "DELETE FROM schema_version;\n"
        "INSERT INTO schema_version (version, oldest_reader, checksum, constraints)\n"
        f"VALUES ({version()}, {OLDEST_READER}, '{checksum()}', _count_constraints());\n"
        f"{_read('after_migration.sql')}"
    )


def as_one_statement(schema: str, patience: float) -> str:
    """From whichever version is installed, inside someone else's transaction or in none.

    patience: for how many seconds to go on trying for the tables' locks.
    """
    steps = ", ".join(f"$step${step}$step$" for step in [*_migrations(), _routines_and_version()])
    parts = {
        "lock": _LOCK,
        "version_table": version_table(schema),
        "version": version(),
        "checksum": checksum(),
        "patience": patience,
        "before": f"$step${_read('before_migration.sql')}$step$",
        "steps": steps,
    }
    return _read("one_statement.sql").format_map(parts).replace("@schema@", f'"{schema}"')


def script(schema: str, installed: int = 0) -> str:
    """The same steps as plain SQL for a person to read and run, from the version `installed`."""
    steps = [_read("before_migration.sql"), *_migrations()[installed:], _routines_and_version()]
    whole = "\n".join([opening(check_name(schema)), *steps, "COMMIT;\n"])
    return whole.replace("@schema@", f'"{schema}"')
