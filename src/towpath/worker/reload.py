"""Restarting workers when the code changes."""

import contextlib
import os
import time
from collections.abc import Iterator
from importlib.util import cache_from_source
from pathlib import Path

from towpath.runtime.clock import monotonic
from towpath.runtime.reporting import log
from towpath.worker.supervisor import Supervisor

_INTERVAL = 0.3
_SKIPPED = ("__pycache__", "node_modules", "site-packages")


def run_reloading(supervisor: Supervisor, folders: list[Path]) -> int:
    """Until a signal. If the code cannot start, this waits for the next change."""
    log.info("Watching %s for changes", " and ".join(sorted(set(map(str, folders)))))
    with supervisor.hearing_signals():
        while True:
            sources = _Sources(folders)
            code = supervisor.run_until(sources.have_changed)
            if not (supervisor.signals or sources.have_changed()):
                log.info("Waiting for a change")
            while not (supervisor.signals or sources.have_changed()):
                time.sleep(0.05)
            if supervisor.signals:
                return code


class _Sources:
    """Polls. File events, which libraries such as watchfiles use, do not cross every container
    mount, and miss a moved package and an edit to the target of a symbolic link.
    """

    def __init__(self, folders: list[Path]) -> None:
        self._folders = set(folders)
        self._seen = set(self._scan())
        self._changed = False
        self._look_at = 0.0

    def have_changed(self) -> bool:
        if not self._changed and (began := monotonic()) >= self._look_at:
            paths = sorted({path for path, *_ in self._seen ^ set(self._scan())})
            self._look_at = began + max(_INTERVAL, 5 * (monotonic() - began))
            if paths:
                self._changed = True
                log.info("%s has changed, so the worker restarts", os.path.relpath(paths[0]))
            for path in paths:
                # Python trusts bytecode for a file of the same size from the same second.
                with contextlib.suppress(OSError):
                    os.unlink(cache_from_source(path))
        return self._changed

    def _scan(self) -> Iterator[tuple[str, int, int]]:
        for top in self._folders:
            for folder, inner, names in os.walk(top):
                inner[:] = [name for name in inner if name[0] != "." and name not in _SKIPPED]
                for name in names:
                    if name == ".env" or (name.endswith(".py") and name[0] != "."):
                        with contextlib.suppress(OSError):
                            status = os.stat(path := os.path.join(folder, name))
                            yield path, status.st_mtime_ns, status.st_size
