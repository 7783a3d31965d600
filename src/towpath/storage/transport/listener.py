"""Listens for notifications. They only cut latency: polling guarantees that no job is missed."""

import asyncio
import secrets
from collections.abc import Callable

from towpath.errors import TowpathError
from towpath.runtime.reactor import wait_for
from towpath.runtime.reporting import log
from towpath.storage.calls import work
from towpath.storage.failures import NoRoom, ReadOnly
from towpath.storage.transport.connection import Connection
from towpath.storage.transport.database import Database
from towpath.storage.transport.pool import REFUSAL_LASTS

_PING_INTERVAL = 10
_TIMEOUT = 5
_LONGEST_PAUSE = 300

# The server keeps every notification until all listeners have it, and once that store is full no
# job can be enqueued. So it must drop a listener that is frozen or gone.
_DROP_IF_SILENT = b"SET idle_session_timeout = '60s'; SET tcp_user_timeout = '60s'"


class Listener:
    def __init__(
        self,
        database: Database,
        on_notification: Callable[[str, str], None],
        on_listen: Callable[[], None],
    ) -> None:
        """`on_listen` is called each time that listening begins, as some may have been missed."""
        self._database = database
        self._on_notification = on_notification
        self._on_listen = on_listen
        self.listening = False

    async def run(self) -> None:
        warned, pause = False, _TIMEOUT
        while True:
            try:
                await self._listen()
            except NoRoom:
                await asyncio.sleep(REFUSAL_LASTS)  # the calls need the room more
                continue
            except TowpathError:
                await asyncio.sleep(0.5)  # the worker's other parts report an outage
                continue
            if not warned:
                warned = True
                log.warning(
                    "Notifications do not reach this worker, as happens behind a pooler in "
                    "transaction mode. It finds new jobs by polling alone."
                )
            # Soon at first: in a failover, the probe may merely have gone to another server.
            await asyncio.sleep(pause)
            pause = min(pause * 4, _LONGEST_PAUSE)

    async def _listen(self) -> None:
        """Returns only if notifications do not get through."""
        connection = await self._database.connect(_TIMEOUT)
        try:
            if not await self._hears(connection):
                return
            connection.on_notify = self._pass_on
            await connection.fetch(_DROP_IF_SILENT, timeout=_TIMEOUT)
            await self._ping(connection)
            self.listening = True
            self._on_listen()
            while True:
                await wait_for(connection.closed, _PING_INTERVAL)
                await self._ping(connection)
        finally:
            self.listening = False
            connection.close()

    async def _ping(self, connection: Connection) -> None:
        # A server that has stopped being the primary still takes a LISTEN, but has nothing to tell.
        ping = f'LISTEN "{self._database.settings.schema}"; SHOW transaction_read_only'
        if await connection.fetch(ping.encode(), timeout=_TIMEOUT) == b"on":
            raise ReadOnly("The server is read-only.")

    async def _hears(self, connection: Connection) -> bool:
        # On a channel of its own: a LISTEN that a pooler keeps is then never notified again.
        channel = f"towpath_probe_{secrets.token_hex(8)}"
        heard = asyncio.Event()
        connection.on_notify = lambda name, _: heard.set() if name == channel else None
        await connection.fetch(f"LISTEN {channel}".encode(), timeout=_TIMEOUT)
        notify = work.probe(channel)
        await self._database.execute(notify, timeout=_TIMEOUT)
        for _ in range(30):  # in steps, so that a pause of this process is not taken for silence
            await wait_for(heard, 0.1)
        answered = heard.is_set()
        # This also tells a dead connection from a deaf one.
        await connection.fetch(f"UNLISTEN {channel}".encode(), timeout=_TIMEOUT)
        return answered

    def _pass_on(self, channel: str, payload: str) -> None:
        kind, _, subject = payload.partition(":")
        self._on_notification(kind, subject)
