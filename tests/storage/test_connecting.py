"""A worker stops by cancelling its parts, so it would wait for ever for one that did not notice."""

import asyncio
import gc
import itertools
import time

import psycopg

from towpath.storage.locate.location import locate
from towpath.storage.transport.connection import Connection

from tests.support import BACKENDS, PATIENCE, until


async def test_connecting_can_be_cancelled_at_any_moment(empty_url):
    location = locate(empty_url)
    for turns in itertools.count():
        opening = asyncio.create_task(Connection.open(location, "towpath", PATIENCE))
        for _ in range(turns):
            await asyncio.sleep(0)
            # Gives the server time to answer, so that every try goes through the same few turns.
            time.sleep(0.002)
        if not opening.cancel():
            opening.result().close()
            break
        await asyncio.wait([opening])
        assert opening.cancelled(), f"a cancellation after {turns} turns of the loop was lost"
    gc.collect()  # psycopg 3.2 leaves a connection that it had only begun to the collector
    with psycopg.connect(empty_url, autocommit=True) as watcher:
        await until(lambda: watcher.execute(f"SELECT count(*) {BACKENDS}").fetchone() == (0,))
