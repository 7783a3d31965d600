"""What a change would touch and has touched; sql/operate/reach.sql is the other end."""

from datetime import datetime

from msgspec import Struct

from towpath.storage.calls.manage import Action, Changes
from towpath.storage.calls.operation import Operation, query, reading

_MOST = 100_000  # jobs that one call goes through


class Reached(Struct):
    ids: list[int]
    is_whole: bool
    undone: int  # of those, the ones that have steps to undo
    joining: int  # other jobs, that wait for one of those in a join


class Changed(Struct):
    ids: list[int]
    is_spreading: bool  # workers have yet to take some change to a job's relatives


class DeadEnd(Struct):
    refused: str | None
    timed_out: str | None


def reach(action: Action, ids: list[int], family: bool) -> Operation[Reached]:
    return query("reach_v1", action, ids, family, _MOST, reply=reading(Reached))


def changed_among(
    action: Action, ids: list[int], changes: Changes, as_of: datetime
) -> Operation[Changed]:
    return query("changed_among_v1", action, ids, changes, as_of, reply=reading(Changed))


def dead_ends(ids: list[int]) -> Operation[dict[int, DeadEnd]]:
    return query("dead_ends_v1", ids, reply=reading(dict[int, DeadEnd]))
