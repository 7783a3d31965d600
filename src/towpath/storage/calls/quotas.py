"""Spending quotas, and waiting in line for a named lease."""

from collections import defaultdict
from collections.abc import Mapping
from decimal import Decimal

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from towpath.model import checks
from towpath.model.options import UNSET, Rate, stored_limits
from towpath.model.quota import Amounts, Quota, QuotaInfo
from towpath.model.records import Page
from towpath.storage.calls import read
from towpath.storage.calls.operation import Operation, operation, reading
from towpath.storage.calls.wire import Fence

_encode = msgspec.json.Encoder(decimal_format="number").encode


class Request(Struct, frozen=True):
    """Asks for the amounts from each of the quotas, for some runs or for a caller outside any."""

    quotas: list[Quota]
    amounts: Amounts
    runs: list[Fence]
    again: bool = False  # it was turned away before, in this same run


class Correction(Struct, frozen=True):
    """A change to a request that was granted. Its amounts are differences."""

    request: Request
    draw: int
    amounts: Amounts = {}
    cool_down: float = 0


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
    too_large: Limit | None = None
    fenced: bool = False


class LeaseRequest(Struct, frozen=True):
    fence: Fence
    name: str
    limit: int


def spend(items: list[Request | Correction]) -> Operation[list[Answer]]:
    """Corrections apply first, and get an empty answer."""
    names: set[str] = set()
    limits: dict[tuple[str, str], Rate] = {}
    cool_downs: dict[str, float] = {}
    changes: dict[tuple[str, str, int], Decimal] = defaultdict(Decimal)
    requests, settled = [], []
    for item in items:
        if isinstance(item, Request):
            requests.append(_described(item, item.amounts))
            for quota in item.quotas:
                names.add(quota.name)
                limits.update({(quota.name, unit): rate for unit, rate in quota.rates.items()})
            continue
        settled.append(_described(item.request, item.amounts))
        for quota in item.request.quotas:
            names.add(quota.name)
            if item.cool_down:
                cool_downs[quota.name] = max(item.cool_down, cool_downs.get(quota.name, 0))
            for unit, amount in item.amounts.items():
                changes[quota.name, unit, item.draw] += amount

    def answers(reply: bytes) -> list[Answer]:
        given = iter(reading(list[Answer])(reply))
        return [next(given) if isinstance(item, Request) else Answer() for item in items]

    return operation(
        "spend_v1",
        sorted(names),
        _encode(
            [{"quota": q, "unit": u, **stored_limits(UNSET, r)} for (q, u), r in limits.items()]
        ),
        cool_downs,
        _encode(
            [{"quota": q, "unit": u, "draw": d, "amount": n} for (q, u, d), n in changes.items()]
        ),
        _encode(settled),
        _encode(requests),
        reply=answers,
    )


def _described(request: Request, amounts: Amounts) -> dict[str, object]:
    declared = {quota.name: list(quota.rates) for quota in request.quotas}
    return {"quotas": declared, "amounts": amounts, "runs": request.runs, "again": request.again}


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


def wait_for_leases(requests: list[LeaseRequest]) -> Operation[list[bool]]:
    described = [
        {**asdict(each.fence), "name": each.name, "limit": each.limit} for each in requests
    ]
    return operation(
        "wait_for_leases_v1", _encode(described), reply=reading(list[bool]), repeatable=True
    )
