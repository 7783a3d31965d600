"""The scenarios that every system runs. Each call is one repeat."""

import math
from collections.abc import Iterable

from benchmarks.checks import Failure
from benchmarks.jobs import Jobs
from benchmarks.trial import PATIENCE, Bench, Trial


def percentile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values)
    return ordered[math.ceil(share * len(ordered)) - 1]


def drain(bench: Bench) -> None:
    """Enqueue 50,000 jobs in bulk, then drain them."""
    with bench.trial() as trial:
        bench.record("bulk", trial.load(Jobs(bench.scaled(50_000)), bench.limit))
        bench.record("drain", trial.drain().rate)


def one_slot(bench: Bench) -> None:
    """Drain 2,000 jobs one at a time, as a worker does by default."""
    with bench.trial() as trial:
        trial.load(Jobs(bench.scaled(2000)), bench.limit)
        bench.record("one_slot", trial.drain(concurrency=1).rate)


def enqueue(bench: Bench) -> None:
    """Single enqueues, from one caller and from 64."""
    with bench.trial() as trial:
        call_rate(bench, trial, 64, share=0.2)  # opens the pool's connections and warms their plans
        bench.record("single", call_rate(bench, trial, 1))
        bench.record("concurrent", call_rate(bench, trial, 64))
        if not bench.system.is_peer:
            trial.producer.ask("use_sync")
            bench.record("single_sync", call_rate(bench, trial, 1))
        trial.verify_stored()


def call_rate(bench: Bench, trial: Trial, callers: int, share: float = 1) -> float:
    seconds = 1.5 * min(bench.scale, 1) * share
    reply = trial.producer.ask("call", first=trial.total, callers=callers, seconds=seconds)
    trial.expect(Jobs(reply["count"]))
    return float(reply["count"] / reply["seconds"])


def network(bench: Bench) -> None:
    """Over TCP, with 1 ms added to each round trip."""
    with bench.trial(delay=0.001) as trial:
        call_rate(bench, trial, 1, share=0.2)
        bench.record("far_single", call_rate(bench, trial, 1))
        trial.load(Jobs(bench.scaled(20_000)), bench.limit / 2)
        bench.record("far_drain", trial.drain().rate)


def latency(bench: Bench) -> None:
    """From the enqueue call in one process to the handler's start in another."""
    _latency(bench, "latency", lanes=0)
    if bench.system.keyed:
        _latency(bench, "lane_latency", lanes=10)


def _latency(bench: Bench, figure: str, lanes: int) -> None:
    with bench.trial() as trial:
        warm_up = trial.expect(Jobs(bench.scaled(20, least=2), lanes=lanes, prefix="warm"))
        timed = trial.expect(Jobs(bench.scaled(200), lanes=lanes))
        worker = trial.process()
        trial.start(worker)
        for jobs in (warm_up, timed):
            sent = trial.producer.ask("pace", jobs=jobs, batch=1, interval=0.01)
            worker.ask("wait", count=jobs.numbers.stop, limit=60)
        runs, _ = trial.stop(worker, finished=trial.loaded)
    started = {run.number: run.started for run in runs}
    waits = [(started[n] - moment) * 1000 for n, moment in zip(timed.numbers, sent, strict=True)]
    bench.record(f"{figure}_p50", percentile(waits, 0.5))
    bench.record(f"{figure}_p99", percentile(waits, 0.99))


def lanes(bench: Bench) -> None:
    """20,000 jobs of 1 ms over 1,000 serial keys."""
    with bench.trial() as trial:
        trial.load(Jobs(bench.scaled(20_000), lanes=bench.scaled(1000)))
        bench.record("lanes", trial.drain(sleep=0.001).rate)


def quiet_jobs(bench: Bench) -> Jobs:
    return Jobs(bench.scaled(2000), lanes=bench.scaled(1000, least=5))


def flood(bench: Bench) -> None:
    """2,000 jobs on other keys, behind 100,000 on one key."""
    with bench.trial() as trial:
        trial.load(Jobs(bench.scaled(100_000), lanes=1, prefix="flood"))
        trial.load(quiet_jobs(bench))
        flooded = trial.drain(trial.loaded[-1], sleep=0.001)
    bench.record("flood", flooded.rate)
    if not bench.system.is_peer:
        bench.record("flood_seconds", flooded.seconds)
        bench.record("flood_ratio", flooded.seconds / unflooded_seconds(bench))


def unflooded_seconds(bench: Bench) -> float:
    with bench.trial() as trial:
        trial.load(quiet_jobs(bench))
        return trial.drain(sleep=0.001).seconds


def snapshot(bench: Bench) -> None:
    """Drain 200,000 jobs while another session holds a snapshot."""
    _snapshot(bench, "snapshot", Jobs(bench.scaled(200_000, least=50)))


def snapshot_mixed(bench: Bench) -> None:
    """The same over 1,000 serial lanes, and over ten priorities."""
    count = bench.scaled(200_000, least=50)
    _snapshot(bench, "snapshot_lanes", Jobs(count, lanes=bench.scaled(1000)))
    _snapshot(bench, "snapshot_priorities", Jobs(count, priorities=10))


def _snapshot(bench: Bench, figure: str, jobs: Jobs) -> None:
    with bench.trial() as trial:
        trial.load(jobs, min(2 * bench.limit, PATIENCE))
        trial.hold_snapshot()
        drained = trial.drain(limit=min(3 * bench.limit, PATIENCE))
    starts = [run.started for run in drained.runs[: drained.jobs]]
    if (fifth := len(starts) // 5) < 2:
        raise Failure(f"only {len(starts)} jobs ran")
    bench.record(figure, (starts[fifth] - starts[0]) / (starts[-1] - starts[-1 - fifth]))
    bench.record(f"{figure}_rate", drained.rate)
