"""A figure counts only if the work behind it was right."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from benchmarks.jobs import Jobs

from tests.ledger_checks import overshoots


class Failure(Exception):
    """A trial gives no figure, for this reason."""


class Run(NamedTuple):
    """One call of a handler, on the machine's monotonic clock."""

    number: int
    started: float
    ended: float


def verify(
    runs: Iterable[Run],
    loaded: Sequence[Jobs],
    *,
    completed: int,
    finished: Sequence[Jobs] = (),
    cap: int | None = None,
) -> None:
    """`completed` is the database's count. Every job in `finished` must have run."""
    ordered = sorted(runs, key=lambda run: run.started)
    times = Counter(run.number for run in ordered)
    spans = [jobs.numbers for jobs in loaded if not jobs.delay]
    for number, count in times.items():
        if count > 1:
            raise Failure(f"job {number} ran {count} times")
        if not any(number in span for span in spans):
            raise Failure(f"job {number} ran, but was not due or not enqueued")
    for jobs in finished:
        for number in jobs.numbers:
            if number not in times:
                raise Failure(f"job {number} never ran")
    if completed > len(times):
        raise Failure(f"{completed} jobs are recorded as completed, but {len(times)} ran")
    if cap is not None:
        _verify_cap("the queue", ordered, cap)
    for jobs in loaded:
        if jobs.lanes:
            _verify_lanes(ordered, jobs)


def _verify_lanes(ordered: list[Run], jobs: Jobs) -> None:
    lanes: dict[int, list[Run]] = defaultdict(list)
    numbers = jobs.numbers
    for run in ordered:
        if run.number in numbers:
            lanes[(run.number - jobs.first) % jobs.lanes].append(run)
    for offset, runs in lanes.items():
        name = f"lane {jobs.key(runs[0].number)}"
        for due, run in zip(numbers[offset :: jobs.lanes], runs, strict=False):
            if run.number != due:
                raise Failure(f"job {run.number} started out of order in {name}, before {due}")
        _verify_cap(name, runs, jobs.cap)


def _verify_cap(name: str, ordered: list[Run], cap: int) -> None:
    for _, _, others in overshoots(((run.started, run.ended, run.number) for run in ordered), cap):
        raise Failure(f"{len(others) + 1} jobs ran at once in {name}, over its cap of {cap}")
