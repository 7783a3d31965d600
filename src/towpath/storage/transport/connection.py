"""One connection, on the reactor, where every call has a deadline.

psycopg connects; calls then go through its libpq binding. Its cursors have no client-side deadline,
and cancelling one waits for the very server that has stopped answering.
"""

import asyncio
import os
import select
import socket
from collections.abc import Callable, Mapping, Sequence

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_attempts_async, conninfo_to_dict, make_conninfo

from towpath.errors import ConfigurationError, InvalidInput, TowpathError
from towpath.runtime.platform import can_wait_on_sockets
from towpath.storage import failures
from towpath.storage.locate.location import Location
from towpath.storage.transport.deadline import Deadline

_DEFAULTS = {
    "fallback_application_name": "towpath",
    # After a failover, this is what finds the primary among several hosts.
    "target_session_attrs": "read-write",
    # Keeps an idle connection alive in NAT tables, and finds a dead one within a minute.
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "keepalives_count": "3",
}
_VARIABLES = {
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "target_session_attrs": "PGTARGETSESSIONATTRS",
}
_TLS_RETRY = 0.02


class Connection:
    def __init__(self, owner: psycopg.AsyncConnection[object], schema: str) -> None:
        self._owner = owner
        self._pg = owner.pgconn
        self._schema = schema
        self._set_role: bytes | None = None
        self._loop = asyncio.get_running_loop()
        # libpq closes its own descriptor on an error, before it could be taken out of the selector.
        self._socket = socket.dup(self._pg.socket)
        self._reply: asyncio.Future[None] | None = None
        self._results: list[pq.abc.PGresult] = []
        self._is_begun = False  # a borrower has sent a statement, and `fetch` is to finish it
        self._read_again: asyncio.TimerHandle | None = None
        self.is_checked = False  # the schema that it leads to was found whole
        self.on_notify: Callable[[str, str], None] | None = None
        self.closed = asyncio.Event()
        # Always reading, so that a connection which dies while idle is known to be dead.
        self._loop.add_reader(self._socket, self._read)

    @classmethod
    async def open(
        cls, location: Location, schema: str, timeout: float, role: str | None = None
    ) -> "Connection":
        deadline = Deadline(timeout)
        given = {
            **{name: os.environ[key] for name, key in _VARIABLES.items() if os.environ.get(key)},
            **conninfo_to_dict(location.conninfo),
        }
        settings = {**_DEFAULTS, **given, "client_encoding": "UTF8"}
        try:
            connection = cls(await _connect(location, settings, deadline), schema)
        except failures.NotAdmitted as error:
            if "target_session_attrs" in given or "session is read-only" not in str(error):
                raise
            # PgBouncer repeats what its first server said, even after a promotion. So ask.
            anyway = {**settings, "target_session_attrs": "any"}
            connection = cls(await _connect(location, anyway, deadline), schema)
            ask = b"SHOW transaction_read_only"
            if await connection.fetch(ask, timeout=deadline.for_reply()) != b"off":
                connection.close()
                raise
        if role is not None:
            await connection._assume(role, deadline.for_reply())
        return connection

    async def _assume(self, role: str, timeout: float) -> None:
        set_role = b'SET ROLE "%s"' % role.replace('"', '""').encode()
        try:
            await self.fetch(set_role, timeout=timeout)
        except (InvalidInput, ConfigurationError) as error:
            self.close()
            raise ConfigurationError(f"Cannot act as the role {role!r}. {error}") from None
        self._set_role = set_role

    async def fetch(
        self, sql: bytes, arguments: Sequence[bytes | None] | None = None, *, timeout: float
    ) -> bytes | None:
        """The first value of the last result. With no arguments, `sql` may be a whole script.

        If a borrower has begun the statement, it is not sent again.
        """
        if self.closed.is_set():
            raise failures.connection_lost("it was closed")
        self._reply = reply = self._loop.create_future()
        results, is_begun, self._is_begun = self._results, self._is_begun, False
        deadline = self._loop.call_later(timeout, self.close, f"no reply in {timeout:.3g} seconds")
        try:
            if is_begun:
                self._read()
            else:
                self._send(sql, arguments)
            self._write()
            await reply
        except psycopg.OperationalError as error:
            self._reply = None
            self.close()
            raise failures.connection_lost(str(error)) from None
        except asyncio.CancelledError:
            self.close()
            raise
        finally:
            deadline.cancel()
            self._reply, self._results = None, []
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise self._failure(result)
        return results[-1].get_value(0, 0) if results[-1].ntuples else None

    def _send(self, sql: bytes, arguments: Sequence[bytes | None] | None) -> None:
        """A pooler may give each transaction another of the server's connections, so the role is
        set again with each. It stays set, as Django leaves it and counts on finding it.
        """
        set_role = self._pg.transaction_status == pq.TransactionStatus.IDLE and self._set_role
        if arguments is None:
            self._pg.send_query(b"%s; %s" % (set_role, sql) if set_role else sql)
        elif not set_role:
            self._pg.send_query_params(sql, list(arguments))
        else:
            # A pooler keeps a pipeline together. A procedure can commit only if it begins its own
            # transaction, so the role is set in an earlier one.
            self._pg.enter_pipeline_mode()
            for statement in (b"BEGIN", set_role, b"COMMIT"):
                self._pg.send_query_params(statement, None)
            self._pg.send_query_params(sql, list(arguments))
            self._pg.pipeline_sync()

    # While it is on loan, the reactor leaves it alone, and any one thread may use it.

    def can_be_lent(self) -> bool:
        return self.is_checked and self._set_role is None and can_wait_on_sockets()

    def lend(self) -> None:
        self._loop.remove_reader(self._socket)

    def take_back(self) -> None:
        if self._is_begun or self.is_quiet():
            self._loop.add_reader(self._socket, self._read)
        else:
            self.close()

    def is_quiet(self) -> bool:
        """A server speaks to an idle connection only to say that it is closing it."""
        return not is_readable(self._socket, 0)

    def fileno(self) -> int:
        return self._socket

    def begin(self, sql: bytes, arguments: Sequence[bytes | None]) -> bool:
        """Returns whether all of it has gone out."""
        self._is_begun = True
        try:
            self._send(sql, arguments)
            return not self._pg.flush()
        except psycopg.OperationalError:
            return False

    def collect(self) -> bytes | None:
        """The reply, if it has come whole and well. Anything else is left for `fetch` to judge."""
        try:
            self._pg.consume_input()
            while not self._pg.is_busy():
                if self._take_result():
                    break
            else:
                return None
        except psycopg.OperationalError:
            return None
        if [result.status for result in self._results] != [pq.ExecStatus.TUPLES_OK]:
            return None
        self._is_begun = False
        return self._results.pop().get_value(0, 0)

    def close(self, reason: str = "it was closed") -> None:
        if self.closed.is_set():
            return
        self.closed.set()
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        socket.close(self._socket)
        self._pg.finish()
        if self._reply and not self._reply.done():
            self._reply.set_exception(failures.connection_lost(reason))

    def _failure(self, result: pq.abc.PGresult) -> TowpathError:
        sqlstate = result.error_field(pq.DiagnosticField.SQLSTATE)
        message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        error = failures.from_reply(
            sqlstate.decode() if sqlstate else None, message.decode(errors="replace"), self._schema
        )
        if isinstance(error, failures.ConnectionLost | failures.ReadOnly):
            self.close()
        return error

    def _write(self, waited: bool = False) -> None:
        if self.closed.is_set():
            return
        try:
            if self._pg.flush():
                self._loop.add_writer(self._socket, self._write, True)
            elif waited:
                self._loop.remove_writer(self._socket)
        except psycopg.OperationalError as error:
            self.close(str(error))

    def _take_result(self) -> bool:
        """Returns whether the reply is whole."""
        result = self._pg.get_result()
        if result is None:  # in a pipeline, this only parts one statement's results from the next's
            return not self._pg.pipeline_status or self._pg.status == pq.ConnStatus.BAD
        if result.status != pq.ExecStatus.PIPELINE_SYNC:
            self._results.append(result)
            return False
        self._pg.exit_pipeline_mode()
        if self._pg.transaction_status != pq.TransactionStatus.IDLE:  # the role was refused
            raise psycopg.OperationalError("its role could no longer be set")
        return True

    def _read(self) -> None:
        if self._read_again:
            self._read_again.cancel()
        if self.closed.is_set():
            return
        try:
            self._pg.consume_input()
            while self._reply and not self._reply.done() and not self._pg.is_busy():
                if self._take_result():
                    self._reply.set_result(None)
            while notice := self._pg.notifies():
                if self.on_notify:
                    self.on_notify(notice.relname.decode(), notice.extra.decode())
            if self._reply and not self._reply.done() and self._pg.ssl_in_use:
                # libpq may take only part of a TLS record. The rest then waits inside OpenSSL, and
                # the socket gives no sign of it.
                self._read_again = self._loop.call_later(_TLS_RETRY, self._read)
        except psycopg.OperationalError as error:
            self.close(str(error))


def is_readable(descriptor: int, within: float) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(within * 1000))


async def _connect(
    location: Location, settings: Mapping[str, str | int | None], deadline: Deadline
) -> psycopg.AsyncConnection[object]:
    """Tries each address in turn, with an equal share of the time that is left. So a silent host
    leaves time for the next, and a lone server that is waking up gets all of it.
    """
    where = f"{location.description} (from {location.source})"
    reasons = []
    try:
        async with asyncio.timeout(deadline.left()):
            attempts = await conninfo_attempts_async(dict(settings))
        for tried, attempt in enumerate(attempts):
            sharing = 1 if "connect_timeout" in attempt else len(attempts) - tried
            share = deadline.left() / sharing
            conninfo = make_conninfo("", **{"connect_timeout": int(share) + 2, **attempt})
            try:
                async with asyncio.timeout(share):
                    return await _attempt(conninfo)
            except psycopg.OperationalError as error:
                reasons.append(str(error))
            except TimeoutError:
                reasons.append("connection timeout expired")
    except psycopg.OperationalError as error:
        reasons.append(str(error))
    except TimeoutError:
        reasons.append("its name was not resolved in time")
    except (psycopg.Error, UnicodeError) as error:
        raise ConfigurationError(f"Cannot use {where}: {location.redact(str(error))}") from None
    raise failures.from_connecting(location.redact("\n".join(reasons)), where) from None


async def _attempt(conninfo: str) -> psycopg.AsyncConnection[object]:
    """In a task of its own, since psycopg 3.2 on Python 3.11 can swallow a cancellation and go on.
    Its caller would then miss a deadline, or keep a worker from stopping.
    """

    def discard(_: object) -> None:
        if not (connecting.cancelled() or connecting.exception()):
            connecting.result().pgconn.finish()

    connecting = asyncio.create_task(psycopg.AsyncConnection.connect(conninfo, autocommit=True))
    try:
        await asyncio.wait([connecting])
    except asyncio.CancelledError:
        connecting.cancel()
        connecting.add_done_callback(discard)
        raise
    return connecting.result()
