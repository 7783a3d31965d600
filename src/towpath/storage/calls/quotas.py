"""Spending quotas, and leaving the line of a quota or a named lease."""

from collections import defaultdict
from collections.abc import Mapping
from decimal import Decimal
from typing import Literal

import msgspec
from msgspec import Struct

from towpath.model import checks
from towpath.model.options import UNSET, Rate, stored_limits
from towpath.model.quota import Amounts, Quota, QuotaInfo
from towpath.model.records import Page
from towpath.storage.calls import read
from towpath.storage.calls.operation import Operation, decoder, operation, query, reading
from towpath.storage.calls.wire import Fence

_encode = msgspec.json.Encoder(decimal_format="number").encode

Turn = Literal["continuing", "staying", "waiting"]  # sql/lines/tickets.sql explains them
_ByDraw = dict[tuple[str, str, int], Decimal]  # by quota, unit and draw


class Request(Struct, frozen=True):
    """Asks for the amounts from each of the quotas, for some runs or for a caller outside any."""

    quotas: list[Quota]
    amounts: Amounts
    runs: list[Fence]
    again: bool = False  # it was turned away before, in this same run
    waited: float = 0  # since then
    turn: Turn = "waiting"


class Correction(Struct, frozen=True):
    """A change to a request that was granted. Its amounts are differences."""

    request: Request
    draw: int
    amounts: Amounts = {}
    cool_down: float = 0


class Ended(Struct, frozen=True):
    """The block of a request is over, so its margin can end. These were its final amounts."""

    request: Request
    draw: int
    amounts: Amounts


Item = Request | Correction | Ended


class Limit(Struct):
    quota: str
    unit: str
    rate_limit: int
    per: float


class Answer(Struct):
    """A request was granted if it has a draw, and otherwise the other fields say why not."""

    draw: int | None = None
    short: list[str] = []  # the quotas that have no room for it
    wait: float = 0
    exhausted: str | None = None  # the quota whose max_wait it would pass
    too_large: Limit | None = None
    fenced: bool = False
    left: bool = False  # its run had a place in a line, and no longer has


_NO_ANSWER = Answer()


def spend(items: list[Item]) -> Operation[list[Answer]]:
    """All but requests apply first, and get an empty answer."""
    names: set[str] = set()
    limits: dict[tuple[str, str], Rate] = {}
    cool_downs: dict[str, float] = {}
    changes: _ByDraw = defaultdict(Decimal)
    ended: _ByDraw = defaultdict(Decimal)
    requests, settled = [], []
    for item in items:
        if isinstance(item, Request):
            requests.append(_asking(item))
            for quota in item.quotas:
                names.add(quota.name)
                limits.update({(quota.name, unit): rate for unit, rate in quota.rates.items()})
        elif isinstance(item, Ended):
            for quota in item.request.quotas:
                names.add(quota.name)
                for unit in quota.rates:
                    ended[quota.name, unit, item.draw] += item.amounts.get(unit, 0)
        else:
            settled.append(_described(item.request, item.amounts))
            for quota in item.request.quotas:
                names.add(quota.name)
                if item.cool_down:
                    cool_downs[quota.name] = max(item.cool_down, cool_downs.get(quota.name, 0))
                for unit, amount in item.amounts.items():
                    changes[quota.name, unit, item.draw] += amount

    def answers(reply: bytes) -> list[Answer]:
        given = iter(reading(list[Answer])(reply))
        return [next(given) if isinstance(item, Request) else _NO_ANSWER for item in items]

    return operation(
        "spend_v1",
        sorted(names),
        _encode(
            [{"quota": q, "unit": u, **stored_limits(UNSET, r)} for (q, u), r in limits.items()]
        ),
        cool_downs,
        _by_draw(changes),
        _encode(settled),
        _encode(requests),
        _by_draw(ended) if ended else None,
        reply=answers,
    )


def _by_draw(amounts: _ByDraw) -> bytes:
    return _encode(
        [{"quota": q, "unit": u, "draw": d, "amount": n} for (q, u, d), n in amounts.items()]
    )


def _described(request: Request, amounts: Amounts) -> dict[str, object]:
    declared = {quota.name: list(quota.rates) for quota in request.quotas}
    return {"quotas": declared, "amounts": amounts, "runs": request.runs}


def _asking(request: Request) -> dict[str, object]:
    asking = _described(request, request.amounts)
    if request.again:
        asking["again"], asking["waited"] = True, request.waited
    if request.turn != "waiting":
        asking["turn"] = request.turn
    for quota in request.quotas:
        if quota.max_wait is not None:
            asking["max_wait"] = {
                each.name: each.max_wait for each in request.quotas if each.max_wait is not None
            }
            break
    return asking


def set_quota(name: str, rates: Mapping[str, Rate | None]) -> Operation[bool]:
    return operation(
        "set_quota_v1",
        checks.name("A quota's name", name),
        {unit: stored_limits(UNSET, rate) for unit, rate in rates.items()},
        reply=reading(bool),
        repeatable=True,
    )


def get_quotas(limit: int, after: str | None) -> Operation[Page[QuotaInfo]]:
    return read.listing("get_quotas_v1", limit=limit, after=after, item=reading(QuotaInfo))


def get_quota(name: str) -> Operation[QuotaInfo | None]:
    name = checks.name("A quota's name", name)
    return query("get_quota_v1", name, reply=decoder(QuotaInfo | None))


def leave_lines(runs: list[Fence], kind: str, names: list[str]) -> Operation[bool]:
    return query("leave_lines_v1", _encode(runs), kind, names, reply=reading(bool))


def asking_for_more(name: str, limits: dict[str, int]) -> Operation[int]:
    return query("asking_for_more_v1", name, limits, reply=reading(int))
