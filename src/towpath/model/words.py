"""Numbers, durations and names as people read them. Names go through repr, which escapes them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from towpath.model import checks

if TYPE_CHECKING:
    from towpath.model.options import Rate

_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


def duration(seconds: float, *, rough: bool = False) -> str:
    """In two units, as "1 h 2 min" for a table; or `rough`, in one, as "62 min" for a sentence."""
    if seconds <= 0:
        return "0 s"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 9.95:
        return f"{seconds:.2g} s"
    left = round(seconds)
    if rough:
        unit, size = next(each for each in _UNITS if left >= 2 * each[1] or left == each[1])
        count = round(left / size)
        return counted(count, "day") if unit == "d" else f"{count} {unit}"
    first = next(place for place, (_, size) in enumerate(_UNITS) if left >= size)
    return _in_units(left, _UNITS[first : first + 2])


def _in_units(left: int, units: tuple[tuple[str, int], ...]) -> str:
    parts = []
    for unit, size in units:
        count, left = divmod(left, size)
        if count:
            parts.append(f"{count:,} {unit}")
    return " ".join(parts)


def span(seconds: float) -> str:
    return duration(seconds, rough=True)


def rate(value: "Rate") -> str:
    """Exactly, so that it can be typed back."""
    seconds = checks.seconds(value.per)
    if seconds < 1:
        window = f"{seconds * 1000:.12g} ms"
    else:
        window = f"{seconds:.12g} s" if seconds % 1 else _in_units(int(seconds), _UNITS)
    units = {"1 s": "second", "1 min": "minute", "1 h": "hour", "1 d": "day"}
    return f"{value.limit:,} per {units.get(window, window)}"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def series(parts: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))


def named(names: list[str]) -> str:
    """The first few of a sample, which does not say how many there are in all."""
    return series([*map(repr, names[:3]), *(["others"] if len(names) > 3 else [])])


def amounts(by_unit: Mapping[str, float]) -> str:
    return ", ".join(f"{amount:,.15g} {unit}" for unit, amount in sorted(by_unit.items()))


def spend(by_quota: Mapping[str, Mapping[str, float]]) -> str:
    return "; ".join(f"{quota}: {amounts(units)}" for quota, units in sorted(by_quota.items()))
