"""Quotas, the lines for them and for named leases, and batches. Each call is one repeat."""

import contextlib

from benchmarks.flows import drain
from benchmarks.trial import Bench

# As if a million calls had each been granted on its own.
_FILL_WINDOW = """
    INSERT INTO towpath.draw (id, at, expires_at, per, left_by, amount, used, quota, unit)
    SELECT nextval('towpath.tick'), at, expires_at, per, left_by, 1, used + n, quota, unit
    FROM (SELECT DISTINCT ON (unit) * FROM towpath.draw ORDER BY unit, id DESC) last,
         generate_series(1, %(count)s) AS n ORDER BY n
"""


def crowds(bench: Bench) -> None:
    """5,000 jobs contend for a quota of 500 a second, and for a named lease with ten holders."""
    for type in ("crowded", "leased"):
        with bench.trial("flows") as trial:
            process = trial.process(flow="backlog")
            reply = process.ask("time", flow="crowd", count=bench.scaled(5000), type=type)
        bench.record(f"{type}_deferrals", reply["answer"])
        bench.record(f"{type}_rate", reply["calls"] / reply["seconds"])


def grants(bench: Bench) -> None:
    """20,000 jobs that each spend one quota, whose window is empty and then holds a million."""
    with bench.trial("flows") as trial:
        empty, _ = drain(trial, count := bench.scaled(20_000), type="granted")
        trial.value(_FILL_WINDOW, count=bench.scaled(1_000_000))
        trial.value("VACUUM ANALYZE")
        full, _ = drain(trial, count, type="granted")
    bench.record("grants", 1e6 / empty)
    bench.record("full_ratio", full / empty)


def batches(bench: Bench) -> None:
    """A backlog of 20,000 jobs in batches of 64, beside as many plain ones."""
    count, used = bench.scaled(20_000), {}
    for type in ("child", "batched"):
        with bench.trial("flows") as trial:
            _, used[type] = drain(trial, count, type=type)
    with (
        bench.trial("flows") as trial,
        contextlib.closing(trial.process(flow="backlog")) as process,
    ):
        bench.record("fullness", process.ask("time", flow="fullness", count=count)["answer"])
    bench.record("buffers_ratio", used["batched"].buffers / used["child"].buffers)
    bench.record("wal_ratio", used["batched"].wal / used["child"].wal)
