"""Drives the SQL one step at a time, in place of workers, so that a test decides every order."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import psycopg
from psycopg import pq

from towpath import NewJob
from towpath.storage.calls import journal, maintenance, manage, produce, quotas, read, waits, work
from towpath.storage.calls.operation import as_function
from towpath.storage.calls.wire import Fence, Outcome, WorkerSpec
from towpath.worker.fetching.floors import Floors

from tests.support import PATIENCE, until_sync

HOUR = 3600


class Session(contextlib.AbstractContextManager):
    """A connection, and a worker that does only what it is told. Outside `begin`, steps commit."""

    def __init__(self, url):
        self.url = url
        self._connection = psycopg.connect(url, autocommit=True)
        # As on towpath's own connections, whatever the server's default.
        self._connection.execute("SET default_transaction_isolation = 'read committed'")
        self._thread = ThreadPoolExecutor(1)
        self.reset()
        self.worker_id = None
        self.fences = {}  # by job id: of its latest claim by this session
        self._floors = Floors()

    @property
    def bookmark(self):
        return self._floors.bookmark()

    def __exit__(self, *exception):
        self._connection.cancel_safe()
        self._thread.shutdown()
        self._connection.close()

    def sql(self, statement, *parameters):
        cursor = self._connection.execute(statement, parameters or None)
        return None if cursor.description is None else cursor.fetchall()

    def run(self, operation):
        texts = [None if each is None else each.decode() for each in operation.arguments]
        statement = as_function("towpath", operation, "%s")
        [(reply,)] = self.sql(statement, *texts)
        return operation.decode(reply.encode())

    def reset(self):
        self._connection.rollback()
        self.sql("SET lock_timeout = '30s'")  # so that an unforeseen wait fails, and does not hang

    def wipe(self):
        tables = self.sql(
            "SELECT tablename FROM pg_tables"
            " WHERE schemaname = 'towpath' AND tablename <> 'schema_version'"
        )
        self.sql("".join(f"DELETE FROM towpath.{table};" for (table,) in tables))

    # Transactions

    def begin(self, isolation="READ COMMITTED"):
        self.sql(f"BEGIN ISOLATION LEVEL {isolation}")
        self.sql("SELECT 1")  # takes the snapshot
        return self

    def commit(self):
        assert self._connection.info.transaction_status == pq.TransactionStatus.INTRANS
        self.sql("COMMIT")

    def rollback(self):
        self.sql("ROLLBACK")

    def meanwhile(self, step, *arguments, **options):
        """Starts a step, and returns once it has ended or waits for another's lock."""
        pid = self._connection.info.backend_pid
        future = self._thread.submit(step, *arguments, **options)
        with psycopg.connect(self.url, autocommit=True) as observer:
            blockers = "SELECT pg_blocking_pids(%s)"
            until_sync(lambda: future.done() or observer.execute(blockers, [pid]).fetchone()[0])
        return Step(future)

    # A producer's and an operator's steps

    def enqueue_many(self, jobs):
        return self.run(produce.enqueue(produce.to_specs(list(jobs))))

    def add(self, count, type="t", **options):
        return [each.id for each in self.enqueue_many([NewJob(type, **options)] * count)]

    def enqueue(self, payload=None, **options):
        return self.enqueue_many([NewJob("t", payload, **options)])[0]

    def on_job(self, action, job_id):
        return self.run(manage.on_job(action, job_id))

    def set_lane(self, key, queue="default", **changes):
        self.run(manage.set_lane(queue, key, changes))

    def set_queue(self, name="default", **changes):
        self.run(manage.set_queue(name, changes))

    def job(self, job_id):
        return self.run(read.get_job(job_id))

    def check(self):
        return self.run(read.check())

    # A worker's and a scheduler's steps

    def register(self, queues=None, types=("t",), concurrency=100):
        spec = WorkerSpec("test", 0, queues, list(types), [], concurrency, None, HOUR)
        self.worker_id = self.run(work.register_worker(None, spec))
        self._floors = Floors()
        return self

    def exchange(self, want=0, outcomes=(), queues=None):
        reply = self.run(
            work.exchange(
                self.worker_id,
                queues,
                want=want,
                lease=HOUR,
                completed=[each for each in outcomes if each.outcome == "completed"],
                others=[each for each in outcomes if each.outcome != "completed"],
                bookmark=self.bookmark,
            )
        )
        for job in reply.jobs or ():
            self.fences[job.id] = Fence(job.id, reply.token, self.worker_id)
        self._floors.count(reply)
        return reply

    def claim(self, want=100, queues=None):
        return [job.id for job in self.exchange(want, queues=queues).jobs or ()]

    def admit(self):
        self.exchange()

    def outcome(self, job_id, kind="completed", **details):
        return Outcome(job_id, self.fences[job_id].token, kind, **details)

    def finish(self, job_id, kind="completed", **details):
        return self.hand_in(self.outcome(job_id, kind, **details))

    def hand_in(self, outcome):
        """Returns the job's status, or 'refused', or 'busy'."""
        reply = self.exchange(outcomes=[outcome])
        return reply.fates[0] if reply.fates else "refused" if reply.refused else "completed"

    def drain(self):
        """Runs all that can run, one job at a time, and returns the order."""
        order = []
        while (reply := self.exchange(1)).jobs or reply.more:
            for job in reply.jobs or ():
                order.append(job.id)
                assert self.finish(job.id) == "completed"
        return order

    # Jobs that wait

    def join(self, job_id, jobs, name="kids"):
        """Adds the children and asks for them, as a handler does. Returns their ids."""
        added = self.run(waits.add_children(self.fences[job_id], name, produce.to_specs(jobs)))
        self.ask(job_id, "join", name)
        return [each.id for each in added]

    def ask(self, job_id, kind, name, due=None):
        """As a handler's first call of that name in a run. The entry is None until it is over."""
        ask = journal.Ask(kind, name, 1, delay=due)
        asked = journal.Record(self.fences[job_id], [], [], journal.Waits(None, asks=[ask]))
        [recorded] = self.run(journal.record([asked]))
        assert recorded.fate == "stored"
        return next((each for each in recorded.entries if each.key == (kind, name, 1)), None)

    def completed_in(self, job_id, name="kids"):
        return json.loads(self.ask(job_id, "join", name).value)["completed"]

    def park(self, job_id):
        return self.finish(job_id, "parked")

    def send_event(self, job_id, name="go", value=None):
        return self.run(waits.send_event(job_id, name, value))

    def follow_up(self):
        while self.run(maintenance.follow_up(1000)):
            pass

    def spend(self, quota, job_id=None, **amounts):
        runs = [self.fences[job_id]] if job_id else []
        request = quotas.Request([quota], {u: Decimal(n) for u, n in amounts.items()}, runs)
        [answer] = self.run(quotas.spend([request]))
        return request, answer

    def lease(self, name, job_id, limit=1):
        """The token, or None once the job is in line."""
        return self.run(work.acquire_lease(name, limit, 100 * HOUR, self.fences[job_id])).token

    def release(self, name, token):
        assert self.run(work.release_lease(name, token))

    def survey(self):
        self._floors.adopt(self.run(self._floors.survey()))

    def expire(self, job_id):
        self.sql("UPDATE towpath.running SET lease = 0 WHERE id = %s", job_id)
        # No lease expires in a server's first seconds.
        until_sync(
            lambda: self.sql("SELECT FROM towpath._run_lease WHERE id = %s AND expired", job_id)
        )

    def recover(self):
        return [each.id for each in self.run(maintenance.recover(100))]

    def sweep_lanes(self):
        self.run(maintenance.drop_idle_lanes(0, 100))


class Step:
    def __init__(self, future):
        self._future = future
        self.waited = not future.done()

    def result(self):
        return self._future.result(PATIENCE)
