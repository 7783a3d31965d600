"""Rewrites the table of docs/performance.md, and its chart, from saved results."""

import re
from pathlib import Path
from statistics import median

from benchmarks import chart, tables
from benchmarks.results import Result, Results
from benchmarks.scenarios import SCENARIOS
from benchmarks.systems import SYSTEMS, TOWPATH

_CHART = "images/performance.svg"
_START, _END = "<!-- table -->", "<!-- end table -->"

# The figures that the page shows, by scenario. `--report` prints the others.
SHOWN = {
    "drain": ["drain", "bulk"],
    "one-slot": ["one_slot"],
    "enqueue": ["single", "concurrent"],
    "latency": ["latency_p50", "latency_p99", "lane_latency_p50"],
    "lanes": ["lanes"],
    "flood": ["flood"],
    "snapshot": ["snapshot_rate"],
    "unrelated": ["unrelated"],
    "fan-in": ["fan_in"],
    "chain": ["chain"],
    "steps": ["steps"],
    "handlers": ["plain", "one_lane"],
    "grants": ["grants"],
    "open-producer": ["open_plain_rate"],
    "failures": ["fail_share"],
    "following": ["lag_p50"],
    "backlog": ["small_cost", "large_cost", "large_memory"],
    "many-lanes": ["few_lanes_cost", "many_lanes_cost"],
    "cost": ["batched_disk", "batched_wal", "singly_disk", "singly_wal"],
}


def publish(results: Results, page: Path) -> None:
    if missing := [name for name in SHOWN if not _is_whole(results.get(name, {}))]:
        raise ValueError(f"Run these at full size first, with no failure: {' '.join(missing)}")
    before, *rest = re.split(f"{_START}.*{_END}", page.read_text(), flags=re.DOTALL)
    if not rest:
        raise ValueError(f"{page} has lost its marks. Put back {_START} and {_END}.")
    rows = ["| What was measured | towpath | Best peer | Other peers |", "|---|--:|---|---|"]
    for name, shown in SHOWN.items():
        labels = {figure.name: figure.label for figure in SCENARIOS[name].figures}
        rows += [_row(labels[figure], figure, results[name]) for figure in shown]
    machine = _machine({name: results[name] for name in SHOWN})
    page.write_text("\n".join([before + _START, "", *rows, "", machine, "", _END + rest[0]]))
    (page.parent / _CHART).parent.mkdir(exist_ok=True)
    (page.parent / _CHART).write_text(chart.draw(results))


def _is_whole(found: dict[str, Result]) -> bool:
    return TOWPATH.name in found and all(
        each.scale == 1 and not each.failure for each in found.values()
    )


def _row(label: str, figure: str, found: dict[str, Result]) -> str:
    """The winner is in bold, and a peer that was cut short has a dagger."""
    samples = {name: each.figures[figure] for name, each in found.items() if figure in each.figures}
    ranked = sorted(samples, key=lambda name: median(samples[name]), reverse=label.endswith("/s"))
    peers = [name for name in ranked if name != TOWPATH.name]

    def cell(name: str, *, with_range: bool) -> str:
        values = samples[name]
        text = tables.spread(values) if with_range else tables.number(median(values))
        if name != TOWPATH.name:
            text = f"{SYSTEMS[name].title} {text}{'†' if figure in found[name].notes else ''}"
        return f"**{text}**" if peers and name == ranked[0] else text

    ours = cell(TOWPATH.name, with_range=True)
    best = cell(peers[0], with_range=True) if peers else ""
    others = "; ".join(cell(name, with_range=False) for name in peers[1:])
    return f"| {label} | {ours} | {best} | {others} |"


def _machine(results: Results) -> str:
    every = [pair for by_system in results.values() for pair in by_system.items()]
    versions = []
    for name, system in SYSTEMS.items():
        if found := sorted({result.version for measured, result in every if measured == name}):
            versions.append(f"{system.title} {' and '.join(found)}")
    machines = ", and on ".join(sorted({result.machine for _, result in every}))
    return f"Measured on {machines}. Versions: {'; '.join(versions)}."
