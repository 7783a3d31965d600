"""Sends all that a process has to say about quotas in shared round trips."""

from concurrent.futures import Future

from towpath.model import checks
from towpath.runtime.blocking import promise
from towpath.storage.calls import quotas
from towpath.storage.transport.coalescer import coalescer_for
from towpath.storage.transport.database import Database

_SIZE_OF_A_LOCK = 4096  # as the coalescer counts bytes, so that one call locks about 1,000 quotas

_SENT: Future[quotas.Answer] = promise()
_SENT.set_result(quotas.Answer())


def send(database: Database, item: quotas.Item) -> Future[quotas.Answer]:
    shared = coalescer_for(database, quotas.spend)
    named = item.quotas if isinstance(item, quotas.Request) else item.request.quotas
    size = _SIZE_OF_A_LOCK * len(named)
    if not isinstance(item, quotas.Ended):
        return shared.submit(item, size)
    # Being late only makes the grant count for that much longer, so it waits for company.
    spans = [checks.seconds(rate.per) for quota in named for rate in quota.rates.values()]
    if spans:
        shared.send_along(item, size, min(min(spans) / 50, 0.1))
    return _SENT


async def flush(database: Database) -> None:
    await coalescer_for(database, quotas.spend).flush()
