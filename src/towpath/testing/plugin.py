"""The pytest plugin. It notes that tests are running, and imports no more until one asks."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from towpath import under_test

if TYPE_CHECKING:
    from towpath.testing.database import Sandbox


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any conftest.py, so that a database which one of those names counts as chosen."""
    if "PYTEST_XDIST_WORKER" in os.environ and not hasattr(sys.modules["__main__"], "__file__"):
        return  # the process that has started this one has done it
    patch = pytest.MonkeyPatch()
    patch.setenv(under_test.VARIABLE, under_test.begin(early_config.rootpath))
    early_config.add_cleanup(patch.undo)


@pytest.fixture(scope="session")
def _towpath_sandbox() -> Iterator["Sandbox"]:
    from towpath.errors import ConfigurationError
    from towpath.testing.database import sandbox

    with contextlib.ExitStack() as stack:
        try:
            made = stack.enter_context(sandbox())
        except ConfigurationError as error:
            # With no traceback, in which pytest would show a password among the arguments.
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        yield made


@pytest.fixture(scope="session")
def towpath_url(_towpath_sandbox: "Sandbox") -> str:
    """The URL of a PostgreSQL database that lasts for this session. Put your own tables there."""
    return _towpath_sandbox.url


@pytest.fixture
def towpath_db(_towpath_sandbox: "Sandbox") -> Iterator[str]:
    """Points every Queue at the database of `towpath_url`, with no jobs in it. Gives that URL."""
    with _towpath_sandbox.in_use(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOWPATH_DATABASE_URL", _towpath_sandbox.url)  # for what the test starts
        yield _towpath_sandbox.url
