"""Prometheus metrics: the queues as the database has them, and the runs of this process."""

import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from towpath.api.core import core_of
from towpath.api.queue import Queue
from towpath.errors import ConfigurationError, TowpathError
from towpath.handler.registry import RunReport
from towpath.model.quota import QuotaInfo
from towpath.model.records import QueueInfo
from towpath.runtime.clock import monotonic
from towpath.runtime.reporting import log
from towpath.storage.calls import quotas, read
from towpath.storage.calls.operation import Operation

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram
    from prometheus_client.core import GaugeMetricFamily, Metric
    from prometheus_client.multiprocess import MultiProcessCollector
    from prometheus_client.registry import Collector
except ImportError as error:
    raise ConfigurationError("Metrics need an extra: pip install 'towpath[prometheus]'") from error

__all__ = ["instrument"]

T = TypeVar("T")


_SCRAPE_TIMEOUT = 5  # half of what Prometheus allows by default
_MOST_QUOTAS = 1000  # a program may have one for each tenant
_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 900, 3600)
_lock = threading.Lock()  # scrapes come on any thread


class _Reading(NamedTuple):
    queues: list[QueueInfo]
    quotas: list[QuotaInfo]


def instrument(queue: Queue, *, registry: CollectorRegistry | None = None) -> CollectorRegistry:
    """Adds the queue's metrics to `registry`, or to the default one, and returns that registry.

    Calling it again changes nothing. Further registries show the same counts, and are not kept
    alive, so each scrape may bring a new one, as in multiprocess mode.
    """
    observers = core_of(queue).registry.observers
    with _lock:
        known = next((each for each in observers if isinstance(each, _Metrics)), None)
        metrics = known or _Metrics(queue, REGISTRY if registry is None else registry)
        registry = metrics.first if registry is None else registry
        if registry not in metrics.registries:
            try:
                registry.register(_Shown(metrics, registry))
            except ValueError:
                raise ConfigurationError(
                    "This Prometheus registry has the metrics of another Queue. Give each Queue "
                    "its own, as in instrument(queue, registry=CollectorRegistry())."
                ) from None
            metrics.registries.add(registry)
        if not known:
            observers.append(metrics)
    return registry


class _Shown(Collector):
    """A queue's metrics in one registry."""

    def __init__(self, metrics: "_Metrics", registry: CollectorRegistry) -> None:
        self._metrics = metrics
        self._registry = registry

    def describe(self) -> Iterator[Metric]:
        """Without this, registering would call `collect`, and so connect at import time."""
        yield from _stored(None)
        yield from self._metrics.of_runs()

    def collect(self) -> Iterator[Metric]:
        yield from _stored(self._metrics.reading())
        # That collector reports the runs of all processes, and no series may come twice. A
        # registry has no public list of its collectors.
        neighbours = list(self._registry._collector_to_names)
        if not any(isinstance(each, MultiProcessCollector) for each in neighbours):
            yield from self._metrics.of_runs()


class _Metrics:
    """One for each queue. It observes the runs."""

    def __init__(self, queue: Queue, first: CollectorRegistry) -> None:
        self.first = first
        self.registries: weakref.WeakSet[CollectorRegistry] = weakref.WeakSet()
        self._queue = queue
        self._failing = False
        self._seen: set[tuple[str, str]] = set()
        by = ("queue", "type")
        self._runs = Counter(
            "towpath_runs", "Runs that ended in this process.", (*by, "outcome"), registry=None
        )
        self._lost = Counter(
            "towpath_lost_leases", "Runs whose outcome was refused as too late.", by, registry=None
        )
        self._duration = Histogram(
            "towpath_run_seconds", "How long handlers ran.", by, registry=None, buckets=_BUCKETS
        )
        self._wait = Histogram(
            "towpath_wait_seconds", "From due to started.", by, registry=None, buckets=_BUCKETS
        )

    def __call__(self, run: RunReport) -> None:
        labels = run.queue, run.type
        if labels not in self._seen:
            # increase() misses the first step of a series that did not exist at zero.
            self._seen.add(labels)
            self._lost.labels(*labels)
            for outcome in ("completed", "failed", "timed_out"):
                self._runs.labels(*labels, outcome)
        self._runs.labels(*labels, run.outcome).inc()
        self._duration.labels(*labels).observe(run.duration)
        self._wait.labels(*labels).observe(max(run.waited, 0))
        if run.outcome == "lost":
            self._lost.labels(*labels).inc()

    def of_runs(self) -> Iterator[Metric]:
        for metric in (self._runs, self._lost, self._duration, self._wait):
            yield from metric.collect()

    def reading(self) -> _Reading | None:
        try:
            reading = self._read()
        except TowpathError as error:
            if not self._failing:
                log.warning("Metrics leave out the queues until the database answers. %s", error)
            reading = None
        self._failing = reading is None
        return reading

    def _read(self) -> _Reading:
        give_up_at = monotonic() + _SCRAPE_TIMEOUT

        def call(operation: Operation[T]) -> T:
            left = max(give_up_at - monotonic(), 0.001)
            return core_of(self._queue).call_within(operation, left)

        queues = list(page := call(read.get_queues(1000, None)))
        while page.next:
            queues += (page := call(read.get_queues(1000, page.next)))
        return _Reading(queues, call(quotas.get_quotas(_MOST_QUOTAS, None)))


def _stored(reading: _Reading | None) -> Iterator[Metric]:
    up = reading is not None
    yield GaugeMetricFamily("towpath_database_up", "1 if this scrape read the database.", up)
    yield from _of_queues(reading.queues if reading else [])
    yield from _of_quotas(reading.quotas if reading else [])


def _of_queues(queues: list[QueueInfo]) -> list[Metric]:
    jobs = GaugeMetricFamily("towpath_jobs", "Jobs, by status.", labels=("queue", "status"))
    oldest = GaugeMetricFamily(
        "towpath_oldest_wait_seconds",
        "How long the longest-waiting job has been due.",
        labels=("queue",),
    )
    runnable = GaugeMetricFamily(
        "towpath_runnable_jobs", "Jobs that one more worker could start now.", labels=("queue",)
    )
    paused = GaugeMetricFamily("towpath_paused", "1 for a paused queue.", labels=("queue",))
    for queue in queues:
        stats = queue.stats
        jobs.add_metric((queue.name, "pending"), stats.pending)
        jobs.add_metric((queue.name, "processing"), stats.processing)
        jobs.add_metric((queue.name, "retrying"), stats.failed)
        jobs.add_metric((queue.name, "dlq"), stats.dlq)
        oldest.add_metric((queue.name,), stats.oldest_wait)
        runnable.add_metric((queue.name,), stats.runnable)
        paused.add_metric((queue.name,), queue.paused)
    return [jobs, oldest, runnable, paused]


def _of_quotas(found: list[QuotaInfo]) -> list[Metric]:
    by = ("quota", "unit")
    limit = GaugeMetricFamily("towpath_quota_limit", "What a window allows.", labels=by)
    used = GaugeMetricFamily("towpath_quota_used", "What the window holds.", labels=by)
    # No counter, since settling an estimate can lower it.
    spent = GaugeMetricFamily("towpath_quota_spent", "All that was ever spent.", labels=by)
    waiting = GaugeMetricFamily("towpath_quota_waiting", "Jobs in line.", labels=("quota",))
    for quota in found:
        for unit, rate in quota.limits.items():
            limit.add_metric((quota.name, unit), rate.limit)
            used.add_metric((quota.name, unit), quota.used.get(unit, 0))
        for unit, amount in quota.spent.items():
            spent.add_metric((quota.name, unit), amount)
        waiting.add_metric((quota.name,), quota.waiting)
    return [limit, used, spent, waiting]
