"""Rewrites the marked parts of docs/performance.md, and its chart, from saved results."""

import re
from pathlib import Path

from benchmarks import chart, tables
from benchmarks.results import Results
from benchmarks.scenarios import GROUPS
from benchmarks.systems import SYSTEMS

_CHART = "images/performance.svg"


def publish(results: Results, page: Path) -> None:
    """A group that has no results stays as it is."""
    parts = {}
    for group, scenarios in GROUPS.items():
        if found := {each.name: results[each.name] for each in scenarios if each.name in results}:
            parts[group] = f"{_markdown(tables.build(scenarios, found))}\n\n{_machine(found)}"
    if has_chart := "comparison" in parts:
        parts["chart"] = f"![The table below, as bars]({_CHART})"
    text = page.read_text()
    for name, body in parts.items():
        start, end = f"<!-- {name} -->", f"<!-- end {name} -->"
        found = re.search(f"{start}(.*?){end}", text, re.DOTALL)
        if not found:
            raise ValueError(f"{page} has lost its marks. Put back {start} and {end}.")
        text = f"{text[: found.start(1)]}\n\n{body}\n\n{text[found.end(1) :]}"
    if has_chart:
        (page.parent / _CHART).parent.mkdir(exist_ok=True)
        (page.parent / _CHART).write_text(chart.draw(results))
    page.write_text(text)


def _markdown(table: tables.Table) -> str:
    """Without the last column: our targets are nothing to someone who is choosing a queue."""
    rule = ["---", *["--:"] * (len(table.header) - 1)]
    lines = [f"| {' | '.join(row[:-1])} |" for row in (table.header, rule, *table.rows)]
    notes = [f"- [{place}] {note}" for place, note in enumerate(table.notes, 1)]
    return "\n".join([*lines, "", *notes]).strip()


def _machine(results: Results) -> str:
    every = [pair for by_system in results.values() for pair in by_system.items()]
    versions = []
    for name, system in SYSTEMS.items():
        if found := sorted({result.version for measured, result in every if measured == name}):
            versions.append(f"{system.title} {' and '.join(found)}")
    machines = ", and on ".join(sorted({result.machine for _, result in every}))
    return f"Measured on {machines}. Versions: {'; '.join(versions)}."
