"""Finding out which of many jobs have ended, or have news for a follower."""

from typing import NamedTuple

import msgspec

from towpath.storage.calls.operation import Operation, query, reading


class Seen(NamedTuple):
    """How far a follower has come."""

    number: int
    mark: int  # stands for the progress that it has had


class News(msgspec.Struct):
    output: list[tuple[int, str | None, str | None]]  # each with its number, step and JSON
    has_more: bool
    mark: int
    progress: str | None
    ended: msgspec.Raw  # what `get_job` would reply, once all of its output has been given


class Found(msgspec.Struct):
    looked_at: int  # the first so many; a full reply leaves the rest for another call
    jobs: dict[int, msgspec.Raw]  # by place, from 1: what `get_job` would reply, or News


def ended_among(
    ids: list[int], regardless: list[bool], seen: list[Seen | None]
) -> Operation[Found]:
    """The jobs that have ended, have news or do not exist, and those wanted `regardless`."""
    numbers, marks = ([each and each[field] for each in seen] for field in (0, 1))
    return query("ended_among_v1", ids, regardless, numbers, marks, reply=reading(Found))
