"""Restarting workers when the code changes."""

import contextlib
import logging
import os
from collections.abc import Iterator
from importlib.util import cache_from_source
from pathlib import Path

import watchfiles

from towpath.runtime.reporting import log
from towpath.worker.supervisor import Supervisor

_TICK_MS = 50


class _Sources(watchfiles.DefaultFilter):
    def __call__(self, change: watchfiles.Change, path: str) -> bool:
        name = os.path.basename(path)
        is_source = name == ".env" or (name.endswith(".py") and not name.startswith("."))
        return is_source and super().__call__(change, path)


def run_reloading(supervisor: Supervisor, folders: list[Path]) -> int:
    """Until a signal. If the code cannot start, this waits for the next change."""
    log.info("Watching %s for changes", " and ".join(sorted(set(map(str, folders)))))
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    changes = watchfiles.watch(
        *set(folders),
        watch_filter=_Sources(ignore_dirs=[*_Sources.ignore_dirs, "site-packages"]),
        rust_timeout=_TICK_MS,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    has_changed = False

    def is_outdated() -> bool:
        nonlocal has_changed
        has_changed = has_changed or _next_change(changes)
        return has_changed

    is_outdated()  # which starts the watching, before any worker reads the code
    with supervisor.hearing_signals():
        while True:
            has_changed = False
            code = supervisor.run_until(is_outdated)
            if not (supervisor.signals or has_changed):
                log.info("Waiting for a change")
            while not (supervisor.signals or is_outdated()):
                pass
            if supervisor.signals:
                return code


def _next_change(changes: Iterator[set[tuple[watchfiles.Change, str]]]) -> bool:
    """Blocks for one tick."""
    paths = sorted({path for _, path in next(changes)})
    for path in paths:
        # Python trusts bytecode for a file of the same size from the same second.
        with contextlib.suppress(OSError):
            os.unlink(cache_from_source(path))
    if paths:
        log.info("%s has changed, so the worker restarts", os.path.relpath(paths[0]))
    return bool(paths)
