"""towpath's cost when jobs have keys, fail or defer, and when many workers are idle."""

import time

from benchmarks.comparison import call_rate
from benchmarks.jobs import Jobs
from benchmarks.meter import metered
from benchmarks.trial import PATIENCE, Bench


def dedup(bench: Bench) -> None:
    """64 callers, with a dedup key for each job and with none."""
    rates = []
    for has_keys in (False, True):
        with bench.trial() as trial:
            trial.producer.ask("use_keys", has_keys=has_keys)
            call_rate(bench, trial, 64, share=0.2)
            rates.append(call_rate(bench, trial, 64))
            trial.verify_stored()
    bench.record("dedup", rates[1])
    bench.record("dedup_share", rates[1] / rates[0])


def failures(bench: Bench) -> None:
    """50,000 jobs that all succeed, all fail, or all defer."""
    rates = {}
    for ending in ("succeed", "fail", "defer"):
        with bench.trial() as trial:
            trial.load(jobs := Jobs(bench.scaled(50_000)))
            worker = trial.process(retry=3600)
            began = time.monotonic()
            trial.start(worker, ending=ending)
            worker.ask("wait", count=jobs.count, limit=PATIENCE)
            trial.stop(worker, finished=trial.loaded)  # which waits for the last outcomes
            rates[ending] = jobs.count / (time.monotonic() - began)
    bench.record("fail_share", rates["fail"] / rates["succeed"])
    bench.record("defer_share", rates["defer"] / rates["succeed"])


def idlers(bench: Bench) -> None:
    """Jobs that come one at a time to 30 idle workers."""
    with bench.trial() as trial, metered(trial) as meter:
        workers = [trial.process(meter.url) for _ in range(bench.scaled(30, least=2))]
        trial.start(*workers, concurrency=1, polling_interval=600, recovery_interval=600)
        for count in (2, bench.scaled(20, least=2)):  # the first are a warm-up
            trips, claims = meter.round_trips, meter.claims
            trial.producer.ask("pace", jobs=trial.expect(Jobs(count)), batch=1, interval=0.2)
            trial.committed(trial.total)
        bench.record("idle_claims", (meter.claims - claims) / count)
        bench.record("idle_trips", (meter.round_trips - trips) / count)
        trial.stop(*workers, finished=trial.loaded)
