"""What hosted PostgreSQL brings: tokens, certificates, poolers, other languages and slow starts."""

import asyncio
import contextlib
import itertools
import os
import subprocess
import threading

import httpx
import pytest
import trustme
from psycopg.conninfo import make_conninfo

from towpath import ConfigurationError, DatabaseUnavailable, JobNotFound, NewJob, Queue
from towpath.api.core import core_of
from towpath.integrations import probes
from towpath.storage import failures
from towpath.storage.locate.settings import Address

from tests.faults.cluster import Cluster, PgBouncer
from tests.support import ended, until

DROP_CONNECTIONS = (
    "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE usename = 'app'"
)


@pytest.fixture
def app_url(cluster):
    """Of an ordinary role, and with no password in it."""
    cluster.sql(
        "CREATE ROLE app LOGIN PASSWORD 'token-0'; GRANT CREATE ON DATABASE postgres TO app"
    )
    return f"postgresql://app@{cluster.host}:{cluster.port}/postgres"


async def test_each_connection_asks_for_the_password_and_a_refused_worker_is_not_live(
    cluster, app_url, caplog
):
    tokens, threads = ["token-0"], set()

    def password():
        threads.add(threading.current_thread().name)
        return tokens[-1]

    def status(page):
        return httpx.get(f"http://127.0.0.1:{port}/{page}", trust_env=False).status_code

    async with Queue(app_url, password=password) as queue:
        queue.register("t", lambda job: "done")
        await queue.start_worker()
        with probes.serve(queue, port=0) as port:
            cluster.sql("ALTER ROLE app PASSWORD 'token-1'")
            cluster.sql(DROP_CONNECTIONS)
            await until(lambda: status("livez") == 503)
            tokens.append("token-1")
            assert (await ended(queue, await queue.enqueue("t"))).result == "done"
            assert status("livez") == 200
    assert threads == {"towpath-lookup"}
    assert "authentication failed" in caplog.text
    assert "token-" not in caplog.text


def test_a_function_for_the_whole_address_is_asked_again_too(cluster, app_url):
    tokens = ["token-0"]

    def address():
        return make_conninfo(app_url, password=tokens[-1])

    with Queue() as queue:
        core_of(queue).configure(Address(address))
        queue.sync.enqueue("t")
        cluster.sql(f"ALTER ROLE app PASSWORD 'token-1'; {DROP_CONNECTIONS}")
        tokens.clear()
        with pytest.raises(DatabaseUnavailable, match="raised IndexError"):
            queue.sync.stats()
        tokens.append("token-1")
        assert queue.sync.stats().pending == 1


def test_a_password_function_that_misbehaves_is_named(url):
    async def awaited():
        return "token"

    never = threading.Event()
    for function, kind, said in [
        (lambda: 1 / 0, DatabaseUnavailable, "raised ZeroDivisionError"),
        (lambda: None, ConfigurationError, "gave NoneType"),
        (lambda: b"token", ConfigurationError, "gave bytes"),
        (awaited, ConfigurationError, "plain function"),
        (never.wait, DatabaseUnavailable, "gave none in time"),
    ]:
        with (
            Queue(url, password=function, database_timeout=1) as queue,
            pytest.raises(kind, match=said),
        ):
            queue.sync.enqueue("t")
    never.set()


def test_the_servers_certificate_is_verified(tmp_path):
    authority, cluster = trustme.CA(), Cluster({"ssl": "on"})
    authority.cert_pem.write_to_path(ours := tmp_path / "ca.pem")
    trustme.CA().cert_pem.write_to_path(another := tmp_path / "another.pem")
    pem = cluster.folder / "server.pem"
    authority.issue_cert("db.test").private_key_and_cert_chain_pem.write_to_path(pem)
    pem.chmod(0o600)
    os.chown(pem, cluster.folder.stat().st_uid, -1)
    cluster.settings |= {"ssl_cert_file": pem, "ssl_key_file": pem}

    def connect(host, options):
        address = f"postgres:{cluster.password}@{host}:{cluster.port}/postgres"
        return Queue(f"postgresql://{address}?hostaddr={cluster.host}&{options}")

    with cluster:
        for options in (
            f"sslmode=verify-full&sslrootcert={ours}",
            f"schema=public&sslaccept=strict&sslcert={ours}",
        ):
            with connect("db.test", options) as queue:
                added = queue.sync.enqueue("t", "x" * 100_000)
                assert len(queue.sync.get_job(added.id).payload) == 100_000
                ours_only = "pg_stat_activity USING (pid) WHERE application_name = 'towpath'"
                assert cluster.sql(f"SELECT DISTINCT ssl FROM pg_stat_ssl JOIN {ours_only}") == [
                    (True,)
                ]
        for host, options, said in [
            ("db.test", f"sslmode=verify-full&sslrootcert={another}", "verify failed"),
            ("db.test", f"sslaccept=strict&sslcert={another}", "verify failed"),
            ("other.test", f"sslmode=verify-full&sslrootcert={ours}", "does not match"),
            ("db.test", f"sslmode=verify-full&sslrootcert={tmp_path}/none", "does not exist"),
        ]:
            with (
                connect(host, options) as queue,
                pytest.raises(ConfigurationError, match=f"{said}(?s:.*)sslmode"),
            ):
                queue.sync.stats()


def test_a_role_holds_for_every_call_through_a_pooler(cluster):
    cluster.sql(
        'CREATE ROLE "shop ""owner"""; GRANT CREATE ON DATABASE postgres TO "shop ""owner"""'
    )
    with PgBouncer(cluster, server_reset_query_always=1) as bouncer, Queue(bouncer.url) as queue:
        role = 'shop "owner"'
        core_of(queue).target.flags["role"] = role
        queue.sync.migrate()
        cluster.sql("ALTER TABLE towpath.ended ADD COLUMN ended_by text DEFAULT current_user")
        queue.register("t", lambda job: None)
        queue.sync.enqueue_many([NewJob("t")] * 5)
        with pytest.raises(JobNotFound):
            queue.sync.cancel(10**9)
        queue.sync.run_worker(burst=True)
        assert cluster.sql("SELECT ended_by FROM towpath.ended") == [(role,)] * 5
        owners = "SELECT DISTINCT tableowner FROM pg_tables WHERE schemaname = 'towpath'"
        assert cluster.sql(owners) == [(role,)]
        core_of(queue).target.flags["role"] = "nobody at all"
        with pytest.raises(ConfigurationError, match="Cannot act as the role 'nobody at all'"):
            queue.sync.stats()


async def test_a_server_that_speaks_german_is_waited_for_unless_the_password_is_wrong(
    monkeypatch, caplog
):
    cluster = Cluster({"lc_messages": "de_DE.UTF-8"})
    locale = ["localedef", "-i", "de_DE", "-f", "UTF-8", cluster.folder / "de_DE.UTF-8"]
    subprocess.run(locale, check=True)
    monkeypatch.setenv("LOCPATH", str(cluster.folder))
    with cluster:
        cluster.sql("CREATE ROLE app LOGIN PASSWORD 'right' CONNECTION LIMIT 0")
        cluster.sql("GRANT CREATE ON DATABASE postgres TO app")
        async with Queue(make_conninfo(cluster.url, user="app", password="wrong")) as queue:
            with pytest.raises(ConfigurationError, match="fehlgeschlagen"):
                await queue.start_worker()
        async with Queue(make_conninfo(cluster.url, user="app", password="right")) as queue:
            starting = asyncio.create_task(queue.start_worker())
            await until(lambda: "zu viele Verbindungen" in caplog.text or starting.done())
            cluster.sql("ALTER ROLE app CONNECTION LIMIT -1")
            await starting


@contextlib.asynccontextmanager
async def gateway(cluster, admit):
    """In front of the cluster. `admit` may wait, and may give an error to send in its place."""

    async def pump(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)

    async def serve(from_client, to_client):
        if refusal := await admit():
            await from_client.read(2**16)
            fields = b"SFATAL\0CXX000\0M%s\0\0" % refusal.encode()
            to_client.write(b"E" + (len(fields) + 4).to_bytes(4) + fields)
            to_client.close()
            return
        from_server, to_server = await asyncio.open_connection(*cluster.address)
        await asyncio.gather(pump(from_client, to_server), pump(from_server, to_client))

    async with await asyncio.start_server(serve, "127.0.0.1") as server:
        yield make_conninfo(cluster.url, port=server.sockets[0].getsockname()[1])


async def test_a_pooler_with_no_room_is_waited_for_whatever_its_words(cluster):
    refusals = iter(["max clients reached", "MaxClientsInSessionMode: try later"])

    async def admit():
        return next(refusals, None)

    async with gateway(cluster, admit) as url, Queue(url) as queue:
        await queue.start_worker()
    assert list(refusals) == []


async def test_a_server_that_is_slow_to_wake_gets_the_whole_deadline(cluster):
    connections = itertools.count()

    async def admit():
        await asyncio.sleep(11 if next(connections) == 0 else 0)

    async with gateway(cluster, admit) as url, Queue(url, database_timeout=60) as queue:
        assert (await queue.enqueue("t")).created


@pytest.mark.parametrize(
    ("said", "kind"),
    [
        ('FATAL:  too many connections for role "password_reset"', failures.NotAdmitted),
        ("ВАЖНО:  система баз данных запускается", failures.NotAdmitted),
        (
            'ВАЖНО:  пользователь "app" не прошёл проверку подлинности (по паролю)',
            ConfigurationError,
        ),
        ("FATAL:  unsupported startup parameter: options", ConfigurationError),
        ("FATAL:  Tenant or user not found", ConfigurationError),
        ("fe_sendauth: no password supplied", ConfigurationError),
        ("Connection refused", failures.Unreachable),
    ],
)
def test_a_refusal_is_told_from_a_mistake_and_from_silence(said, kind):
    message = f'connection failed: connection to server at "::1", port 5432 failed: {said}'
    error = failures.from_connecting(message, "there")
    assert isinstance(error, kind)
    assert isinstance(error, failures.NotAdmitted) == (kind is failures.NotAdmitted)
