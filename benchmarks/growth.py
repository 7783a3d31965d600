"""How towpath behaves as the backlog, the lanes and the fleet grow. Each call is one repeat."""

import time
from dataclasses import replace
from statistics import median

from benchmarks.comparison import quiet_jobs, unflooded_seconds
from benchmarks.jobs import PAD, Jobs
from benchmarks.meter import metered
from benchmarks.trial import PATIENCE, Bench, Trial
from towpath import Ordering, Queue, Scheduler

_SAMPLE = 10_000


def backlog(bench: Bench) -> None:
    """Cost and memory at 10,000 waiting, with 1 million scheduled, then 5 million waiting."""
    sample = Jobs(bench.scaled(_SAMPLE))
    with bench.trial() as trial:
        small = _sample(bench, trial, "small", refill=sample)
        _load_in_parallel(trial, Jobs(bench.scaled(1_000_000), delay=86_400))
        _sample(bench, trial, "scheduled", refill=sample, against=small)
        _load_in_parallel(trial, Jobs(bench.scaled(5_000_000, least=10_000)))
        _sample(bench, trial, "large", against=small)
    memory = median(bench.figures["large_memory"]) / median(bench.figures["small_memory"])
    bench.record("memory_ratio", memory)


def many_lanes(bench: Bench) -> None:
    """Cost and memory with 10,000 lanes of one job, then with 1 million."""
    few, many = bench.scaled(_SAMPLE), bench.scaled(1_000_000, least=10_000)
    with bench.trial() as trial:
        # A key is a job's number modulo `lanes`, so no two jobs share one.
        small = _sample(bench, trial, "few_lanes", refill=Jobs(few, lanes=2**62))
        _load_in_parallel(trial, Jobs(many, lanes=2**62))
        _sample(bench, trial, "new_lanes", against=small)
        _admit(trial)
        _settle(trial)
        _sample(bench, trial, "many_lanes", against=small)


def _admit(trial: Trial) -> None:
    """Gives each new lane its first look, as any worker or scheduler does when jobs arrive."""
    with Queue(trial.url) as queue:
        scheduler = Scheduler(queue)
        scheduler.sync.start()
        while trial.value("SELECT EXISTS (SELECT FROM towpath.signal)"):
            time.sleep(0.2)
        scheduler.sync.stop()


def _load_in_parallel(trial: Trial, jobs: Jobs) -> None:
    producers = [trial.producer, trial.process()]
    half = jobs.count // 2
    for producer, count in zip(producers, (half, jobs.count - half), strict=True):
        producer.send("load", jobs=trial.expect(replace(jobs, count=count)), limit=2 * PATIENCE)
    for producer in producers:
        producer.reply()
    producers[1].close()
    trial.verify_stored()
    _settle(trial)


def _settle(trial: Trial) -> None:
    """A backlog like this builds up over hours, so the load's own aftermath is not timed."""
    trial.value("VACUUM")
    trial.value("CHECKPOINT")


def _sample(
    bench: Bench, trial: Trial, name: str, refill: Jobs | None = None, against: float = 0
) -> float:
    """Has new workers take 10,000 jobs each. Returns the median cost of one, in microseconds."""
    for _ in range(bench.repeats):
        if refill:
            trial.load(refill)
            if refill.lanes:
                _admit(trial)
        only = trial.loaded[-1] if refill else None
        drained = trial.drain(only, first=bench.scaled(_SAMPLE), concurrency=500)
        # Starting the worker is left out: the same at every size, it would flatter the ratio.
        runs = drained.runs[: bench.scaled(_SAMPLE)]
        each = (runs[-1].started - runs[0].started) * 1e6 / len(runs)
        bench.record(f"{name}_cost", each)
        bench.record(f"{name}_memory", drained.megabytes)
        if against:
            bench.record(f"{name}_ratio", each / against)
    return median(bench.figures[f"{name}_cost"])


def many_queues(bench: Bench) -> None:
    """One worker serves 1,000 queues that all have work."""
    with bench.trial() as trial:
        trial.load(Jobs(bench.scaled(3000), queues=bench.scaled(1000)))
        bench.record("many_queues", trial.drain(concurrency=10).rate)


def open_producer(bench: Bench) -> None:
    """Drains beside a transaction that has enqueued a job and stays open."""
    for name, lanes in (("plain", 0), ("lanes", bench.scaled(1000))):
        jobs = Jobs(bench.scaled(20_000 if lanes else 50_000), lanes=lanes)
        with bench.trial() as trial:
            trial.load(jobs)
            usual = trial.drain().rate
        with bench.trial() as trial, Queue(trial.url) as queue:
            ordering = Ordering(key) if (key := jobs.key(0)) else None
            queue.sync.enqueue("job", ordering=ordering, connection=trial.connect())
            trial.load(jobs)
            rate = trial.drain().rate
        bench.record(f"open_{name}_rate", rate)
        bench.record(f"open_{name}_ratio", rate / usual)


def single_flood(bench: Bench) -> None:
    """2,000 jobs behind 100,000 that were enqueued on one key by a call each."""
    with bench.trial() as trial:
        flood = trial.expect(Jobs(bench.scaled(100_000), lanes=1, prefix="flood"))
        # From SQL, since the client would merge waiting calls, and one at a time takes minutes.
        for first in flood.numbers[::1000]:
            trial.value(
                "SELECT count(towpath.enqueue("
                "  'job', json_build_object('n', n, 'pad', %(pad)s::text), lane => %(key)s"
                ")) FROM generate_series(%(first)s::int, %(last)s::int) n",
                pad=PAD,
                key=flood.key(first),
                first=first,
                last=min(first + 1000, flood.count) - 1,
            )
        trial.load(quiet_jobs(bench))
        seconds = trial.drain(trial.loaded[-1], sleep=0.001).seconds
    bench.record("single_flood_seconds", seconds)
    bench.record("single_flood_ratio", seconds / unflooded_seconds(bench))


def fleet(bench: Bench) -> None:
    """Eight worker processes on 1,000 shared lanes, against one."""
    rates = {}
    for count in (1, 8):
        with bench.trial() as trial:
            trial.load(Jobs(bench.scaled(20_000), lanes=bench.scaled(1000)))
            trial.value("ANALYZE")
            workers = [trial.process() for _ in range(count)]
            began = time.monotonic()
            trial.start(*workers, sleep=0.001, concurrency=100)
            rates[count] = trial.total / (trial.committed(trial.total, pause=0.02) - began)
            trial.stop(*workers, finished=trial.loaded)
            deadlocks = _statistic(trial, "deadlocks")
        bench.record(f"fleet_{count}", rates[count])
    bench.record("fleet_ratio", rates[8] / rates[1])
    bench.record("deadlocks", sum(bench.figures.pop("deadlocks", ()), deadlocks))


def _statistic(trial: Trial, name: str) -> float:
    time.sleep(0.6)  # a session reports as it ends, and PostgreSQL 14 shows that this much later
    query = f"SELECT {name} FROM pg_stat_database WHERE datname = current_database()"
    return float(trial.value(query))


def cap(bench: Bench) -> None:
    """40 slots and jobs of 10 ms: uncapped, under a queue's cap of 40, and under a lane's."""

    def rate(lanes: int = 0, global_concurrency: int | None = None) -> float:
        with bench.trial() as trial:
            trial.load(Jobs(bench.scaled(5000), lanes=lanes, cap=40))
            return trial.drain(
                sleep=0.01,
                concurrency=40,
                queues=["default"],
                global_concurrency=global_concurrency,
            ).rate

    bench.record("uncapped", uncapped := rate())
    bench.record("queue_cap_ratio", rate(global_concurrency=40) / uncapped)
    bench.record("lane_cap_ratio", rate(lanes=1) / uncapped)


def handlers(bench: Bench) -> None:
    """Plain `def` handlers, the default settings, and one serial lane."""
    cases: list[tuple[str, Jobs, bool, int | None]] = [
        ("plain", Jobs(bench.scaled(20_000)), True, 100),
        ("default_plain", Jobs(bench.scaled(1000)), True, None),
        ("one_lane", Jobs(bench.scaled(1000), lanes=1), False, 500),
    ]
    for name, jobs, plain, concurrency in cases:
        with bench.trial() as trial:
            trial.load(jobs)
            bench.record(name, trial.drain(plain=plain, concurrency=concurrency).rate)


def cost(bench: Bench) -> None:
    """WAL, disk and round trips for each job, and what an idle worker costs."""
    count = bench.scaled(20_000)
    cases = [
        ("batched", Jobs(count), 1000, 500),
        ("laned", Jobs(count, lanes=bench.scaled(1000)), 1000, 500),
        ("singly", Jobs(bench.scaled(1000)), 1, None),
    ]
    for name, jobs, batch, concurrency in cases:
        with bench.trial() as trial, metered(trial) as meter:
            producer, worker = trial.process(meter.url), trial.process(meter.url)
            trips, wal, size = meter.round_trips, _wal(trial), trial.size()
            producer.ask("pace", jobs=trial.expect(jobs), batch=batch, interval=0)
            trial.start(worker, concurrency=concurrency)
            worker.ask("wait", count=jobs.count, limit=PATIENCE)
            trial.stop(worker, finished=trial.loaded)
            bench.record(f"{name}_wal", (_wal(trial) - wal) / jobs.count)
            bench.record(f"{name}_trips", (meter.round_trips - trips) / jobs.count)
            bench.record(f"{name}_disk", (trial.size() - size) / jobs.count)
    _idle(bench)


def _idle(bench: Bench) -> None:
    seconds = max(20 * min(bench.scale, 1), 1)
    with bench.trial() as trial, metered(trial) as meter:
        worker = trial.process(meter.url)
        trial.start(worker, concurrency=None)
        time.sleep(seconds / 4)  # until it has planned its statements
        trips, wal, busy = meter.round_trips, _wal(trial), meter.busy_seconds
        time.sleep(seconds)
        bench.record("idle_trips", (meter.round_trips - trips) / seconds)
        bench.record("idle_busy", (meter.busy_seconds - busy) * 1000 / seconds)
        bench.record("idle_wal", (_wal(trial) - wal) / seconds)
        bench.record("idle_connections", meter.connections)
        trial.stop(worker, finished=[])


def _wal(trial: Trial) -> int:
    return int(trial.value("SELECT pg_current_wal_insert_lsn() - '0/0'"))
