"""Six scenes. Each reports what the database says, and fails if that is not what was promised."""

import itertools
import time
from collections.abc import Callable
from typing import TypeVar

from rich.console import Console
from rich.status import Status

from towpath import JobInfo, NewJob, Ordering, RunInfo
from towpath.demo.stage import DemoFailed, Stage, open_stage
from towpath.model import words
from towpath.runtime.clock import monotonic

T = TypeVar("T")

_PATIENCE = 90
_FLOOD = 300
_CAP = 2


def run(pace: float) -> None:
    """`pace` scales the time that the jobs take, and that is left for reading."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print("Starting a throwaway PostgreSQL and two workers.")
    with console.status("Starting") as status, open_stage() as stage:
        tour = Tour(stage, console, status, pace)
        tour.start()
        for scene in (tour.priority, tour.retry, tour.dlq, tour.flood, tour.document, tour.crash):
            scene()
            time.sleep(0.5 * pace)
        tour.reconcile()
    console.print("The workers are gone, and the database is deleted.")


def _expect(holds: object, promise: str) -> None:
    if not holds:
        raise DemoFailed(f"The demo failed. It expected that {promise}.")


class Tour:
    def __init__(self, stage: Stage, console: Console, status: Status, pace: float) -> None:
        self._stage = stage
        self._queue = stage.queue.sync
        self._console = console
        self._status = status
        self._pace = pace
        self._ids: list[int] = []
        self._told: set[tuple[int, int]] = set()

    def start(self) -> None:
        for _ in range(2):
            self._stage.start_worker("--concurrency", "4", "--recovery-interval", "0.25")
        self._until("two workers start", lambda: len(self._queue.get_workers()) == 2)
        for worker in reversed(self._queue.get_workers()):
            self._say(
                f"worker {worker.id} is process {worker.pid}, with {worker.concurrency} slots"
            )

    def priority(self) -> None:
        self._heading("1. Priority: five reports wait in a queue that runs one at a time")
        self._queue.set_queue("reports", global_concurrency=1)
        payload = {"seconds": 0.35 * self._pace}
        waiting = self._enqueue(
            *(
                NewJob("build-report", payload, queue="reports", priority=priority)
                for priority in (0, 50, 10, 100, -5)
            )
        )
        self._say(
            "enqueued with priorities " + ", ".join(str(self._job(id).priority) for id in waiting)
        )
        ran: list[JobInfo] = []

        def all_ran() -> bool:
            done = [job for job in map(self._job, waiting) if job.ended_at and job not in ran]
            for job in sorted(done, key=lambda job: job.ended_at or job.enqueued_at):
                self._say(
                    f"job {job.id}, priority {job.priority}: {job.status} on worker {job.worker_id}"
                )
                ran.append(job)
            return len(ran) == len(waiting)

        self._until("the reports are built", all_ran)
        priorities = [job.priority for job in ran]
        _expect(priorities == sorted(priorities, reverse=True), "higher priorities run first")

    def retry(self) -> None:
        self._heading("2. A retry: the payment provider is down for a moment")
        payload = {"amount": 4200, "outages": 1, "seconds": 0.3 * self._pace}
        (id,) = self._enqueue(NewJob("charge-card", payload))
        outcomes = [run.outcome for run in self._follow(id)]
        _expect(outcomes == ["failed", "completed"], "the charge fails once and then completes")

    def dlq(self) -> None:
        self._heading("3. The dead letter queue: an invoice that cannot be sent")
        (id,) = self._enqueue(NewJob("send-invoice", {"customer": "acme"}, max_attempts=2))
        self._follow(id)
        dead = self._queue.get_dlq()
        _expect([job.id for job in dead] == [id], "the invoice ends in the DLQ")
        self._say(f"job {id} is in the DLQ after {dead[0].attempts} attempts", "red")
        time.sleep(0.5 * self._pace)
        self._say("adding the missing address, and replaying the job")
        self._stage.add_address("acme")
        self._queue.replay(id)
        _expect(self._follow(id)[-1].outcome == "completed", "the replayed invoice is sent")

    def flood(self) -> None:
        self._heading(
            f"4. Lanes: one tenant floods a queue with {_FLOOD} webhooks, another sends 3"
        )

        def webhooks(tenant: str, count: int) -> list[NewJob]:
            lane = Ordering(f"tenant:{tenant}", concurrency=_CAP)
            payload = {"seconds": 0.018 * self._pace}
            return [NewJob("deliver-webhook", payload, queue="webhooks", ordering=lane)] * count

        def jobs(tenant: str) -> list[JobInfo]:
            return self._queue.get_jobs(_FLOOD, lane=f"tenant:{tenant}")

        quiet_ids = self._enqueue(*webhooks("loud", _FLOOD), *webhooks("quiet", 3))[_FLOOD:]
        self._until(
            "the quiet tenant is served", lambda: all(job.ended_at for job in jobs("quiet"))
        )
        last = max(map(self._job, quiet_ids), key=lambda job: job.ended_at or job.enqueued_at)
        assert last.ended_at
        behind = sum(not job.ended_at or job.ended_at > last.ended_at for job in jobs("loud"))
        took = (last.ended_at - last.enqueued_at).total_seconds()
        self._say(
            f"tenant:quiet, last in the queue, is done after {took:.2f} s, while {behind} of "
            "tenant:loud's jobs are unfinished",
            "green",
        )
        _expect(behind, "the quiet tenant does not wait for the flood")
        self._until(
            "the flood drains", lambda: self._queue.stats("webhooks").completed > _FLOOD + 2
        )
        loud = jobs("loud")
        steps = [(job.started_at, 1) for job in loud] + [(job.ended_at, -1) for job in loud]
        peak = max(itertools.accumulate(step for _, step in sorted(steps)))
        self._say(
            f"tenant:loud has its {len(loud)} done, at most {peak} at once (its cap is {_CAP})"
        )
        _expect(peak <= _CAP, "the lane's cap holds")

    def document(self) -> None:
        self._heading("5. A job that waits: a document's pages are read, and a person approves")
        (id,) = self._enqueue(NewJob("review-document", {"pages": 6, "seconds": 0.3 * self._pace}))
        self._until("the pages are read", lambda: "approval" in (self._job(id).waiting_for or ""))
        pages = self._queue.get_jobs(parent=id)
        self._ids += [page.id for page in pages]
        spent = words.spend(self._queue.get_family(id).spent)
        self._say(f"its {len(pages)} children have completed, and spent on the quota {spent}")
        self._say(self._queue.explain(id))
        time.sleep(0.5 * self._pace)
        self._say("sending the event 'approval'")
        self._queue.send_event(id, "approval", "yes")
        self._until("the document ends", lambda: self._job(id).ended_at)
        total, result = sum(page.result for page in pages), self._job(id).result
        _expect(result and result["words"] == total, "the parent adds up its children")
        self._say(f"job {id} has completed, with the {total:,} words of all its pages", "green")

    def crash(self) -> None:
        self._heading("6. A crash: a worker is killed in the middle of an export")
        payload = {"pages": 8, "seconds": max(0.3 * self._pace, 0.2)}
        (id,) = self._enqueue(NewJob("export-orders", payload, lease_duration=2))
        job = self._until("the export begins", lambda: (job := self._job(id)).cursor and job)
        victim = next(each for each in self._queue.get_workers() if each.id == job.worker_id)
        self._stage.kill_worker(victim.pid)
        self._say(f"job {id} is on worker {victim.id}, with page {self._job(id).cursor} of 8 saved")
        self._say(f"sent SIGKILL to worker {victim.id} (process {victim.pid})", "red")
        runs = self._follow(id)
        _expect(
            "crashed" in [run.outcome for run in runs] and runs[-1].worker_id != victim.id,
            "the other worker takes the export over",
        )
        if result := self._job(id).result:
            self._say(f"worker {runs[-1].worker_id} went on from page {result['began_at_page']}")

    def reconcile(self) -> None:
        completed = {job.id for job in self._queue.get_jobs(10_000, status="completed")}
        if missing := sorted(set(self._ids) - completed):
            raise DemoFailed(f"The demo failed. These jobs are missing or unfinished: {missing}.")
        breaches = self._queue.check()
        _expect(not breaches, f"the stored invariants hold, but: {' '.join(breaches)}")
        self._heading(f"{len(self._ids)} jobs enqueued, {len(completed)} completed, none missing.")

    def _enqueue(self, *jobs: NewJob) -> list[int]:
        ids = [added.id for added in self._queue.enqueue_many(jobs)]
        self._ids += ids
        return ids

    def _job(self, id: int) -> JobInfo:
        if not (job := self._queue.get_job(id)):
            raise DemoFailed(f"The demo failed. Job {id} is missing.")
        return job

    def _follow(self, id: int) -> list[RunInfo]:
        """Tells of each run as it ends, until the job has."""

        def history_at_the_end() -> list[RunInfo]:
            ended, runs = self._job(id).ended_at, self._queue.history(id)
            for run in runs:
                if run.outcome and (id, run.number) not in self._told:
                    self._told.add((id, run.number))
                    line = f"job {id}, run {run.number} on worker {run.worker_id}: {run.outcome}"
                    if run.error:
                        self._say(f"{line} ({run.error})", "yellow")
                    else:
                        self._say(line, "green")
            return runs if ended else []

        return self._until(f"job {id} ends", history_at_the_end)

    def _until(self, what: str, look: Callable[[], T]) -> T:
        give_up_at = monotonic() + _PATIENCE
        while not (found := look()):
            _expect(monotonic() < give_up_at, f"{what} within {_PATIENCE} s")
            self._stage.check_workers()
            stats = self._queue.stats()
            self._status.update(
                f"[dim]pending {stats.pending}  processing {stats.processing}  retrying "
                f"{stats.failed}  completed {stats.completed}  dlq {stats.dlq}"
            )
            time.sleep(0.05)
        return found

    def _heading(self, title: str) -> None:
        self._console.print(f"\n{title}", style="bold")

    def _say(self, line: str, style: str | None = None) -> None:
        self._console.print(f"   {line}", style=style)
