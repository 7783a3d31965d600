"""A provider's limits, and what the queue reports about them."""

import contextlib
import difflib
import functools
import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from numbers import Real
from typing import Any, SupportsFloat

from towpath.errors import InvalidInput
from towpath.model import checks
from towpath.model.checks import Duration
from towpath.model.options import Rate

Amount = SupportsFloat
Amounts = dict[str, Decimal]  # by unit; exact, so that corrections add up

_MOST_UNITS = 20
_MOST_QUOTAS = 100  # in one spend, since each takes a lock
_LARGEST_AMOUNT = 10**15


@dataclass(frozen=True, init=False)
class Quota:
    """Limits that all workers and queues share, a Rate for each unit that a provider counts:

    `Quota("llm", requests=Rate(500, per=60), tokens=Rate(90_000, per=60))`

    A job that would wait for longer than `max_wait` gets QuotaExhausted. Zero makes a budget.
    """

    name: str
    rates: Mapping[str, Rate]
    max_wait: float | None

    def __init__(self, name: str, /, *, max_wait: Duration | None = None, **rates: Rate) -> None:
        seconds = None if max_wait is None else checks.duration("max_wait", max_wait)
        vars(self).update(name=checks.name("A quota's name", name), rates=rates, max_wait=seconds)
        check_rates(rates)

    def __hash__(self) -> int:
        return hash(self.name)


@dataclass(frozen=True, slots=True)
class QuotaLane:
    """The jobs of one lane that are in a quota's line. `key` is None for those with no lane."""

    queue: str
    key: str | None
    waiting: int
    weight: int
    """Its cap. At equal priority, lanes share the quota in proportion to this."""
    oldest_wait: float


@dataclass(frozen=True, slots=True)
class QuotaInfo:
    """A quota's limits in force and what their windows hold just now, both by unit."""

    name: str
    limits: dict[str, Rate]
    used: dict[str, int | float]
    """What each unit's window holds just now."""
    spent: dict[str, int | float]
    """All that was ever spent, in units with no limit too."""
    overridden: list[str]
    """The units whose limits an operator has set."""
    cool_until: datetime | None
    waiting: int
    """How many jobs are in line. Counting stops at 10,000."""
    waiters: list[int]
    """The ids of the first ten of them."""
    oldest_wait: float
    lanes: list[QuotaLane] = field(default_factory=list)
    """The twenty lanes with the most jobs in line."""
    too_large: int = 0
    """How many of the waiting jobs ask for more than an override allows."""


def check_rates(rates: Mapping[str, object]) -> None:
    _check_units(rates)
    for unit, rate in rates.items():
        if not isinstance(rate, Rate):
            checks.refuse(f"The limit on {unit}", "a Rate, as in Rate(500, per=60)", rate)


def quota_list(quotas: object) -> list[Quota]:
    listed: list[Any] = list(quotas) if isinstance(quotas, list | tuple) else [quotas]
    if len(listed) > _MOST_QUOTAS:
        raise InvalidInput(f"A spend takes at most {_MOST_QUOTAS} quotas, not {len(listed):,}.")
    if not listed or not all(isinstance(quota, Quota) for quota in listed):
        checks.refuse("quota", "a Quota, or a list of them", quotas)
    if len({quota.name for quota in listed}) < len(listed):
        raise InvalidInput("A quota is in this list twice. Name each once.")
    return listed


def amounts(given: Mapping[str, object]) -> Amounts:
    _check_units(given)
    exact: Amounts = {}
    for unit, amount in given.items():
        number = math.nan
        if type(amount) is int and 0 <= amount <= _LARGEST_AMOUNT:
            exact[unit] = Decimal(amount)
            continue
        if isinstance(amount, Real | Decimal) and not isinstance(amount, bool):
            with contextlib.suppress(OverflowError, ValueError):
                number = float(amount)
        if not 0 <= number <= _LARGEST_AMOUNT:  # NaN fails this too
            checks.refuse(f"The amount of {unit}", "a number from 0 to 10**15", amount)
        exact[unit] = Decimal(str(number))
    return exact


def check_spend(quotas: list[Quota], units: Collection[str]) -> None:
    """Refuses the slips that would turn a limit off in silence."""
    check_spelling(units, [unit for quota in quotas for unit in quota.rates])
    for quota in quotas:
        if quota.rates and quota.rates.keys().isdisjoint(units):
            raise InvalidInput(
                f"This spend names no unit that the quota {quota.name!r} limits, so it would not "
                f"be limited at all. Give an amount of {' or '.join(quota.rates)}."
            )


def check_spelling(units: Iterable[str], limited: Collection[str]) -> None:
    for unit in units:
        if unit not in limited and (near := [it for it in limited if _is_slip(unit, it)]):
            raise InvalidInput(
                f"The unit {unit!r} has no limit, but {near[0]!r} has. If you meant that, correct "
                "it. If not, give this one a name that is less like it."
            )


@functools.lru_cache(maxsize=4096)
def _is_slip(unit: str, limited: str) -> bool:
    """A change of case, a plural, or one wrong letter. Short or numbered names differ that little
    on purpose, as rpm and tpm do.
    """
    names = (name.casefold().replace("_", "") for name in (unit, limited))
    one, other = (re.sub(r"e?s$|e$", "", re.sub(r"ies$", "y", name)) for name in names)
    if one == other:
        return True
    if max(len(one), len(other)) < 5 or re.sub(r"\d", "", one) == re.sub(r"\d", "", other):
        return False
    pairs = (one, other), (unit.casefold(), limited.casefold())
    return any(
        sum(block.size for block in difflib.SequenceMatcher(None, a, b).get_matching_blocks())
        >= max(len(a), len(b)) - 1
        for a, b in pairs
    )


def _check_units(units: Mapping[str, object]) -> None:
    if len(units) > _MOST_UNITS:
        raise InvalidInput(f"A quota has at most {_MOST_UNITS} units, but {len(units)} were given.")
    for unit in units:
        checks.name("A unit's name", unit)
