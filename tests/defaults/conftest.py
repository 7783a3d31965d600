import os
import subprocess
import sys

import pytest

from tests.proofs.conftest import connections, sessions  # noqa: F401
from tests.support import PATIENCE


@pytest.fixture
def python(tmp_path):
    """Runs Python as a user's shell would, with no database configured, and outside any test."""

    def run(*arguments, cwd=tmp_path, **env):
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("PG", "PYTEST_"))}
        for name in ("TOWPATH_UNDER_TEST", "TOWPATH_TEST_DATABASE_URL"):
            kept.pop(name, None)
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=cwd,
            env={**kept, **env},
            capture_output=True,
            text=True,
            timeout=PATIENCE * 2,
        )

    return run
