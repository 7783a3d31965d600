"""Finding out which of many jobs have ended."""

import msgspec

from towpath.storage.calls.operation import Operation, query, reading


class Found(msgspec.Struct):
    looked_at: int  # the first so many; a full reply leaves the rest for another call
    jobs: dict[int, msgspec.Raw]  # by place, from 1: what `get_job` would reply


def ended_among(ids: list[int], regardless: list[bool]) -> Operation[Found]:
    """The jobs that have ended or do not exist, and those that are wanted `regardless`."""
    return query("ended_among_v1", ids, regardless, reply=reading(Found))
