"""A provider's limits, and what the queue reports about them."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from numbers import Real
from typing import Any, SupportsFloat

from towpath.errors import InvalidInput
from towpath.model import checks
from towpath.model.options import Rate

Amount = SupportsFloat
Amounts = dict[str, Decimal]  # by unit; exact, so that corrections add up

_MOST_UNITS = 20
_LARGEST_AMOUNT = 10**15


@dataclass(frozen=True, init=False)
class Quota:
    """Limits that all workers and queues share, a Rate for each unit that a provider counts:

    `Quota("llm", requests=Rate(500, per=60), tokens=Rate(90_000, per=60))`
    """

    name: str
    rates: Mapping[str, Rate]

    def __init__(self, name: str, /, **rates: Rate) -> None:
        vars(self).update(name=checks.name("A quota's name", name), rates=rates)
        check_rates(rates)

    def __hash__(self) -> int:
        return hash(self.name)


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


def check_rates(rates: Mapping[str, object]) -> None:
    _check_units(rates)
    for unit, rate in rates.items():
        if not isinstance(rate, Rate):
            checks.refuse(f"The limit on {unit}", "a Rate, as in Rate(500, per=60)", rate)


def quota_list(quotas: object) -> list[Quota]:
    listed: list[Any] = list(quotas) if isinstance(quotas, list | tuple) else [quotas]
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
        if isinstance(amount, Real | Decimal) and not isinstance(amount, bool):
            with contextlib.suppress(OverflowError, ValueError):
                number = float(amount)
        if not 0 <= number <= _LARGEST_AMOUNT:  # NaN fails this too
            checks.refuse(f"The amount of {unit}", "a number from 0 to 10**15", amount)
        exact[unit] = Decimal(str(number))
    return exact


def _check_units(units: Mapping[str, object]) -> None:
    if len(units) > _MOST_UNITS:
        raise InvalidInput(f"A quota has at most {_MOST_UNITS} units, but {len(units)} were given.")
    for unit in units:
        checks.name("A unit's name", unit)
