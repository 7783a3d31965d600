"""Checking the schema's version, and bringing it up to date."""

from collections.abc import Awaitable, Callable

import msgspec

from towpath.errors import SchemaError
from towpath.runtime.reporting import log
from towpath.storage import failures
from towpath.storage.calls.operation import as_procedure, query
from towpath.storage.schema import script as schema
from towpath.storage.transport.borrowed import Fetcher
from towpath.storage.transport.connection import Connection

_Fetch = Callable[[str], Awaitable[str | bytes | None]]

_MIGRATION_TIMEOUT = 600

# Otherwise the statement of a process that was killed runs on, locks and all. Not every system can.
_WATCH_CLIENT = b"""
DO $$ BEGIN
    SET LOCAL client_connection_check_interval = '1s';
EXCEPTION WHEN invalid_parameter_value THEN
END $$;
"""


class _Installed(msgspec.Struct):
    version: int = 0
    oldest_reader: int = 0
    checksum: str = ""

    def is_behind(self) -> bool:
        if self.version == schema.version():
            return self.checksum != schema.checksum()
        return self.version < schema.version()


async def _installed(connection: Connection, name: str, timeout: float) -> _Installed:
    return await _read(lambda sql: connection.fetch(sql.encode(), timeout=timeout), name)


async def _read(fetch: _Fetch, name: str) -> _Installed:
    await _refuse_distributed(fetch, name)
    if not await fetch(f"SELECT ({schema.version_table(name)})"):
        return _Installed()
    row = await fetch(
        f'SELECT (SELECT CAST(to_json(v) AS text) FROM "{name}".schema_version v LIMIT 1)'
    )
    installed = msgspec.json.decode(row or b"{}", type=_Installed)
    if installed.oldest_reader > schema.version():
        raise failures.too_new(name, installed.version, schema.version())
    return installed


async def _refuse_distributed(fetch: _Fetch, name: str) -> None:
    """Citus lists the tables that it manages, and from version 12 the schemas that it shards."""
    if not await fetch("SELECT CAST(to_regclass('pg_catalog.pg_dist_partition') AS text)"):
        return
    ours = f"(SELECT oid FROM pg_namespace WHERE nspname = '{name}')"
    signs = [
        f"pg_dist_partition JOIN pg_class c ON c.oid = logicalrelid WHERE relnamespace = {ours}",
        # With this setting, the schema would be sharded as soon as it was made.
        f"current_setting('citus.enable_schema_based_sharding', true) s WHERE s = 'on'"
        f" AND {ours} IS NULL",
    ]
    if await fetch("SELECT CAST(to_regclass('pg_catalog.pg_dist_schema') AS text)"):
        signs.append(f"pg_dist_schema WHERE schemaid = {ours}")
    if await fetch(f"SELECT ({' UNION '.join(f'SELECT true FROM {sign}' for sign in signs)})"):
        raise SchemaError(
            f'Citus distributes the schema "{name}" or a table in it, or would. towpath cannot '
            "work there, because advisory locks, notifications and sequences are local to a node. "
            "Keep its tables as ordinary ones, in a schema that is not distributed."
        )


async def refuse_newer(connection: Connection, name: str, timeout: float) -> None:
    """After a call has missed its routine. A later release drops those that it cannot serve."""
    if (version := (await _installed(connection, name, timeout)).version) > schema.version():
        raise failures.too_new(name, version, schema.version())


async def check_copy(connection: Connection, name: str, timeout: float) -> None:
    """A new connection may lead to another copy of the database than the last one did."""
    await connection.fetch(
        as_procedure(name, query("check_copy_v1", reply=bytes)), (), timeout=timeout
    )
    connection.is_checked = True


async def verify(connection: Connection, name: str, timeout: float) -> None:
    if (await _installed(connection, name, timeout)).version < schema.version():
        raise failures.missing_schema(name)


async def is_behind(connection: Connection, name: str, timeout: float) -> bool:
    return (await _installed(connection, name, timeout)).is_behind()


async def migrate_within(fetch: Fetcher, name: str, timeout: float) -> bool:
    """In a caller's transaction. Returns whether there was anything to do."""
    if behind := (await _read(fetch, name)).is_behind():
        await fetch(schema.as_one_statement(name, timeout), replies=False)
    return behind


async def migrate(connection: Connection, name: str, timeout: float, *, is_asked: bool) -> bool:
    """Returns whether this call changed anything. It is one transaction, so a kill does no harm."""
    try:
        await connection.fetch(schema.opening(name).encode(), timeout=timeout)
        installed = await _installed(connection, name, timeout)  # another may have come first
        if not installed.is_behind():
            await connection.fetch(b"COMMIT", timeout=timeout)
            return False
        if not is_asked and 0 < installed.version < schema.OLDEST_WORKER:
            await _refuse_if_in_use(connection, name, installed.version, timeout)
        await connection.fetch(_WATCH_CLIENT, timeout=timeout)
        statement = schema.as_one_statement(name, timeout)
        await connection.fetch(
            f"{statement}; COMMIT".encode(), timeout=_MIGRATION_TIMEOUT + timeout
        )
    except BaseException:
        connection.close()  # which rolls back
        raise
    log.info('Migrated the schema "%s" to version %d', name, schema.version())
    return True


async def _refuse_if_in_use(
    connection: Connection, name: str, version: int, timeout: float
) -> None:
    """One laptop with a newer release must not stop a fleet."""
    users = f'SELECT true FROM "{name}"._online_worker'
    if version < schema.OLDEST_READER:  # its producers would stop too
        users += (
            " UNION ALL SELECT true FROM pg_stat_activity WHERE datname = current_database()"
            f""" AND (starts_with(query, 'CALL "{name}"._')"""
            " OR (application_name = 'towpath' AND backend_start IS NULL))"  # another role's
        )
    if await connection.fetch(f"SELECT ({users} LIMIT 1)".encode(), timeout=timeout):
        raise SchemaError(
            f'The schema "{name}" is at version {version}, and processes of an earlier release are '
            f"using it. They could not go on at version {schema.version()}, which this release "
            "needs, so nothing was changed. Stop them and run `towpath migrate`, or use their "
            "release here."
        )
