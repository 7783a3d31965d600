import asyncio
import datetime
import os

from asgiref.sync import sync_to_async
from django.db import connection, transaction

from towpath import Fatal, Ordering, Step, current_job
from towpath.integrations.django import defaults, get_queue, new_job

from tests.integrations.django_project.framework import task

queue = get_queue()

WRITE = "INSERT INTO ledger SELECT %s, count(*) FROM worker_connections"


class Declined(Exception):
    pass


def query(statement, *parameters):
    with connection.cursor() as cursor:
        cursor.execute(statement, parameters or None)
        return cursor.fetchone()[0]


@task
def echo(*args, **kwargs):
    return args, kwargs


@task
def add(a, b=0):
    return a + b


@task(backend="immediate")
def declared_elsewhere():
    return "ran"


@task
def give(what):
    return {"date": datetime.date(2026, 1, 2), "object": object()}[what]


@task(takes_context=True)
def flaky(context, failures):
    if context.attempt <= failures:
        raise Declined(f"attempt {context.attempt}")
    return [context.task_result.id, context.task_result.status, len(context.task_result.errors)]


@task(takes_context=True)
async def flaky_async(context, failures):
    if context.attempt <= failures:
        raise Declined(f"attempt {context.attempt}")
    return [context.task_result.id, context.task_result.status, len(context.task_result.errors)]


@defaults(max_attempts=1)
@task
def fail(how):
    if how == "query":
        query("SELECT 1 / 0")
    raise {
        "builtin": KeyError("missing"),
        "silent": Declined(),
        "long": Declined("x" * 100_000),
        "misleading": ValueError("x\nthis.ValueError: x"),
        "group": ExceptionGroup("several", [Declined("one")]),
        "group of two": ExceptionGroup("several", [Declined("one"), KeyError("two")]),
        "fatal": Fatal("no such card"),
    }[how]


@task(takes_context=True)
def deferring(context):
    if not (job := current_job()).deferrals:
        job.move_to_delayed(0)
    return context.attempt


@defaults(timeout=0.2, max_attempts=1)
@task
async def hang():
    await asyncio.Event().wait()


@defaults(ordering=lambda tenant, region, **_: Ordering(f"{region}:{tenant}"), max_attempts=7)
@task(queue_name="mail", takes_context=True)
def in_lane(context, tenant, region="eu"):
    pass


@task
def backend_pid():
    return query("SELECT pg_backend_pid()")


@task
async def meet():
    """Returns only once two of these are in the database at the same time."""
    await sync_to_async(query)("SELECT pg_advisory_lock_shared(1)")
    return await sync_to_async(query)("SELECT pg_backend_pid()")


@task
def leak_a_transaction():
    transaction.atomic().__enter__()
    query("SELECT 1")


@defaults(executor="process")
@task(takes_context=True)
def in_child(context):
    return [os.getpid(), context.attempt, query("SELECT current_database()")]


@queue.register("native-in-child", executor="process")
async def native_in_child(job):
    return await sync_to_async(query)("SELECT current_database()")


@queue.register("native")
def native(job):
    return query("SELECT current_database()")


@defaults(max_attempts=1)
@task
def write(number):
    """Every tenth fails, in one of two ways, and takes its row with it."""
    with transaction.atomic():
        query(f"{WRITE} RETURNING 1", number)
        if number % 20 == 0:
            raise Declined(number)
        if number % 10 == 0:
            query("SELECT 1 / 0")


@defaults(max_attempts=1)
@task
async def write_async(number):
    await sync_to_async(write.call)(number)


# Tasks that wait

made = []


def make(what: str) -> str:
    made.append(what)
    return f"{what} in {query('SELECT current_database()')}"


@task(queue_name="mail", priority=7)
def give_up(job_id):
    return queue.sync.get_job(job_id).status


def _flow(job, count):
    first = job.step("first", make, "plan")
    parts = job.join("parts", (new_job(add, n, b=1) for n in range(count)))
    job.sleep("rest", 0)
    return [first, sum(parts.results()), job.wait_for("approval")]


@defaults(on_failure=give_up)
@task
def flow(count):
    return _flow(current_job().sync, count)


@defaults(executor="process")
@task
def flow_in_child(count):
    return _flow(current_job().sync, count)


@task
async def flow_async(count):
    job = current_job()
    first = await job.step("first", make, "plan")
    parts = await job.join("parts", [new_job(add, n, b=1) for n in range(count)])
    await job.sleep("rest", 0)
    return [first, sum([each async for each in parts.results()]), await job.wait_for("approval")]


@task
def merge():
    return list(current_job().sync.dependencies().results())


@defaults(retry_on=KeyError, on_failure=lambda how: give_up)
@task
def picky(how):
    fail.call(how)


@task
def charge_and_fail():
    job = current_job().sync
    job.step(Step("charge", undo=echo, returns=datetime.date), datetime.date, 2027, 1, 2)
    job.emit("M4RKER")
    raise Fatal("M4RKER")
