"""Sizes the garbage collector's youngest generation to a worker's slots.

Python collects after every 700 or 2,000 new objects, and a run holds about 50. With hundreds of
runs in hand, their objects survive into the oldest generation, which is then searched again and
again though none of them is garbage. With 2,000 slots, that took half of the worker's time.
"""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS_A_RUN = 50
_MOST_OBJECTS = 200_000  # so that garbage in cycles cannot pile up without limit


@contextlib.contextmanager
def room_for(slots: int) -> Iterator[None]:
    """A threshold that the program has set higher, or to zero, is left alone."""
    before, wanted = gc.get_threshold()[0], min(slots * _OBJECTS_A_RUN, _MOST_OBJECTS)
    if 0 < before < wanted:
        gc.set_threshold(wanted)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == wanted:
            gc.set_threshold(before)
