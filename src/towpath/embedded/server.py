"""A user's side of the embedded server. keeper.py is the other side, and explains the locks."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import quote

from towpath.embedded import keeper
from towpath.embedded.binaries import find_binaries
from towpath.embedded.keeper import Postmaster, open_lock, opened_lock, try_lock
from towpath.errors import ConfigurationError

with contextlib.suppress(ImportError):  # on Windows, `require_posix` says what is missing
    import fcntl

_FIXED_SETTINGS = {"listen_addresses", "port", "unix_socket_directories"}
_JOIN_TIMEOUT = 120
_LARGEST_LOG = 10 * 2**20


class EmbeddedServer:
    """One user's hold on the server whose data is in `directory`.

    The server runs for as long as anyone holds it. A forked child inherits the hold, and lets go
    on its own. `settings` are PostgreSQL's, and count only if this user is the one to start it.
    """

    _keeps_data = True

    def __init__(self, directory: Path, *, settings: Mapping[str, str] | None = None) -> None:
        require_posix()
        self.directory = Path(os.path.realpath(directory))
        self._settings = dict(settings or {})
        self._hold: int | None = None
        if fixed := _FIXED_SETTINGS.intersection(map(str.lower, self._settings)):
            raise ConfigurationError(
                f"The embedded database listens only on its own socket: leave out {min(fixed)}."
            )

    def __enter__(self) -> str:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> str:
        """Start the server unless it is running, and return its URL."""
        try:
            _make_folder(self.directory)
            with opened_lock(self.directory, "turn") as turn:
                fcntl.flock(turn, fcntl.LOCK_EX)
                return _url(self._arrive().sockets)
        except OSError as error:
            raise ConfigurationError(
                f"Cannot run the embedded database in {self.directory}: {error}. Set "
                "TOWPATH_DATA_DIR to a folder of your own, or TOWPATH_DATABASE_URL to a server."
            ) from error

    def stop(self) -> None:
        """Let go. For the last user, this returns once the server has stopped."""
        if self._hold is None:
            return
        try:
            # If the folder has been deleted, the keeper stops the server without us.
            with (
                contextlib.suppress(FileNotFoundError),
                opened_lock(self.directory, "turn") as turn,
            ):
                fcntl.flock(turn, fcntl.LOCK_EX)
                self._leave()
        finally:
            self._let_go()

    def _let_go(self) -> None:
        hold, self._hold = self._hold, None
        if hold is not None:
            os.close(hold)  # Not LOCK_UN, which would let go for forked children too.

    def _arrive(self) -> Postmaster:
        if self._hold is not None:
            with opened_lock(self.directory, "users") as users:
                if not os.path.sameopenfile(users, self._hold):
                    self._let_go()  # The folder was deleted, and our server's data with it.
        new = self._hold is None
        try:
            if self._hold is None:
                self._hold = open_lock(self.directory, "users")
                fcntl.flock(self._hold, fcntl.LOCK_SH)  # Waits out a shutdown.
            deadline = time.monotonic() + _JOIN_TIMEOUT
            while True:
                self._ensure_keeper()
                server = Postmaster.read(self.directory)
                if server and server.answers():
                    return server
                if time.monotonic() > deadline:
                    raise ConfigurationError(
                        f"The embedded database in {self.directory} is in use, but its socket "
                        "does not answer. It cannot be shared between containers or machines: "
                        "stop its other users, or set TOWPATH_DATABASE_URL to a server."
                    )
                time.sleep(keeper.POLL_INTERVAL)
        except BaseException:
            if new:
                self._let_go()
            raise

    def _leave(self) -> None:
        with (
            opened_lock(self.directory, "users") as users,
            opened_lock(self.directory, "keeper") as keeper_lock,
            opened_lock(self.directory, "server") as server_lock,
        ):
            self._let_go()
            if not try_lock(users, fcntl.LOCK_EX) and try_lock(users, fcntl.LOCK_SH):
                return  # Others still share it.
            fcntl.flock(users, fcntl.LOCK_UN)
            fcntl.flock(keeper_lock, fcntl.LOCK_SH)
            orphan = Postmaster.read(self.directory)
            if orphan:  # The keeper was killed.
                keeper.shut_down(orphan.pid, server_lock)
                keeper.remove_runtime(orphan.sockets.parent)
            if not self._keeps_data:
                shutil.rmtree(self.directory, ignore_errors=True)

    def _ensure_keeper(self) -> None:
        with os.fdopen(open_lock(self.directory, "keeper")) as lock:
            if not try_lock(lock.fileno(), fcntl.LOCK_EX):
                return
            orders = {
                "directory": str(self.directory),
                "binaries": str(self._binaries()),
                "settings": self._settings,
                "keep": self._keeps_data,
            }
            path = self.directory / keeper.LOG
            if path.exists() and path.stat().st_size > _LARGEST_LOG:
                path.replace(f"{path}.old")
            with open(path, "a+b", opener=_open_private) as log:
                offset = log.tell()
                python = os.path.abspath(sys.executable)  # relative, if its entry in PATH is
                done = subprocess.run(
                    [python, "-I", "-S", keeper.__file__, str(lock.fileno())],
                    input=json.dumps(orders).encode(),
                    stdout=subprocess.PIPE,
                    stderr=log,
                    pass_fds=[lock.fileno()],
                    cwd="/",
                    env={k: v for k, v in os.environ.items() if k[:2] != "PG"} | {"LC_ALL": "C"},
                    start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
                )
                if done.stdout != b"ready":
                    log.seek(offset)
                    said = log.read()[-2000:].decode(errors="replace").strip()
                    raise ConfigurationError(
                        f"The embedded database in {self.directory} did not start:\n{said}\n"
                        "Correct that, or set TOWPATH_DATA_DIR to another folder, or "
                        "TOWPATH_DATABASE_URL to a server."
                    )

    def _binaries(self) -> Path:
        try:
            version = (self.directory / keeper.DATA / "PG_VERSION").read_bytes().strip()
        except FileNotFoundError:
            return find_binaries()
        if not version.isdigit():
            return find_binaries()  # PostgreSQL will say what is wrong with the file.
        try:
            return find_binaries(int(version))
        except ConfigurationError as error:
            raise ConfigurationError(
                f"The data in {self.directory} can only be opened by PostgreSQL {int(version)}. "
                f"{error} To start afresh instead, move that data away."
            ) from None


class _ThrowawayServer(EmbeddedServer):
    _keeps_data = False


@contextlib.contextmanager
def throwaway(settings: Mapping[str, str] | None = None) -> Iterator[str]:
    """The URL of a fresh server, whose data is removed when it stops."""
    require_posix()
    directory = Path(tempfile.mkdtemp(prefix="towpath-"))
    try:
        if os.geteuid() == 0:
            directory.chmod(0o711)
        server = _ThrowawayServer(directory, settings=settings)
        url = server.start()
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)
        raise
    try:
        yield url
    finally:
        server.stop()


def require_posix() -> None:
    if "fcntl" not in globals():
        raise ConfigurationError(
            "The embedded database needs Linux or macOS, or WSL on Windows. Set "
            "TOWPATH_DATABASE_URL to a server, or for tests TOWPATH_TEST_DATABASE_URL."
        )


def _make_folder(folder: Path) -> None:
    if folder.is_dir():
        return
    _make_folder(folder.parent)
    try:
        folder.mkdir(mode=0o700)
    except FileExistsError:
        if not folder.is_dir():
            raise
    else:
        if os.geteuid() == 0:
            folder.chmod(0o711)  # The server's user must pass through, whatever the umask.


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _url(sockets: Path) -> str:
    url = f"postgresql://postgres@/postgres?host={quote(str(sockets))}&port={keeper.PORT}"
    # An address from the environment would win over the host, and lead to another server.
    return url + "&hostaddr=" if {"PGHOSTADDR", "PGSERVICE"} & os.environ.keys() else url
