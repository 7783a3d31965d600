"""Calls for tests; see sql/operate/testing.sql."""

from typing import Any

from msgspec import Struct

from towpath.storage.calls.operation import (
    Operation,
    as_function,
    decoder,
    operation,
    query,
    reading,
)


class Alone(Struct):
    """It has one of these."""

    reply: str | None = None
    error: tuple[str, str] | None = None  # its SQLSTATE and its message
    standing: int | None = None  # how many of the earlier calls have not been rolled back


def as_if_alone(
    schema: str, call: Operation[Any], series: str = "", number: int | None = None
) -> Operation[Alone]:
    return operation(
        "as_if_alone_v1",
        as_function(schema, call, "$1[{}]"),
        list(call.arguments),
        series,
        number,
        reply=reading(Alone),
    )


def foreign_job(queues: list[str] | None, age: float) -> Operation[int | None]:
    return query("foreign_job_v1", queues, age, reply=decoder(int | None))


def has_other_work(ids: list[int], skips_delays: bool) -> Operation[bool]:
    return query("has_other_work_v1", ids, skips_delays, reply=reading(bool))
