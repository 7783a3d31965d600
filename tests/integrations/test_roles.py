"""The grants of docs/guides/deployment.md, run as they are printed there."""

import re
import uuid

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from towpath import ConfigurationError, Dedup, NewJob, Ordering, Queue, Quota, Rate

from tests.support import ROOT, ended, idle, until

ROLE = re.compile(r"\btowpath_(owner|worker|producer|autoscaler)\b")


@pytest.fixture(params=["a superuser", "a host's administrator, where PUBLIC may call nothing"])
def as_role(request, empty_url):
    """Sets the roles up, and gives the URL of each. Their names are the server's, so are unique."""
    prefix = f"test_{uuid.uuid4().hex}_"
    section = (ROOT / "docs/guides/deployment.md").read_text().partition("## Database roles")[2]
    blocks = re.findall(r"```sql\n(.*?)```", section, re.DOTALL)
    before, after = (ROLE.sub(rf"{prefix}\1", block) for block in blocks)

    def url(role):
        return make_conninfo(empty_url, options=f"-c role={prefix}{role}")

    with psycopg.connect(empty_url, autocommit=True) as admin:
        roles = ", ".join(prefix + role for role in set(ROLE.findall(section)))
        if is_hosted := request.param != "a superuser":
            roles += f", {prefix}admin"
            admin.execute(f"""
                CREATE ROLE {prefix}admin CREATEROLE;
                GRANT CREATE ON DATABASE "{admin.info.dbname}" TO {prefix}admin;
                SET ROLE {prefix}admin""")
        admin.execute(before)
        try:
            if is_hosted:
                admin.execute(
                    f"ALTER DEFAULT PRIVILEGES FOR ROLE {prefix}owner"
                    " REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC"
                )
            with Queue(url("owner")) as owner:
                assert owner.sync.migrate()
            admin.execute(after)
            yield url
        finally:
            admin.execute("RESET ROLE; DROP SCHEMA towpath CASCADE")
            admin.execute(f"DROP OWNED BY {roles}; DROP ROLE {roles}")


async def test_a_producer_enqueues_and_a_worker_does_all_its_duties(as_role, caplog):
    producer = Queue(as_role("producer"), migrate=False)
    worker = Queue(as_role("worker"), migrate=False, retry=0)

    @worker.register("work")
    async def work(job):
        async with job.lease("provider"):
            await job.progress(1)
            await job.checkpoint("page", enqueue=[NewJob("other")])
        async with await psycopg.AsyncConnection.connect(as_role("worker")) as connection:
            await job.complete("done", connection=connection)

    @worker.register("waiter")
    async def waiter_handler(job):
        async with job.spend(Quota("provider", calls=Rate(100, per=1)), calls=1):
            await job.step("nothing", lambda: None)
        await job.join("children", [NewJob("other")])
        return await job.wait_for("go")

    @worker.register("other")
    async def other(job):
        if job.payload == "fail":
            raise ValueError

    async with producer, worker:
        lane = Ordering("a", rate=Rate(100, per=1))
        added = await producer.enqueue("work", ordering=lane, dedup="once")
        for _ in range(2):
            await producer.enqueue("other", dedup=Dedup("soon", "debounce", window=0.05))
        failing = await producer.enqueue("other", "fail", delay=0.01)
        with pytest.raises(ConfigurationError, match="lacks a right"):
            await producer.purge(added.id)

        await worker.start_worker(queues=["default"], global_concurrency=2, recovery_interval=0.05)
        assert (await ended(producer, added)).result == "done"
        assert (await ended(producer, failing)).status == "dlq"
        child = await producer.enqueue("other", after=[added], expires=60, on_failure="other")
        assert (await ended(producer, child)).status == "completed"
        waiter = await producer.enqueue("waiter")
        assert await producer.send_event(waiter.id, "go", 1)
        assert (await ended(producer, waiter)).result == 1
        await worker.schedule("tick", NewJob("other", queue="ticks"), every=1)
        await until(lambda: worker.get_jobs(queue="ticks"))
        await worker.purge(failing.id)
        await idle(producer, "default")
        await worker.doctor()
        assert await worker.check() == []
    assert "lacks a right" not in caplog.text


def test_an_autoscaler_reads_the_counts_and_no_payload_also_after_an_upgrade(as_role):
    with psycopg.connect(as_role("producer")) as producer:
        producer.execute("SELECT towpath.enqueue('work', queue => 'emails')")
    with psycopg.connect(as_role("owner")) as owner:
        owner.execute("UPDATE towpath.schema_version SET checksum = 'of an older release'")
        owner.execute("CREATE TABLE towpath.of_a_later_release ()")
    with Queue(as_role("owner")) as owner:
        assert owner.sync.migrate()
    with psycopg.connect(as_role("worker")) as worker:
        worker.execute("DELETE FROM towpath.of_a_later_release")

    page = (ROOT / "docs/guides/deployment.md").read_text()
    [query] = re.findall(r"```sql\n(SELECT.*?)```", page, re.DOTALL)
    with psycopg.connect(as_role("autoscaler"), autocommit=True) as autoscaler:
        assert autoscaler.execute(query).fetchall() == [(1,)]
        for refused in ("SELECT payload FROM towpath.jobs", "SELECT towpath.enqueue('work')"):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                autoscaler.execute(refused)
