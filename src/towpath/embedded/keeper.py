"""A small detached process that starts the server, and stops it when its last user has gone.

It is run as a script, so it imports only the standard library. All agreement is by file locks,
which the kernel frees however their holder dies:

    users.lock   shared by every user; the keeper gets it exclusively once there is none
    keeper.lock  held while a keeper lives
    server.lock  inherited by every process of the server, so held while any of them lives
    turn.lock    makes users arrive and leave one at a time
"""

import contextlib
import hashlib
import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

with contextlib.suppress(ImportError):  # Windows never runs this, but does import it.
    import fcntl
    import grp
    import pwd

PORT = 5432  # Only a part of the socket's name.
DATA = "postgres/data"
LOG = "server.log"
POLL_INTERVAL = 0.02
_NOBODY = 65534
_RUNTIME_PREFIX = "towpath-run-"
_LONGEST_DATA_PATH = 800  # PostgreSQL's paths hold 1,024 bytes, with the names it appends.


class Postmaster(NamedTuple):
    """What postmaster.pid says, which after a crash is no longer true."""

    pid: int
    sockets: Path
    status: str

    @classmethod
    def read(cls, directory: Path) -> "Postmaster | None":
        try:
            lines = os.fsdecode((directory / DATA / "postmaster.pid").read_bytes()).split("\n")
            return cls(int(lines[0]), Path(lines[-5]), lines[-2].strip())
        except (OSError, ValueError, IndexError):
            return None

    def answers(self) -> bool:
        if self.status != "ready":
            return False
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(5)
            return probe.connect_ex(str(self.sockets / f".s.PGSQL.{PORT}")) == 0


def open_lock(directory: Path, name: str) -> int:
    return os.open(directory / f"{name}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


@contextlib.contextmanager
def opened_lock(directory: Path, name: str) -> Iterator[int]:
    lock = open_lock(directory, name)
    try:
        yield lock
    finally:
        # Closing is not enough if another thread has forked meanwhile.
        fcntl.flock(lock, fcntl.LOCK_UN)
        os.close(lock)


def try_lock(lock: int, mode: int) -> bool:
    try:
        fcntl.flock(lock, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def shut_down(pid: int, server_lock: int) -> None:
    """Stop the server, less politely each time it fails to, and wait for all its processes."""
    for how, patience in ((signal.SIGINT, 60), (signal.SIGQUIT, 10), (signal.SIGKILL, 10)):
        if try_lock(server_lock, fcntl.LOCK_SH):
            return
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, how)
        deadline = time.monotonic() + patience
        while not try_lock(server_lock, fcntl.LOCK_SH) and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL)


def remove_runtime(folder: Path) -> None:
    if folder.name.startswith(_RUNTIME_PREFIX):
        shutil.rmtree(folder, ignore_errors=True)


class Keeper:
    def __init__(self, directory: str, binaries: str, settings: dict[str, str], keep: bool):
        self.directory = Path(directory)
        self.binaries = Path(binaries)
        self.settings = settings
        self.keep = keep
        self.users_lock = open_lock(self.directory, "users")
        self.server_lock = open_lock(self.directory, "server")
        self.pid: int | None = None
        self.child: subprocess.Popen[bytes] | None = None
        self.runtime: Path | None = None
        self.account: dict[str, Any] = {}

    def start(self) -> None:
        with contextlib.closing(os.fdopen(open_lock(self.directory, "server"))) as file:
            inherited = file.fileno()
            while not try_lock(inherited, fcntl.LOCK_EX):
                # The last keeper was killed. Adopt its server, or let the remains of it end.
                orphan = Postmaster.read(self.directory)
                if orphan and orphan.answers():
                    self.pid, self.runtime = orphan.pid, orphan.sockets.parent
                    return
                time.sleep(POLL_INTERVAL)
            child = self._launch(inherited)
        self.child, self.pid = child, child.pid
        while not ((server := Postmaster.read(self.directory)) and server.answers()):
            if child.poll() is not None:
                raise RuntimeError("postgres ended as it was starting")
            time.sleep(POLL_INTERVAL)

    def wait(self) -> None:
        """Return once the last user has gone, or the server has."""
        over = threading.Event()

        def watch(lock: int, mode: int) -> None:
            fcntl.flock(lock, mode)
            over.set()

        for watched in ((self.users_lock, fcntl.LOCK_EX), (self.server_lock, fcntl.LOCK_SH)):
            threading.Thread(target=watch, args=watched, daemon=True).start()
        over.wait()

    def stop(self) -> None:
        if self.pid is not None:
            shut_down(self.pid, self.server_lock)
        if self.child is not None:
            self.child.wait()
        if self.runtime is not None:
            remove_runtime(self.runtime)
        if not self.keep:
            shutil.rmtree(self.directory, ignore_errors=True)

    def _launch(self, server_lock: int) -> subprocess.Popen[bytes]:
        home = (self.directory / DATA).parent
        home.mkdir(mode=0o700, exist_ok=True)
        self.runtime = self._make_runtime()
        sockets = self.runtime / "socket"
        sockets.mkdir(mode=0o700)
        is_root = os.geteuid() == 0  # PostgreSQL refuses to run as that.
        if is_root:
            if home.stat().st_uid == 0:
                os.chown(home, _NOBODY, _NOBODY, follow_symlinks=False)
            self._act_as_owner_of(home)
            if not self._reaches(self.binaries / "postgres"):
                self.binaries = _copy_binaries(self.binaries, self.runtime / "programs")

        door = os.open(home, os.O_RDONLY)
        route = home
        if len(bytes(home)) > _LONGEST_DATA_PATH or not self._reaches(home):
            # Linux opens a folder through its descriptor without walking its parents.
            route = Path(f"/proc/self/fd/{door}")
            if not route.is_dir():
                raise RuntimeError("the server's user cannot reach that folder")
        options = {"pass_fds": (server_lock, door), "stdout": sys.stderr, **self.account}

        if not (home / "data").exists():
            # Built aside and renamed, so that a folder called "data" is always whole.
            shutil.rmtree(home / "unfinished", ignore_errors=True)
            initdb: list[str | Path] = [self.binaries / "initdb", "-D", route / "unfinished"]
            initdb += ["-U", "postgres", "-E", "UTF8", "--locale=C", "--no-instructions"]
            initdb += ["--auth-local=trust", "--auth-host=reject"]
            initdb += [] if self.keep else ["--no-sync"]
            if subprocess.call(initdb, **{**options, "stdout": subprocess.DEVNULL}) != 0:
                raise RuntimeError("initdb failed")
            (home / "unfinished").rename(home / "data")
            os.fsync(door)

        if is_root:
            # Only initdb needs a user that has a name. Any daemon may be running as `nobody`.
            if (home.stat().st_uid, self.directory.stat().st_uid) == (_NOBODY, 0):
                _give_away(home, _unused_id())
                self._act_as_owner_of(home)
            os.chown(sockets, self.account["user"], self.account["group"])
            options |= self.account

        # We hold server.lock, so a server of ours that left this file is dead. PostgreSQL would
        # believe otherwise if its process id has been reused, as is usual in a container.
        stale = Postmaster.read(self.directory)
        if stale and stale.sockets.parent.name.startswith(_RUNTIME_PREFIX):
            (home / "data/postmaster.pid").unlink()

        settings = self.settings | {
            "listen_addresses": "",
            "port": str(PORT),
            "unix_socket_directories": f'"{sockets}"',
        }
        postgres: list[str | Path] = [self.binaries / "postgres", "-D", route / "data"]
        for name, value in settings.items():
            postgres += ["-c", f"{name}={value}"]
        return subprocess.Popen(postgres, **options)

    def _act_as_owner_of(self, folder: Path) -> None:
        owner = folder.stat()
        self.account = {"user": owner.st_uid, "group": owner.st_gid, "extra_groups": []}

    def _make_runtime(self) -> Path:
        # Not $TMPDIR by choice: a socket's path holds about 100 bytes. The name is the same at
        # each start, so that users who outlive a crash find the next server; but not
        # once the folder has been deleted and made again, as the old server may still be running.
        parent = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
        identity = b"%d %b" % (os.fstat(self.users_lock).st_ino, bytes(self.directory))
        digest = hashlib.sha256(identity).hexdigest()[:16]
        folder = Path(parent, _RUNTIME_PREFIX + digest)
        try:
            with contextlib.suppress(FileNotFoundError):
                found = folder.lstat()
                if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid():
                    shutil.rmtree(folder)
            folder.mkdir(mode=0o700)
        except FileExistsError:  # Someone else's.
            folder = Path(tempfile.mkdtemp(prefix=_RUNTIME_PREFIX, dir=parent))
        if os.geteuid() == 0:
            folder.chmod(0o711)
        return folder

    def _reaches(self, path: Path) -> bool:
        test = ["/bin/sh", "-c", 'test -x "$0"', str(path)]
        return not self.account or subprocess.call(test, **self.account) == 0


def _unused_id() -> int:
    """From a range that neither Debian nor systemd gives out, and that a container has."""
    used = {user.pw_uid for user in pwd.getpwall()} | {group.gr_gid for group in grp.getgrall()}
    return next(number for number in range(61183, 60577, -1) if number not in used)


def _give_away(home: Path, owner: int) -> None:
    """The folder itself goes last, so that a start after a crash finishes the job."""
    for _, folders, files, parent in os.fwalk(home, topdown=False):
        for name in folders + files:
            os.chown(name, owner, owner, dir_fd=parent, follow_symlinks=False)
    os.chown(home, owner, owner, follow_symlinks=False)


def _copy_binaries(binaries: Path, target: Path) -> Path:
    """Copy an installation to where any user can run it, keeping its relative layout."""
    prefix = binaries.parent
    copy = target / prefix.parent.name / prefix.name
    (copy / binaries.name).mkdir(parents=True)
    for program in ("initdb", "postgres"):
        shutil.copy(binaries / program, copy / binaries.name)
    unused = shutil.ignore_patterns("*.a", "python*", "bitcode", "pgxs", "doc", "man")
    for source, destination in (
        (prefix / "lib", copy / "lib"),
        (prefix / "lib64", copy / "lib64"),
        (prefix / "share", copy / "share"),
        # Where a wheel keeps the shared libraries that it bundles.
        (Path(f"{prefix.parent}.libs"), Path(f"{copy.parent}.libs")),
    ):
        if source.is_dir():
            shutil.copytree(source, destination, ignore=unused)
    for path in (target, *target.rglob("*")):
        path.chmod(0o755)
    return copy / binaries.name


def main() -> None:
    keeper_lock = int(sys.argv[1])
    keeper = Keeper(**json.load(sys.stdin))
    if os.fork():  # So that the user is left with no child to reap.
        os._exit(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        try:
            keeper.start()
        except (OSError, RuntimeError) as error:
            print(f"towpath: {error}", file=sys.stderr, flush=True)
            return
        with contextlib.suppress(BrokenPipeError):  # The user may be dead already.
            os.write(1, b"ready")
        os.dup2(2, 1)
        keeper.wait()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        keeper.stop()
        # Before users.lock goes, so that the next user sees that it needs a new keeper.
        fcntl.flock(keeper_lock, fcntl.LOCK_UN)


if __name__ == "__main__":
    main()
