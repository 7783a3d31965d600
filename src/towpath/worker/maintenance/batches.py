"""Maintenance made of calls that each do one batch and say whether more is left."""

from collections.abc import Callable

from towpath.errors import DatabaseUnavailable, TowpathError
from towpath.storage.calls.operation import Operation
from towpath.storage.failures import ConnectionLost, TooSlow, Unreachable
from towpath.storage.transport.database import Database
from towpath.storage.transport.outage import MAINTENANCE_TIMEOUT, BatchSize

_ROUNDS = 4  # then the other services get their turn

Step = Callable[[int], Operation[bool]]


class Batches:
    def __init__(self, database: Database, largest_batches: dict[Step, int]) -> None:
        self._database = database
        self._batches = {step: BatchSize(size) for step, size in largest_batches.items()}

    async def perform(self) -> float | None:
        """A call that fails does not keep the other calls from being made."""
        left, failure = list(self._batches), None
        for _ in range(_ROUNDS):
            for step in list(left):
                try:
                    more = await self._do(step)
                except (ConnectionLost, Unreachable):
                    raise  # the others would only meet the same
                except TowpathError as error:
                    more, failure = False, failure or error
                if not more:
                    left.remove(step)
        if failure:
            raise failure
        return 0 if left else None

    async def _do(self, step: Step) -> bool:
        batch = self._batches[step]
        try:
            more = await self._database.execute(step(batch.size), timeout=MAINTENANCE_TIMEOUT)
        except TooSlow:
            if batch.size == 1:
                raise
            batch.failed()
            return True
        except DatabaseUnavailable:
            batch.failed()
            raise
        batch.succeeded()
        return more
