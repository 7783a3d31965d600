"""What was there before a run of tests began. A test must not reach a database through any of it.

It is kept in the environment, so that it also holds for whatever the tests start. pytest loads this
in every project that has towpath installed, so it imports only the standard library.
"""

import hashlib
import json
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

VARIABLE = "TOWPATH_UNDER_TEST"
_SETTINGS = (
    *("TOWPATH_DATABASE_URL", "DATABASE_URL", "TOWPATH_DATA_DIR"),
    *("PGSERVICE", "PGHOST", "PGHOSTADDR", "PGPORT", "PGDATABASE"),
)


class Tests(NamedTuple):
    began: float  # by the file system's clock
    root: str
    settings: dict[str, str]  # digests, since a URL may hold a password

    def had(self, names: Iterable[str]) -> bool:
        """Whether these variables are all as they were."""
        return all(self.settings.get(name) == _digest(name) for name in names)

    def had_file(self, path: Path) -> bool:
        return path.stat().st_ctime < self.began

    def are_of(self, project: Path) -> bool:
        return project.is_relative_to(self.root) or Path(self.root).is_relative_to(project)


def begin(root: Path) -> str:
    """The value for VARIABLE."""
    settings = {name: _digest(name) for name in _SETTINGS}
    return json.dumps(Tests(now(), os.path.realpath(root), settings))


def current() -> Tests | None:
    return Tests(*json.loads(text)) if (text := os.environ.get(VARIABLE)) else None


def now() -> float:
    """Not `time.time`, which a test may have frozen."""
    return time.clock_gettime(time.CLOCK_REALTIME) if sys.platform != "win32" else time.time()


def _digest(name: str) -> str:
    return hashlib.sha256(repr(os.environ.get(name)).encode()).hexdigest()


IMPORTED_AT = now()

# These runners have no plugins.
_package = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "parent", None)
_is_django = _package == "django" or Path(*sys.argv[:1]).stem in ("manage", "django-admin")
if _package == "unittest" or (_is_django and sys.argv[1:2] == ["test"]):
    os.environ.setdefault(VARIABLE, begin(Path.cwd()))
