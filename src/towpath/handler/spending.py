"""A block that is granted amounts from quotas, and says what it really used."""

import contextlib
from collections.abc import Sequence
from types import TracebackType
from typing import Protocol, Self

from towpath.errors import Fatal, InvalidInput, LeaseLost, QuotaExhausted
from towpath.handler.run import Link, Run
from towpath.handler.waiting import Waiting
from towpath.model import checks, quota
from towpath.model.checks import Duration
from towpath.model.quota import Amount, Quota
from towpath.model.words import named, span
from towpath.runtime.blocking import Block
from towpath.storage.calls.quotas import Answer, Correction, Request
from towpath.storage.calls.wire import Fence
from towpath.storage.transport.spender import Spender


class OverLimit(InvalidInput, Fatal):
    """A request is larger than its quota's limit, so no amount of waiting would grant it."""


class Account(Protocol):
    """Where a Spending gets its grant: from the queue, or through running jobs."""

    def runs(self) -> list[Fence]: ...

    def inside(self) -> contextlib.AbstractContextManager[None]:
        """Lasts from the request to the end of the block."""

    async def request(self, request: Request) -> Answer: ...

    async def turn_away(self, answer: Answer) -> None:
        """Raises."""

    def correct(self, correction: Correction) -> None: ...

    async def flush(self) -> None: ...


class Spending(Block):
    """Use it with `async with`, or with `with` in blocking code. Entering it takes the amounts."""

    def __init__(
        self, account: Account, quotas: Quota | Sequence[Quota], amounts: dict[str, Amount]
    ) -> None:
        self._account = account
        self._request = Request(quota.quota_list(quotas), quota.amounts(amounts), account.runs())
        self._amounts = dict(self._request.amounts)
        self._draw: int | None = None
        self._exits: contextlib.ExitStack | None = None

    def settle(self, **amounts: Amount) -> None:
        """Gives the true amounts of these units. One that has no Rate is only recorded."""
        draw, exact = self._granted("settle"), quota.amounts(amounts)
        changes = {
            unit: amount - self._amounts.get(unit, 0)
            for unit, amount in exact.items()
            if amount != self._amounts.get(unit)
        }
        self._amounts |= exact
        if changes:
            self._account.correct(Correction(self._request, draw, changes))

    def cool_down(self, duration: Duration) -> None:
        """Nobody is granted these quotas for `duration` from now, as after a provider's 429."""
        seconds = checks.duration("cool_down's duration", duration)
        self._account.correct(Correction(self._request, self._granted("cool_down"), {}, seconds))

    def _granted(self, method: str) -> int:
        if self._draw is None:
            raise InvalidInput(f"Call {method} inside the block that spends.")
        return self._draw

    async def __aenter__(self) -> Self:
        if self._exits:
            raise InvalidInput("This Spending has been used. Call spend() again for each block.")
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._account.inside())
            answer = await self._account.request(self._request)
            if limit := answer.too_large:
                raise OverLimit(
                    f"{float(self._amounts[limit.unit]):,.15g} {limit.unit} is more than the quota "
                    f"{limit.quota!r} allows at all, which is {limit.rate_limit:,} in "
                    f"{span(limit.per)}. Ask for less at once, or raise the limit."
                )
            if answer.fenced:
                raise LeaseLost("This run no longer holds its lease, so it was granted nothing.")
            if answer.draw is None:
                await self._account.turn_away(answer)
            self._draw, self._exits = answer.draw, stack.pop_all()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._exits
        self._draw = None
        try:
            await self._account.flush()
        finally:
            self._exits.__exit__(kind, error, traceback)


class RunAccount:
    """Serves a job, or all the jobs of a batch. The first of them speaks for the others."""

    def __init__(self, links: Sequence[Link], waiting: Waiting) -> None:
        self._links = links
        self._ask = links[0].ask
        self._waiting = waiting

    def runs(self) -> list[Fence]:
        return [link.ask(Run.get_fence) for link in self._links]

    def inside(self) -> contextlib.AbstractContextManager[None]:
        return self._waiting.busy()

    async def request(self, request: Request) -> Answer:
        return await self._ask(Run.spend, request)

    async def turn_away(self, answer: Answer) -> None:
        # With no quota named, the database was out of reach, and no line has these jobs.
        await self._waiting.park(self._links, None if answer.short else answer.wait)

    def correct(self, correction: Correction) -> None:
        self._ask(Run.correct, correction)

    async def flush(self) -> None:
        await self._ask(Run.flush_corrections)


class QueueAccount(Spender):
    """Serves one block outside any job."""

    def runs(self) -> list[Fence]:
        return []

    def inside(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    async def turn_away(self, answer: Answer) -> None:
        wait = max(answer.wait, 0.001)
        raise QuotaExhausted(
            f"The quota {named(sorted(set(answer.short)))} has no room. Try again in {span(wait)}.",
            wait,
        )
