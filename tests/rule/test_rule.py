"""A handler that waits does what the same function would do if its waits simply blocked.

For a long run: TOWPATH_TEST_HANDLERS=5000 scripts/test tests/rule -k random -n 0 -s --timeout 0
"""

import collections
import json
import os
import random

import pytest
from cryptography.fernet import Fernet

from towpath import NewJob, Queue

from tests.repair.test_output import clean
from tests.rule import oracle
from tests.rule.shapes import Shapes
from tests.rule.worker import cipher_in
from tests.support import until_sync

COUNT = int(os.environ.get("TOWPATH_TEST_HANDLERS", 150))
ROUND = 250


class Bench:
    def __init__(self, url, sql, processes, folder):
        self._url, self._sql, self._processes, self._folder = url, sql, processes, folder
        self._random = random.Random(0)
        self.counts = collections.Counter()

    def run(self, shapes, *, kills=0, variant=""):
        """Returns the faults of each shape that has any, by its place."""
        (self._folder / "ledger").unlink(missing_ok=True)
        with Queue(self._url, cipher=cipher_in(self._folder)) as queue:
            added = queue.sync.enqueue_many(NewJob("shape", s.tree, max_attempts=8) for s in shapes)
            senders = [
                NewJob("sender", [each.id, name], delay=delay)
                for each, shape in zip(added, shapes, strict=True)
                for name, delay in shape.events.items()
            ]
            self._work(queue, kills, variant, len(shapes), senders)
            jobs = [queue.sync.get_job(each.id) for each in added]
            more = {job.id: [*self._repair_faults(queue.sync, job)] for job in jobs}
        lines = {job.id: [] for job in jobs}
        for text in (self._folder / "ledger").read_text().splitlines():
            job_id, *line = json.loads(text)
            for each in lines.values() if job_id is None else [lines[job_id]]:
                each.append(line)
        self.counts.update(job.status for job in jobs)
        self.counts.update(
            parked=sum(job.deferrals > 0 for job in jobs),
            refused=sum((job.last_error or "").startswith("Refused") for job in jobs),
            retried=sum(job.status == "completed" and job.last_error is not None for job in jobs),
        )
        judged = (
            (shape.tree, lines[job.id], oracle.judge(shape.tree, job, lines[job.id]) + more[job.id])
            for shape, job in zip(shapes, jobs, strict=True)
        )
        return [(faults, tree, lines) for tree, lines, faults in judged if faults]

    def _repair_faults(self, queue, job):
        """Of its output, its undos, and what a rerun keeps."""
        steps = [it for it in queue.get_steps(job.id) if it.kind == "step"]
        stored = [it.name for it in steps if it.status == "ok"]
        shown = clean(queue.follow(job.id))
        if len(set(shown)) < len(shown) or {"top", *(f"{it} begins" for it in stored)} - {*shown}:
            yield f"its output is {shown}"
        undone = [queue.get_job(it.undo_id).payload for it in steps if it.undo_id]
        self.counts["undone"] += len(undone)
        if job.status == "completed" or job.id % 2 == 0:
            yield from (f"{name} was undone" for name in undone)
        elif len(set(undone)) < len(undone) or set(stored) - set(undone):
            yield f"{undone} were undone, of {stored}"
        if job.status == "completed" and stored:
            rerun = queue.rerun(job.id, stored[-1])
            kept = [
                it for it in queue.get_steps(rerun.id) if it.kind == "step" and it.status == "ok"
            ]
            if any(it.name == stored[-1] or it.value != it.name for it in kept):
                yield f"a rerun from {stored[-1]} keeps {kept}"
            queue.cancel(rerun.id)
            if any(it.undo_id for it in queue.get_steps(rerun.id)):
                yield "a rerun has undone a step that it only kept"

    def _work(self, queue, kills, variant, count, senders):
        def start():
            lines = self._random.randrange(count, 4 * count) if kills else -1
            arguments = self._url, self._folder, lines, variant
            return self._processes.start("-m", "tests.rule.worker", *arguments)

        def has_ended():
            nonlocal worker, kills
            if worker.poll() is not None:
                assert worker.returncode == -9, worker.output()
                kills -= 1
                self.counts["kills"] += 1
                # So that no lease is waited for, and no job is suspected of the kill.
                self._sql("UPDATE towpath.running SET lease = 0")
                self._sql("UPDATE towpath.job SET crashes = 0 WHERE crashes > 0")
                worker = start()
            return not self._sql(
                "SELECT FROM towpath.jobs WHERE type = 'shape' AND ended_at IS NULL"
            )

        worker = start()
        until_sync((self._folder / "ledger").exists)
        queue.sync.enqueue_many(senders)
        try:
            until_sync(has_ended)
        except AssertionError:
            stuck = self._sql("SELECT id, payload FROM towpath.jobs WHERE ended_at IS NULL LIMIT 3")
            pytest.fail(f"They hang: {[(queue.sync.explain(id), tree) for id, tree in stuck]}")
        worker.kill()
        worker.wait()
        self._sql("UPDATE towpath.running SET lease = 0")


@pytest.fixture
def bench(url, sql, processes, tmp_path):
    return Bench(url, sql, processes, tmp_path)


@pytest.mark.parametrize("is_sealed", [False, True], ids=["clear", "sealed"])
def test_random_handlers_do_what_they_would_with_waits_that_block(bench, tmp_path, is_sealed):
    if is_sealed:
        (tmp_path / "key").write_bytes(Fernet.generate_key())
    for first in range(0, COUNT, ROUND):
        shapes = [Shapes(seed) for seed in range(first, min(first + ROUND, COUNT))]
        for faults, tree, lines in bench.run(shapes, kills=2):
            pytest.fail("\n".join(map(str, [faults, tree, *lines])))
    print(dict(bench.counts))
    assert all(bench.counts[each] for each in ("completed", "parked", "retried", "kills", "undone"))


def fixed(tree, events):
    shape = Shapes(0)
    shape.tree, shape.events = tree, events
    return shape


def leaf(kind, number, step=""):
    return [kind, number, f"{number} {step}", 0.2]


# For each wrong design, a handler of the grammar that is sure to show it.
TELLING = {
    "a_wait_that_raises": fixed(
        ["finally", 0, leaf("sleep", 1), leaf("step", 2, "sound 0")], {}
    ),
    "a_failure_not_stored": fixed(
        ["then", 0, ["fallback", 1, leaf("step", 2, "flaky 0")], leaf("sleep", 3)], {}
    ),
    "answers_out_of_order": fixed(
        ["then", 0, ["open race", 1, leaf("step", 2, "sound 0.1"), leaf("step", 3, "sound 0")],
         leaf("sleep", 4)], {}
    ),
}  # fmt: skip


@pytest.mark.parametrize("variant", TELLING)
def test_a_wrong_design_is_caught(bench, variant):
    assert bench.run([TELLING[variant]] * 5, variant=variant)


def test_the_handlers_that_catch_wrong_designs_pass_on_the_right_one(bench):
    assert bench.run([*TELLING.values()] * 5) == []
