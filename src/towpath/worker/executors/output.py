"""A worker's standard streams, which its children share."""

import contextlib
import os
import select
import sys


def discard_if_unread() -> None:
    """Once the reader of a pipe has gone, every write raises, and starting a child flushes."""
    poll = select.poll()
    for descriptor in (1, 2):
        poll.register(descriptor, select.POLLOUT)
    for descriptor, events in poll.poll(0):
        if events & (select.POLLERR | select.POLLHUP):
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)


def write_by_line() -> None:
    """In a child, which may be killed before it would flush."""
    with contextlib.suppress(AttributeError, ValueError):
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
