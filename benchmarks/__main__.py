"""The command line."""

import os
import signal
import sys
import time
import uuid
from pathlib import Path

import click
import msgspec
import psycopg

from benchmarks import page, results, systems, tables
from benchmarks.checks import Failure
from benchmarks.results import Result, Results
from benchmarks.scenarios import GROUPS, SCENARIOS, Scenario
from benchmarks.systems import CACHE, ROOT, SYSTEMS, System
from benchmarks.trial import Bench
from towpath.embedded import throwaway

_GROUPS = {**GROUPS, "page": [SCENARIOS[name] for name in page.SHOWN]}
_POSITIVE = click.FloatRange(0, 10_000, min_open=True)
_LISTING = "\b\n" + "\n".join(
    f"{group}:\n" + "\n".join(f"  {each.name:18}{each.run.__doc__}" for each in scenarios)
    for group, scenarios in GROUPS.items()
)


@click.command(epilog=_LISTING, context_settings={"show_default": True, "max_content_width": 100})
@click.argument(
    "names", nargs=-1, type=click.Choice([*_GROUPS, *SCENARIOS]), metavar="[SCENARIO]..."
)
@click.option(
    "-s",
    "--system",
    "chosen",
    multiple=True,
    type=click.Choice(list(SYSTEMS)),
    help="Run only this system. May be repeated.",
)
@click.option("-r", "--repeats", default=3, type=click.IntRange(1))
@click.option("--scale", default=1.0, type=_POSITIVE, help="Multiplies the numbers of jobs.")
@click.option("--bound", default=5.0, type=_POSITIVE, help="Seconds that a slow peer gets.")
@click.option("--steady-seconds", default=600.0, type=_POSITIVE, help="Length of a steady run.")
@click.option(
    "--results",
    "path",
    default=CACHE / "results.json",
    show_default=".bench_cache/results.json",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file that results are merged into.",
)
@click.option("--report", is_flag=True, help="Run nothing: print the saved results.")
@click.option("--publish", is_flag=True, help="Run nothing: rewrite docs/performance.md from them.")
def main(
    names: tuple[str, ...],
    chosen: tuple[str, ...],
    repeats: int,
    scale: float,
    bound: float,
    steady_seconds: float,
    path: Path,
    report: bool,
    publish: bool,
) -> None:
    """Runs scenarios, or groups of them, on a PostgreSQL of its own. The default is `comparison`.

    The group `page` has all that docs/performance.md shows.

    Exits with 1 if a system gave no figure. A missed target is only reported.
    """
    try:
        saved = results.read(path)
    except msgspec.DecodeError as error:
        raise click.ClickException(f"{path} holds no results ({error}). Name another.") from None
    if report or publish:
        if names or chosen:
            raise click.UsageError("--report and --publish take all saved results. Name none.")
        if not saved:
            raise click.ClickException(f"There are no results in {path}. Run a scenario first.")
        if report:
            _print(saved)
        if publish:
            try:
                page.publish(saved, ROOT / "docs/performance.md")
            except ValueError as error:
                raise click.ClickException(str(error)) from None
            click.echo("Rewrote docs/performance.md.")
        return
    scenarios = {
        scenario.name: scenario
        for name in names or ["comparison"]
        for scenario in _GROUPS.get(name) or [SCENARIOS[name]]
    }
    wanted = [system for system in SYSTEMS.values() if not chosen or system.name in chosen]
    if not any(scenario.takes(system) for scenario in scenarios.values() for system in wanted):
        raise click.UsageError(f"{' and '.join(chosen)} cannot run {' or '.join(scenarios)}.")
    for name in list(os.environ):
        if name.startswith("PG"):  # they could lead a driver to another server, or tune a peer
            del os.environ[name]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it too cleans up
    failed = False
    with throwaway({"max_connections": "200"}) as server:
        blank = Result("", results.describe_machine(server), uuid.uuid4().hex, scale)
        for scenario in scenarios.values():
            benches = [
                Bench(server, system, scale, bound, steady_seconds, repeats)
                for system in wanted
                if scenario.takes(system)
            ]
            found = _measure(scenario, benches, repeats, blank)
            failed |= any(result.failure for result in found.values())
            if found:
                saved = results.merge(path, {scenario.name: found})
    _print({name: saved[name] for name in scenarios if name in saved})
    sys.exit(failed)


def _measure(
    scenario: Scenario, benches: list[Bench], repeats: int, blank: Result
) -> dict[str, Result]:
    failures: dict[System, str] = {}
    # Systems take turns within each repeat, so that a slow minute is not one system's alone.
    for repeat in range(repeats):
        for bench in benches:
            system = bench.system
            if system in failures or (repeat and not scenario.repeats(system)):
                continue
            try:
                systems.install(system)
                began = time.monotonic()
                scenario.run(bench)
            except (Failure, psycopg.Error) as error:
                failures[system] = str(error).partition("\n")[0]
                said = "\n".join([f"FAILED: {error}", *getattr(error, "__notes__", ())])
            else:
                latest = (f"{name} {tables.number(v[-1])}" for name, v in bench.figures.items())
                said = f"{', '.join(latest)} [{time.monotonic() - began:.0f} s]"
            click.echo(f"{scenario.name} {repeat + 1}, {system.name}: {said}", err=True)
    found = {}
    for bench in benches:
        system = bench.system
        version = system.version
        if not system.is_peer and (commit := results.commit()):
            version += f" at {commit}"
        found[system.name] = result = msgspec.structs.replace(blank, version=version)
        if system in failures:
            result.failure = failures[system]
        else:
            result.figures, result.notes = bench.figures, bench.notes
    return found


def _print(saved: Results) -> None:
    for group, scenarios in GROUPS.items():
        table = tables.build(scenarios, saved)
        if table.rows:
            click.secho(f"\n{group.capitalize()}: median (lowest to highest)", bold=True)
        for label, *cells, verdicts in table.rows:
            if len(cells) == 1:
                click.echo(f"{label:68} {cells[0]:28} {verdicts}".rstrip())
                continue
            click.echo(label)
            for title, cell in zip(
                [*table.header[1:-1], "target"], [*cells, verdicts], strict=True
            ):
                if cell:
                    click.echo(f"    {title:19}{cell}")
        for place, note in enumerate(table.notes, 1):
            click.echo(f"[{place}] {note}")


if __name__ == "__main__":
    main(prog_name="scripts/benchmark")
