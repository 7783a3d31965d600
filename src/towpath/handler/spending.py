"""A block that is granted amounts from quotas, and says what it really used."""

import contextlib
import zlib
from collections.abc import Sequence
from concurrent.futures import Future
from types import TracebackType
from typing import NoReturn, Protocol, Self

from msgspec.structs import replace

from towpath.errors import Fatal, InvalidInput, QuotaExhausted, TowpathError
from towpath.handler.calls import Call, Scope
from towpath.handler.flow import Flow
from towpath.handler.lines import Place
from towpath.handler.port import Port, Spend
from towpath.handler.verdict import RELEASED
from towpath.model import checks, codec, quota
from towpath.model.checks import Duration
from towpath.model.quota import Amount, Quota
from towpath.model.words import named, span
from towpath.runtime.blocking import ENTER_IT, Block, Unused, result_of
from towpath.runtime.clock import monotonic
from towpath.runtime.reporting import log
from towpath.storage.calls.journal import Entry
from towpath.storage.calls.quotas import Answer, Correction, Ended, Request
from towpath.storage.calls.wire import Fence
from towpath.storage.transport import spending
from towpath.storage.transport.database import Database


class OverLimit(InvalidInput, Fatal):
    """A request is larger than its quota's limit, so no amount of waiting would grant it."""


class Account(Protocol):
    """Where a Spending gets its grant: from the queue, or through running jobs."""

    runs: list[Fence]
    draw: int | None  # None while nothing is booked

    async def enter(self, request: Request) -> None:
        """Raises if the request is not granted."""

    def refuse(self, slip: InvalidInput) -> NoReturn: ...

    def send(self, item: Correction | Ended) -> Future[Answer]: ...

    async def leave(self, corrections: list[Future[Answer]]) -> None: ...


class Spending(Block):
    """Use it with `async with`, or with `with` in blocking code. Entering it takes the amounts."""

    def __init__(
        self, account: Account, quotas: Quota | Sequence[Quota], amounts: dict[str, Amount]
    ) -> None:
        self._account = account
        try:
            self._request = Request(quota.quota_list(quotas), quota.amounts(amounts), account.runs)
            quota.check_spend(self._request.quotas, amounts)
        except InvalidInput as slip:
            account.refuse(slip)
        self._amounts = dict(self._request.amounts)
        self._is_used = self._is_inside = False
        self._corrections: list[Future[Answer]] = []

    def settle(self, **amounts: Amount) -> None:
        """Gives the true amounts of these units. One that has no Rate is only recorded."""
        draw, exact = self._granted("settle"), quota.amounts(amounts)
        try:
            quota.check_spelling(exact, [u for each in self._request.quotas for u in each.rates])
        except InvalidInput as slip:
            self._account.refuse(slip)
        if draw is None:
            return
        changes = {
            unit: amount - self._amounts.get(unit, 0)
            for unit, amount in exact.items()
            if amount != self._amounts.get(unit)
        }
        self._amounts |= exact
        if changes:
            self._correct(Correction(self._request, draw, changes))

    def cool_down(self, duration: Duration) -> None:
        """Nobody is granted these quotas for `duration` from now, as after a provider's 429."""
        seconds = checks.duration("cool_down's duration", duration)
        if (draw := self._granted("cool_down")) is not None:
            self._correct(Correction(self._request, draw, {}, seconds))

    def _granted(self, method: str) -> int | None:
        """None if the block is only going over steps that an earlier run has paid for."""
        if not self._is_inside:
            raise InvalidInput(f"Call {method} inside the block that spends.")
        return self._account.draw

    def _correct(self, correction: Correction) -> None:
        # Sent at once, since others may be waiting for the room, or about to meet the same 429.
        self._corrections.append(sent := self._account.send(correction))
        sent.add_done_callback(_warn_if_lost)

    async def __aenter__(self) -> Self:
        if self._is_used:
            raise InvalidInput("This Spending has been used. Call spend() again for each block.")
        await self._account.enter(self._request)
        self._is_used = self._is_inside = True
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._is_inside = False
        await self._account.leave(self._corrections)
        is_known = all(sent.done() and not sent.exception() for sent in self._corrections)
        # A call that was cancelled may still be on its way to the provider.
        if is_known and self._account.draw and (error is None or isinstance(error, Exception)):
            self._account.send(Ended(self._request, self._account.draw, self._amounts))


def _warn_if_lost(sent: Future[Answer]) -> None:
    if error := sent.exception():
        log.warning("A quota was not corrected, so it keeps the estimate. %s", error)


async def _until_sent(corrections: list[Future[Answer]]) -> None:
    for sent in corrections:
        with contextlib.suppress(TowpathError):  # the work is done, and must not be repeated
            await result_of(sent)


def _check_size(request: Request, answer: Answer) -> None:
    if limit := answer.too_large:
        raise OverLimit(
            f"{float(request.amounts[limit.unit]):,.15g} {limit.unit} is more than the quota "
            f"{limit.quota!r} allows at all, which is {limit.rate_limit:,} in "
            f"{span(limit.per)}. Ask for less at once, or raise the limit."
        )


def _exhausted(names: list[str], answer: Answer) -> QuotaExhausted:
    wait, short = max(answer.wait, 0.001), named(sorted(set(names)))
    return QuotaExhausted(f"The quota {short} has no room. Try again in {span(wait)}.", wait)


class RunAccount(Scope):
    """Serves one block of a job, or of all the jobs of a batch, for which the first speaks.

    A block in which a step was stored has an entry in the journal. A later run books nothing for it
    until a step inside it really runs.
    """

    draw: int | None = None
    _entry: Entry | None = None
    _is_booking = False

    def __init__(self, flow: Flow, others: Sequence[Port], cursor: object) -> None:
        self._flow = flow
        self._cursor = cursor
        self._others = others
        self.runs = [port.fence for port in (flow.port, *others)]

    def refuse(self, slip: InvalidInput) -> NoReturn:
        self._flow.refuse(str(slip))

    async def enter(self, request: Request) -> None:
        flow, self._request = self._flow, request
        flow.unentered.pop(self, None)
        flow.check()
        flow.add_scope(self)
        try:
            if not self._others:
                self._entry = await flow.spend_entry(self._name())
            if self._entry is None:
                await self._book()
            elif self._entry.status != "ok":
                await self._book_or_fail(self._entry)
        except BaseException:
            flow.remove_scope(self)
            raise
        self.open()

    async def _book_or_fail(self, entry: Entry) -> None:
        """The handler may catch QuotaExhausted and go on, so that is stored, as a step's is."""
        flow = self._flow
        (call := flow.new_call()).entry = entry
        if entry.status == "open":
            try:
                await self._book()
                return
            except QuotaExhausted as error:
                flow.store_failure(call, codec.encode("error", [str(error), error.retry_after]))
        flow.fail(call, QuotaExhausted(*codec.decode("error", await flow.answer(call))))

    def _name(self) -> str:
        """Blocks have no names, so they are counted. A cursor makes a run skip some of them."""
        name = ", ".join(each.name for each in self._request.quotas)
        if self._cursor is None:
            return name
        return f"{name} at {zlib.crc32(codec.encode('cursor', self._cursor).encode())}"

    async def _book(self) -> None:
        flow, request, began = self._flow, self._request, monotonic()
        place = Place(flow, "quota", self._others)
        while True:
            if (turn := place.asking()) != request.turn:
                request = replace(request, turn=turn)
            answer = None
            try:
                answer = await flow.reply_to(Spend(request))
            finally:
                # One that has waited may have been let on by another, and so have had no ticket.
                if (answer and answer.left) or (request.again and not (answer and answer.short)):
                    place.left([each.name for each in request.quotas])
            _check_size(request, answer)
            if answer.fenced:
                flow.stop(RELEASED)
            if answer.exhausted:
                raise _exhausted([answer.exhausted], answer)
            if answer.draw is not None:
                self.draw = answer.draw
                with flow.lock:
                    flow.grants[self], flow.has_moved_on = Call(None).step, True
                flow.check()
                return
            await place.wait(sorted(set(answer.short)))
            request = replace(request, again=True, waited=monotonic() - began)

    async def before_step(self) -> None:
        while self._is_booking:  # for another step of the block
            await self._flow.until(self._flow.new_call(), lambda: not self._is_booking)
        if self.draw is None:
            self._is_booking = True
            try:
                await self._book()
            finally:
                self._is_booking = False
                self._flow.changed()

    def after_step(self) -> None:
        self._flow.grants.pop(self, None)
        if self._entry and self._entry.value is None and self._entry.turn is None:
            self._flow.journal.store(self._entry, "ok", "null")

    def send(self, item: Correction | Ended) -> Future[Answer]:
        return self._flow.port.send(Spend(item))

    async def leave(self, corrections: list[Future[Answer]]) -> None:
        self.close()
        try:
            # An interrupted handler has to end on time even with the database out of reach.
            if corrections and not self._flow.port.interruption:
                with self._flow.holding():
                    await _until_sent(corrections)
        finally:
            self._flow.remove_scope(self)


class QueueAccount:
    """Serves one block outside any job."""

    draw: int | None = None

    def __init__(self, database: Database) -> None:
        self._database = database
        self._unentered = Unused("queue.spend", ENTER_IT)
        self.runs: list[Fence] = []

    def refuse(self, slip: InvalidInput) -> NoReturn:
        self._unentered.name = None
        raise slip

    async def enter(self, request: Request) -> None:
        self._unentered.name = None
        answer = await result_of(spending.send(self._database, request))
        _check_size(request, answer)
        if answer.draw is None:
            raise _exhausted([answer.exhausted] if answer.exhausted else answer.short, answer)
        self.draw = answer.draw

    def send(self, item: Correction | Ended) -> Future[Answer]:
        return spending.send(self._database, item)

    async def leave(self, corrections: list[Future[Answer]]) -> None:
        await _until_sent(corrections)
