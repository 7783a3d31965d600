import contextlib

import pytest

from tests.proofs.driver import Session


@pytest.fixture(scope="module")
def connections(clone, template):
    """A module's tests share these, since a database and its plans cost more than a test does."""
    with clone(template) as (_, url), contextlib.ExitStack() as stack:
        yield [stack.enter_context(Session(url)) for _ in range(3)]


@pytest.fixture
def sessions(connections):
    """Three connections to an empty queue, each with a worker of its own."""
    connections[0].wipe()
    yield [session.register() for session in connections]
    for session in connections:
        session.reset()
    assert connections[0].check() == []
