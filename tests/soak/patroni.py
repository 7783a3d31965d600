"""Three PostgreSQL nodes under Patroni and etcd, with synchronous replication."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import time

import httpx
import psutil
import psycopg

from towpath.embedded import find_binaries

from tests.faults.cluster import _AS_OWNER, _new_folder, free_port
from tests.support import PATIENCE, until_sync

SETTLING = 5 * PATIENCE  # the longest that Patroni may take over one step

# docs/guides/deployment.md gives these to users.
RECIPE = {
    "synchronous_mode": True,
    "synchronous_mode_strict": True,
    "postgresql": {"use_pg_rewind": True},
}
# The least that Patroni allows, so that a failover is quick.
_TIMING = {"ttl": 20, "loop_wait": 1, "retry_timeout": 3}
_SERVER = {
    "fsync": "off",  # only processes are killed, and the kernel keeps what they wrote
    "unix_socket_directories": "",
    "dynamic_shared_memory_type": "mmap",  # in the data folder, so that a kill leaves nothing else
    "wal_keep_size": "1GB",  # pg_rewind reads back to the last checkpoint that two nodes share
    "wal_retrieve_retry_interval": "500ms",
}
_LOOPBACK = "127.0.0.1"


def is_installed():
    """Before 3.0.3, a frozen primary could wake and take the lead back from its successor."""
    if not (shutil.which("patroni") and shutil.which("etcd")):
        return False
    version = subprocess.check_output(["patroni", "--version"], text=True).split()[-1]
    return tuple(map(int, version.split(".")[:3])) >= (3, 0, 3)


class Machine:
    """A program and all that it starts. PostgreSQL detaches itself from Patroni, so the processes
    are known by their working directory, which is inside a folder that nothing else uses.
    """

    def __init__(self, folder, *command):
        self.folder, self._command = folder, command
        self._process = None

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                self._command,
                cwd=self.folder,
                # No more, since PATRONI_*, ETCD_* and PG* could lead to somebody's real cluster.
                env={"PATH": os.environ["PATH"], "HOME": str(self.folder)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,  # Ctrl-C is for the soak, which ends them itself
                **_AS_OWNER,
            )

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def has_died(self):
        return self._process is not None and self._process.poll() is not None

    def freeze(self):
        frozen = set()
        while rest := self._processes() - frozen:  # one may have forked meanwhile
            _signal(rest, signal.SIGSTOP)
            frozen |= rest

    def thaw(self):
        _signal(self._processes(), signal.SIGCONT)

    def kill(self):
        """As when the power goes: no process gets to see another die."""
        self.freeze()
        _signal(self._processes(), signal.SIGKILL)
        if self._process:
            self._process.wait()
            self._process = None

    def stop(self):
        """Lets PostgreSQL give back its shared memory, which a kill would leave behind."""
        if self._process:
            self._process.kill()
        self.thaw()
        _signal(self._processes(), signal.SIGQUIT)
        give_up_at = time.monotonic() + 5
        while self._processes() and time.monotonic() < give_up_at:
            time.sleep(0.1)
        self.kill()

    def _processes(self):
        return {
            process
            for process in psutil.process_iter(["cwd", "uids"])
            if f"{process.info['cwd']}/".startswith(f"{self.folder}/")
            and process.info["uids"].real == _AS_OWNER.get("user", os.getuid())
        }


class Node(Machine):
    def __init__(self, name, folder, host, port, api_port):
        super().__init__(folder, "patroni", "patroni.yml")
        self.name, self.address, self.api = name, (host, port), f"{_LOOPBACK}:{api_port}"

    def is_standby(self):
        """PostgreSQL removes this file as it is promoted."""
        return (self.folder / "data" / "standby.signal").exists()


class Patroni(contextlib.AbstractContextManager):
    """`with Patroni(settings) as cluster:` gives a primary and two standbys at `cluster.url`."""

    def __init__(self, settings, *, host=_LOOPBACK):
        self._settings, self._host = {**_SERVER, **settings}, host
        self._password = secrets.token_hex(12)
        self._ports = set()
        self.nodes = []

    @property
    def url(self):
        return self.url_via(*self.nodes)

    def url_via(self, *hops):
        hosts = ",".join("{}:{}".format(*hop.address) for hop in hops)
        options = "sslmode=disable&gssencmode=disable&target_session_attrs=read-write"
        return f"postgresql://postgres:{self._password}@{hosts}/postgres?{options}"

    def sql(self, statement, *parameters):
        with psycopg.connect(self.url, autocommit=True, connect_timeout=2) as connection:
            cursor = connection.execute(statement, parameters or None)
            return cursor.fetchall() if cursor.description else None

    def log(self):
        return "".join(f"===== {node.name}\n{node.log()}" for node in self.nodes)

    def settled_primary(self):
        """The primary, once both others follow it and Patroni could promote one of them."""
        for node in self.nodes:
            if not node.is_standby() and (view := self._ask(node, "GET", "cluster")):
                members = view.json()["members"]
                roles = {member["name"]: member["role"] for member in members}
                if (
                    roles.get(node.name) == "leader"
                    and sorted(roles.values()) == ["leader", "replica", "sync_standby"]
                    and {member["state"] for member in members} <= {"running", "streaming"}
                    and len({member.get("timeline") for member in members}) == 1
                ):
                    return node
        return None

    def successor(self, old):
        return next((n for n in self.nodes if n is not old and not n.is_standby()), None)

    def rebuild_broken(self):
        """As an operator must: a pg_rewind that loses its source leaves a node that cannot
        start.
        """
        for node in self.nodes:
            if node.is_standby() and not self._ask(node, "GET", "health"):
                self._ask(node, "POST", "reinitialize", json={})

    def switch_over(self, primary):
        """Does not wait for it."""
        self._ask(primary, "POST", "switchover", json={"leader": primary.name})

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._http = stack.enter_context(httpx.Client(trust_env=False, timeout=1))
            etcd = self._start_etcd(stack)
            for name in ("a", "b", "c"):
                node = Node(name, _folder(stack), self._host, self._port(), self._port())
                # JSON is YAML too.
                (node.folder / "patroni.yml").write_text(json.dumps(self._configure(node, etcd)))
                stack.callback(node.stop)
                node.start()
                self.nodes.append(node)
            until_sync(self._has_started, timeout=SETTLING)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def _has_started(self):
        time.sleep(0.5)
        for node in self.nodes:
            assert not node.has_died(), node.log()[-2000:]
        return self.settled_primary()

    def _start_etcd(self, stack):
        """One member, since the soak breaks PostgreSQL and leaves etcd alone."""
        clients, peers = (f"{_LOOPBACK}:{self._port()}" for _ in range(2))
        etcd = Machine(
            _folder(stack),
            "etcd",
            "--name=soak",
            "--data-dir=data",
            "--unsafe-no-fsync",
            f"--listen-client-urls=http://{clients}",
            f"--advertise-client-urls=http://{clients}",
            f"--listen-peer-urls=http://{peers}",
            f"--initial-advertise-peer-urls=http://{peers}",
            f"--initial-cluster=soak=http://{peers}",
        )

        def answers():
            assert not etcd.has_died(), etcd.log()[-2000:]
            with contextlib.suppress(httpx.TransportError):
                return self._http.get(f"http://{clients}/health").is_success

        stack.callback(etcd.kill)
        etcd.start()
        until_sync(answers)
        return clients

    def _configure(self, node, etcd):
        address = "{}:{}".format(*node.address)
        login = {"username": "postgres", "password": self._password}
        server = {**RECIPE["postgresql"], "parameters": self._settings}
        return {
            "scope": "soak",
            "name": node.name,
            "etcd3": {"host": etcd},
            "restapi": {
                "listen": node.api,
                "connect_address": node.api,
                "authentication": login,
            },
            "watchdog": {"mode": "off"},  # it would reset the real machine
            "bootstrap": {
                "dcs": {**RECIPE, **_TIMING, "postgresql": server},
                "initdb": ["no-sync", {"encoding": "UTF8"}, {"locale": "C"}],
            },
            "postgresql": {
                "listen": address,
                "connect_address": address,
                "bin_dir": str(find_binaries()),
                "data_dir": str(node.folder / "data"),
                "pgpass": str(node.folder / "pgpass"),
                "authentication": {
                    "superuser": login,
                    "replication": {**login, "username": "replicator"},
                },
                "pg_hba": ["host all,replication all all scram-sha-256"],
                "basebackup": ["no-sync", {"checkpoint": "fast"}],
            },
        }

    def _ask(self, node, method, path, **body):
        with contextlib.suppress(httpx.TransportError):
            login = "postgres", self._password
            reply = self._http.request(method, f"http://{node.api}/{path}", auth=login, **body)
            return reply if reply.is_success else None
        return None

    def _port(self):
        """None is bound until its program starts, so one could be drawn twice."""
        while (port := free_port()) in self._ports:
            pass
        self._ports.add(port)
        return port


def _folder(stack):
    stack.callback(shutil.rmtree, folder := _new_folder().resolve())
    return folder


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
