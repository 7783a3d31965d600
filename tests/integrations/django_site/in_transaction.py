"""The site's tests of jobs and `atomic()` blocks together."""

import contextlib

from asgiref.sync import async_to_sync
from django.contrib.auth.models import Group
from django.db import transaction
from django.test import TestCase, TransactionTestCase

from django_site.tasks import queue
from towpath import Step, current_job
from towpath.testing import drain, eager, enqueued


def names():
    return sorted(Group.objects.values_list("name", flat=True))


def add(name: str) -> None:
    Group.objects.create(name=name)


@queue.task
def copy(name: str) -> None:
    job = current_job()
    job.sync.step("first", add, f"{Group.objects.get(name=name).name} 1")
    job.sync.sleep("a day", 86400)
    with transaction.atomic():
        job.sync.step(Step("second", connection=transaction.get_connection()), add, f"{name} 2")


@queue.task
async def copy_async(name: str) -> int:
    await current_job().step("first", add, f"{name} async")
    return await Group.objects.acount()


@queue.task(max_attempts=1)
def careless() -> None:
    with transaction.atomic():
        current_job().sync.step("add", add, "uncommitted")


@queue.task(max_attempts=1)
def clash(name: str) -> None:
    add(name)


class RolledBack(TestCase):
    def test_drain_runs_jobs_on_the_tests_own_rows(self):
        add("staff")
        added = copy.sync.enqueue("staff")
        copy_async.sync.enqueue("staff")
        assert [job.status for job in drain.sync(queue, skip_delays=True)] == ["completed"] * 2
        assert names() == ["staff", "staff 1", "staff 2", "staff async"]
        assert queue.sync.wait(added.id).status == "completed"
        assert queue.sync.stats().completed == 2

    async def test_so_it_does_in_an_async_test(self):
        await Group.objects.acreate(name="staff")
        await copy_async.enqueue("staff")
        await copy.enqueue("staff")
        assert [job.result for job in await drain(queue, skip_delays=True)] == [2, None]

    def test_a_block_of_the_handlers_own_still_counts_as_open(self):
        careless.sync.enqueue()
        [job] = drain.sync(queue, raise_errors=False)
        assert ("left writes uncommitted" in job.last_error, names()) == (True, [])

    def test_a_failed_statement_ends_only_its_run(self):
        add("staff")
        clash.sync.enqueue("staff")
        clash.sync.enqueue("guests")
        jobs = drain.sync(queue, raise_errors=False)
        assert ([job.status for job in jobs], names()) == (
            ["dlq", "completed"],
            ["guests", "staff"],
        )

    def test_eager(self):
        with eager(queue, skip_delays=True):
            add("staff")
            copy.sync.enqueue("staff")
            assert names() == ["staff", "staff 1", "staff 2"]


class Committed(TransactionTestCase):
    def test_a_task_joins_the_block_around_it(self):
        kept = clash.sync.enqueue("kept")
        with contextlib.suppress(ZeroDivisionError), transaction.atomic():
            added = clash.sync.enqueue("rolled back")
            assert queue.sync.get_job(added.id).status == "pending"
            queue.sync.cancel(kept.id)
            raise ZeroDivisionError
        assert [(job.id, job.status) for job in enqueued.sync(queue)] == [(kept.id, "pending")]

    def test_so_it_does_from_async_code_that_the_block_calls(self):
        async def view():
            await clash.enqueue("rolled back")

        with transaction.atomic():
            async_to_sync(view)()
            transaction.set_rollback(True)
        assert enqueued.sync(queue) == []
