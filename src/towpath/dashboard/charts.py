"""Turns the minutes of activity into bars. The template draws them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from towpath.model import words
from towpath.model.records import Activity, Minute


@dataclass(frozen=True, slots=True)
class Span:
    bars: int
    minutes: int  # in one bar

    @property
    def seconds(self) -> int:
        return self.bars * self.minutes * 60


SPANS = {"hour": Span(60, 1), "day": Span(72, 20)}


@dataclass(frozen=True, slots=True)
class Bar:
    height: float  # out of 100
    at: str
    value: str


@dataclass(frozen=True, slots=True)
class Chart:
    name: str
    title: str
    headline: str
    unit: str
    top: str | None  # the value at full height; None if nothing happened
    bars: list[Bar]
    ticks: list[str]


def draw(activity: Activity, span: Span) -> list[Chart]:
    """The last bar is the one that is still filling."""
    width = span.minutes * 60
    first = int(activity.now.timestamp()) // width - span.bars + 1
    slots: list[list[Minute]] = [[] for _ in range(span.bars)]
    for minute in activity.minutes:
        if 0 <= (place := int(minute.minute.timestamp()) // width - first) < span.bars:
            slots[place].append(minute)
    times = [f"{datetime.fromtimestamp((first + n) * width, UTC):%H:%M}" for n in range(span.bars)]
    ticks = [times[0], times[span.bars // 2], f"{times[-1]} UTC"]
    everything = [minute for slot in slots for minute in slot]

    def chart(
        name: str,
        title: str,
        unit: str,
        measure: Callable[[list[Minute]], float],
        show: Callable[[float], str],
        ceiling: Callable[[float], float],
    ) -> Chart:
        values = [measure(slot) for slot in slots]
        top = ceiling(max(values)) if any(values) else None
        bars = [
            # However small, something must not look like nothing.
            Bar(max(round(100 * value / top, 1), 1.5) if top and value else 0, at, show(value))
            for at, value in zip(times, values, strict=True)
        ]
        headline = show(measure(everything))
        return Chart(name, title, headline, unit, show(top) if top else None, bars, ticks)

    counts = words.number, _round_count
    return [
        chart("throughput", "Throughput", "completed", _completed, *counts),
        chart("failures", "Failures", "failed runs", _failures, *counts),
        chart("wait", "Waiting time", "on average", _mean_wait, words.duration, _round_duration),
    ]


def _completed(minutes: list[Minute]) -> float:
    return sum(minute.completed for minute in minutes)


def _failures(minutes: list[Minute]) -> float:
    return sum(minute.failures for minute in minutes)


def _mean_wait(minutes: list[Minute]) -> float:
    started = sum(minute.started for minute in minutes)
    return max(sum(minute.waited for minute in minutes), 0) / started if started else 0


def _round_count(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1, 2, 3, 4, 5, 6, 8, 10) if step * power >= value)


def _round_duration(seconds: float) -> float:
    unit = next(size for size in (86400, 3600, 60, 1) if seconds >= size or size == 1)
    return _round_count(max(seconds, 0.001) / unit) * unit
