"""Sizes the garbage collector's youngest generation to a worker's slots.

Python collects after every 700 or 2,000 new objects, and a run holds about 50. With hundreds of
runs in hand, their objects survive into the oldest generation, which is then searched again and
again though none of them is garbage. With 2,000 slots, that took half of the worker's time.
"""

import contextlib
import gc
import threading
from collections.abc import Iterator

_OBJECTS_A_RUN = 50
_MOST_OBJECTS = 200_000  # so that garbage in cycles cannot pile up without limit


_lock = threading.Lock()
_wishes = [0]  # the program's own threshold, and then one for each running worker


@contextlib.contextmanager
def room_for(slots: int) -> Iterator[None]:
    """A threshold that the program has set higher, or to zero, is left alone."""
    wanted = min(slots * _OBJECTS_A_RUN, _MOST_OBJECTS)
    with _changing() as wishes:
        wishes.append(wanted)
    try:
        yield
    finally:
        with _changing() as wishes:
            del wishes[wishes.index(wanted, 1)]


@contextlib.contextmanager
def _changing() -> Iterator[list[int]]:
    with _lock:
        if (now := gc.get_threshold()[0]) != _granted():  # the program has set another
            _wishes[:1] = [now]
        yield _wishes
        gc.set_threshold(_granted())


def _granted() -> int:
    return max(_wishes) if _wishes[0] else 0
