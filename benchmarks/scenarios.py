"""Every scenario: who runs it, the figures that it gives, and towpath's targets for them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from benchmarks import comparison, everyday, flows, following, growth, quotas, steady, transactions
from benchmarks.systems import System
from benchmarks.trial import Bench


@dataclass(frozen=True)
class Target:
    """A bound on towpath's median, or on its ratio to that of a peer or of the "best" peer."""

    side: Literal["at least", "at most"]
    bound: float
    of: str | None = None


def at_least(bound: float, of: str | None = None) -> Target:
    return Target("at least", bound, of)


def at_most(bound: float, of: str | None = None) -> Target:
    return Target("at most", bound, of)


class Figure:
    def __init__(self, name: str, label: str, *targets: Target, keyed: bool = False) -> None:
        self.name, self.label, self.targets, self.keyed = name, label, targets, keyed


@dataclass(frozen=True)
class Scenario:
    run: Callable[[Bench], None]
    figures: list[Figure]
    peers: Literal["keyed", "all"] | tuple[str, ...] = ()
    # Long work is not repeated for systems whose figures no target leans on, or that sample inside.
    once: Literal["nobody", "peers", "all"] = "nobody"

    @property
    def name(self) -> str:
        return self.run.__name__.replace("_", "-")

    def takes(self, system: System) -> bool:
        if system.flows:
            return self.name in system.flows
        if isinstance(self.peers, tuple):
            return not system.is_peer or system.name in self.peers
        return self.peers == "all" or system.keyed

    def repeats(self, system: System) -> bool:
        return self.once == "nobody" or (self.once == "peers" and not system.is_peer)


_BEST = at_most(1, "best")

COMPARISON = [
    Scenario(
        comparison.drain,
        [
            Figure(
                "drain",
                "Run 50,000 waiting jobs, 500 at once, jobs/s",
                at_least(1.3, "graphile"),
                at_least(2.5, "pgqueuer"),
                at_least(15_000),
            ),
            Figure("bulk", "Enqueue in batches of 1,000, jobs/s", at_least(2, "best")),
        ],
        peers="all",
    ),
    Scenario(
        comparison.one_slot,
        [Figure("one_slot", "Run waiting jobs one at a time, jobs/s", at_least(0.8, "graphile"))],
        peers=("graphile", "procrastinate"),
    ),
    Scenario(
        comparison.enqueue,
        [
            Figure("single", "Enqueue one job at a time, jobs/s", at_least(1.1, "best")),
            Figure("single_sync", "Enqueue one job at a time through `.sync`, jobs/s"),
            Figure("concurrent", "Enqueue from 64 callers at once, jobs/s", at_least(5, "best")),
        ],
        peers="all",
    ),
    Scenario(
        comparison.latency,
        [
            Figure("latency_p50", "From enqueue to start, median ms", _BEST),
            Figure("latency_p99", "From enqueue to start, p99 ms", _BEST),
            Figure(
                "lane_latency_p50", "From enqueue to start in a lane, median ms", _BEST, keyed=True
            ),
            Figure(
                "lane_latency_p99", "From enqueue to start in a lane, p99 ms", _BEST, keyed=True
            ),
        ],
        peers="all",
    ),
    Scenario(
        comparison.lanes,
        [
            Figure(
                "lanes",
                "Run jobs in order within each of 1,000 keys, jobs/s",
                at_least(40, "best"),
                at_least(5000),
                keyed=True,
            )
        ],
        peers="keyed",
    ),
    Scenario(
        comparison.flood,
        [
            Figure("flood", "Run other keys' jobs while one key has 100,000, jobs/s", keyed=True),
            Figure(
                "flood_seconds",
                "Run 2,000 jobs of other keys while one key has 100,000, s",
                at_most(1),
            ),
            Figure(
                "flood_ratio", "Time beside the flooded key, as a multiple of the usual", at_most(2)
            ),
        ],
        peers="keyed",
        once="peers",
    ),
    Scenario(
        comparison.network,
        [
            Figure("far_single", "Over TCP with 1 ms more: one enqueue at a time, jobs/s"),
            Figure("far_drain", "Over TCP with 1 ms more: drain 20,000, jobs/s"),
        ],
        peers="all",
    ),
]

SNAPSHOTS = [
    Scenario(
        comparison.snapshot,
        [
            Figure("snapshot_rate", "Run 200,000 jobs while an old snapshot blocks vacuum, jobs/s"),
            Figure("snapshot", "Held snapshot: rate of last fifth over first", at_least(0.85)),
        ],
        peers="all",
        once="peers",
    ),
    Scenario(
        comparison.snapshot_mixed,
        [
            Figure("snapshot_lanes_rate", "Held snapshot, 1,000 lanes, jobs/s"),
            Figure("snapshot_lanes", "Held snapshot, lanes: last fifth over first", at_least(0.85)),
            Figure("snapshot_priorities_rate", "Held snapshot, ten priorities, jobs/s"),
            Figure(
                "snapshot_priorities",
                "Held snapshot, priorities: last fifth over first",
                at_least(0.85),
            ),
        ],
    ),
]

_MEMORY = at_most(100)


def _stage(name: str, label: str, compared: bool = True) -> list[Figure]:
    cost = Figure(f"{name}_cost", f"{label}: µs a job")
    ratio = Figure(f"{name}_ratio", f"{label}: cost over that at 10,000", at_most(1.5))
    memory = Figure(f"{name}_memory", f"{label}: worker's peak MB", _MEMORY)
    return [cost, ratio, memory] if compared else [cost, memory]


def _costs(name: str, label: str) -> list[Figure]:
    return [
        Figure(f"{name}_wal", f"{label}: WAL bytes a job"),
        Figure(f"{name}_disk", f"{label}: disk bytes a job"),
        Figure(f"{name}_trips", f"{label}: round trips a job"),
    ]


GROWTH = [
    Scenario(
        growth.backlog,
        [
            *_stage("small", "With 10,000 jobs waiting", compared=False),
            *_stage("scheduled", "1 million scheduled as well"),
            *_stage("large", "With 5 million waiting and 1 million scheduled"),
            Figure("memory_ratio", "Worker's memory at 5 million over 10,000", at_most(1.1)),
        ],
        once="all",
    ),
    Scenario(
        growth.many_lanes,
        [
            *_stage("few_lanes", "With 10,000 lanes", compared=False),
            *_stage("many_lanes", "With 1 million lanes"),
            *_stage("new_lanes", "1 million lanes that no worker has seen yet"),
        ],
        once="all",
    ),
    Scenario(
        growth.many_queues,
        [Figure("many_queues", "Drain 3,000 from 1,000 queues with ten slots, jobs/s")],
    ),
    Scenario(
        growth.open_producer,
        [
            Figure(
                "open_plain_rate", "Run jobs beside an enqueue whose transaction stays open, jobs/s"
            ),
            Figure("open_plain_ratio", "Rate beside an open transaction, as a share of the usual"),
            Figure("open_lanes_rate", "Beside one, over 1,000 lanes: jobs/s"),
            Figure("open_lanes_ratio", "Rate in lanes beside one, as a share of the usual"),
        ],
    ),
    Scenario(
        growth.single_flood,
        [
            Figure("single_flood_seconds", "2,000 behind 100,000 single enqueues on one key, s"),
            Figure("single_flood_ratio", "Time beside that flood, as a multiple of the usual"),
        ],
        once="all",
    ),
    Scenario(
        growth.fleet,
        [
            Figure("fleet_1", "One process of 100 slots on 1,000 lanes, jobs/s"),
            Figure("fleet_8", "Eight such processes, jobs/s"),
            Figure("fleet_ratio", "Rate of eight processes, as a multiple of one's", at_least(1)),
            Figure("deadlocks", "Deadlocks among the eight, in all repeats", at_most(0)),
        ],
    ),
    Scenario(
        growth.cap,
        [
            Figure("uncapped", "40 slots, jobs of 10 ms, no cap: jobs/s"),
            Figure("queue_cap_ratio", "Share of that under a queue's cap of 40", at_least(0.9)),
            Figure("lane_cap_ratio", "Share of that under a lane's cap of 40", at_least(0.9)),
        ],
    ),
    Scenario(
        growth.handlers,
        [
            Figure(
                "plain",
                "Run jobs with a plain `def` handler, 100 at once, jobs/s",
                at_least(12_900),
            ),
            Figure("default_plain", "Default settings (one slot), plain `def`, jobs/s"),
            Figure("one_lane", "Run the jobs of a single key in order, jobs/s"),
        ],
    ),
    Scenario(
        growth.cost,
        [
            *_costs("batched", "Enqueued and run in batches"),
            *_costs("laned", "The same over 1,000 lanes"),
            *_costs("singly", "Enqueued and run one at a time"),
            Figure("idle_connections", "Idle worker: connections"),
            Figure("idle_trips", "Idle worker: round trips a second"),
            Figure("idle_busy", "Idle worker: ms of the database's time a second"),
            Figure("idle_wal", "Idle worker: WAL bytes a second"),
        ],
        once="all",
    ),
]


def _steady(run: Callable[[Bench], None], name: str, label: str, levels: bool) -> Scenario:
    """Under an old snapshot nothing can be vacuumed, so only the backlog is held to a bound."""
    size, wait = ([at_most(1.2)], [at_most(1.5)]) if levels else ([], [])
    figures = [
        Figure(f"{name}_seconds", f"{label}: length of the run, s"),
        Figure(f"{name}_rate", f"{label}: jobs enqueued a second", at_least(1950)),
        Figure(f"{name}_backlog", f"{label}: largest backlog in the last third", at_most(4000)),
        Figure(f"{name}_size", f"{label}: database MB in the last third"),
        Figure(f"{name}_size_ratio", f"{label}: that size over the middle third's", *size),
        Figure(f"{name}_p99", f"{label}: enqueue to start in the last third, p99 ms"),
        Figure(f"{name}_p99_ratio", f"{label}: that wait over the middle third's", *wait),
        Figure(f"{name}_memory", f"{label}: worker's peak MB", _MEMORY),
    ]
    return Scenario(run, figures, once="all")


STEADY = [
    _steady(steady.steady_alone, "alone", "Alone", levels=True),
    _steady(steady.steady_snapshot, "snapshot", "Held snapshot", levels=False),
    _steady(steady.steady_writer, "writer", "Open write", levels=False),
]


def _width(name: str, label: str) -> list[Figure]:
    return [
        Figure(f"{name}_rate", f"A parent of {label}: children/s"),
        Figure(f"{name}_memory", f"A parent of {label}: its worker's peak MB", _MEMORY),
    ]


FLOWS = [
    Scenario(
        flows.unrelated, [Figure("unrelated", "Enqueue and run 10,000 jobs in one process, jobs/s")]
    ),
    Scenario(
        flows.fan_in,
        [
            Figure("fan_in", "A parent sums 10,000 children, children/s", at_least(25, "best")),
            Figure(
                "fan_in_share",
                "Children's rate, as a share of that of unrelated jobs",
                at_least(0.5),
            ),
        ],
    ),
    Scenario(
        flows.chain,
        [
            Figure(
                "chain", "A chain in which each job waits for the last, jobs/s", at_least(1, "best")
            )
        ],
    ),
    Scenario(
        flows.steps,
        [
            Figure(
                "steps",
                "Jobs of ten stored steps, steps/s",
                at_least(25, "dbos"),
                at_least(25, "best"),
            ),
            Figure("steps_a_commit", "Steps for each commit, the jobs' own included", at_least(2)),
        ],
    ),
]

WAITING = [
    Scenario(
        flows.wide_fan_in,
        [
            *_width("small", "10,000"),
            *_width("medium", "100,000"),
            *_width("large", "1 million"),
            Figure("cost_ratio", "A child's cost at 1 million over that at 10,000", at_most(1.5)),
        ],
        once="all",
    ),
    Scenario(
        flows.waiters,
        [
            Figure("alone_cost", "Drain 20,000: µs a job"),
            Figure("beside_cost", "The same beside 100,000 that wait for an event: µs a job"),
            Figure(
                "cost_ratio", "Time beside waiting jobs, as a multiple of the usual", at_most(1.1)
            ),
            Figure("buffers_ratio", "The same for buffers, enqueues included", at_most(1.1)),
        ],
        once="all",
    ),
]

QUOTAS = [
    Scenario(
        quotas.crowds,
        [
            Figure("crowded_deferrals", "5,000 for one quota: deferrals a job", at_most(3)),
            Figure("crowded_rate", "Their rate under its limit of 500, jobs/s"),
            Figure("leased_deferrals", "5,000 for one named lease: deferrals a job", at_most(3)),
            Figure("leased_rate", "Their rate, jobs/s"),
        ],
        once="all",
    ),
    Scenario(
        quotas.grants,
        [
            Figure("grants", "Jobs that each spend from one quota, jobs/s", at_least(3000)),
            Figure(
                "full_ratio",
                "Their cost with a million grants in the window, as a multiple",
                at_most(1.5),
            ),
        ],
    ),
    Scenario(
        quotas.batches,
        [
            Figure("fullness", "Batches of 64 from a backlog: share that is full", at_least(0.95)),
            Figure("buffers_ratio", "A batched job's buffers over a plain one's", at_most(1.05)),
            Figure("wal_ratio", "The same for WAL", at_most(1.05)),
        ],
    ),
]

FOLLOWING = [
    Scenario(
        following.following,
        [
            Figure(
                "lag_p50",
                "Lag behind 200 jobs that each emit 50 values a second, median ms",
                at_most(100),
            ),
            Figure("lag_p99", "The same, p99 ms"),
        ],
    ),
    Scenario(
        following.idle_followers,
        [
            Figure("one_idle", "One idle follower: work in client and server, ms a second"),
            Figure("many_idle", "The same for 1,000"),
        ],
    ),
]

EVERYDAY = [
    Scenario(
        transactions.transactions,
        [
            Figure("transactions", "32 transactions at once, 5 ms a flush, jobs/s"),
            Figure(
                "silent_share", "Their rate, as a share of the rate with no NOTIFY", at_least(0.9)
            ),
            Figure("pickup_p50", "At 300 a second, enqueue to start, p50 ms"),
            Figure("pickup_p99", "At 300 a second, enqueue to start, p99 ms"),
        ],
    ),
    Scenario(
        everyday.dedup,
        [
            Figure("dedup", "64 callers with dedup keys, jobs/s"),
            Figure(
                "dedup_share",
                "Rate with dedup keys, as a share of the rate with none",
                at_least(0.5),
            ),
        ],
    ),
    Scenario(
        everyday.failures,
        [
            Figure(
                "fail_share", "Rate of jobs that fail, as a share of the usual rate", at_least(0.5)
            ),
            Figure("defer_share", "Jobs that all defer: share of the usual rate", at_least(0.75)),
        ],
        once="all",
    ),
    Scenario(
        everyday.idlers,
        [
            Figure("idle_claims", "One job and 30 idle workers: claims", at_most(5)),
            Figure("idle_trips", "All their round trips in its 0.2 s, heartbeats included"),
        ],
        once="all",
    ),
]

GROUPS = {
    "comparison": COMPARISON,
    "snapshots": SNAPSHOTS,
    "growth": GROWTH,
    "steady": STEADY,
    "flows": FLOWS,
    "waiting": WAITING,
    "quotas": QUOTAS,
    "following": FOLLOWING,
    "everyday": EVERYDAY,
}
SCENARIOS = {scenario.name: scenario for group in GROUPS.values() for scenario in group}
