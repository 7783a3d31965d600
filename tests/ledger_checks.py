"""The checks of caps and order that every ledger is held to: those of the fault tests, the soak,
the rolling upgrade and the benchmarks. Each yields its findings, and keeps only what is going on
at once.
"""

import heapq
from itertools import groupby, pairwise
from operator import itemgetter


def occupancy(spans):
    """For each (start, end, id), in order of starts: its start, id, and the ids still inside."""
    inside = []
    for start, end, id in spans:
        while inside and inside[0][0] <= start:
            heapq.heappop(inside)
        yield start, id, [other for _, other in inside]
        heapq.heappush(inside, (end, id))


def overshoots(spans, cap):
    """As `occupancy`, for the spans that began with `cap` others inside already."""
    return (entry for entry in occupancy(sorted(spans)) if len(entry[2]) >= cap)


def out_of_order(ids):
    """Each id that started before a lower one, with that one. A rerun may repeat an id."""
    return ((id, lower) for id, lower in pairwise(ids) if id > lower)


def overtakes(turns, cap):
    """The jobs of one lane that started too soon: the id, its start, and those ahead of it.

    A turn is (offered_at, acknowledged_at, id, start, left_at). They are sorted by the time that
    each enqueue began, and by the place in its batch.

    Handlers on two workers can begin in either order, so start times prove nothing where the cap
    is above 1. This holds at any cap: when a job starts, fewer than `cap` of the jobs ahead of it
    have yet to give up their slots. Ahead are those earlier in its batch, and those acknowledged
    before its own enqueue began.
    """
    settled = []  # of the jobs that are ahead of all to come, the last `cap` to leave
    unsettled = []  # the same for each batch that may overlap the next, by acknowledgement
    for (offered_at, acknowledged_at), batch in groupby(turns, itemgetter(0, 1)):
        while unsettled and unsettled[0][0] < offered_at:
            settled = sorted(settled + heapq.heappop(unsettled)[1])[-cap:]
        ahead = settled
        for *_, id, start, left_at in batch:
            if len(ahead) == cap and ahead[0][0] > start:
                yield id, start, sorted(other for _, other in ahead)
            ahead = sorted([*ahead, (left_at, id)])[-cap:]
        own = [entry for entry in ahead if entry not in settled]
        heapq.heappush(unsettled, (acknowledged_at, own))
