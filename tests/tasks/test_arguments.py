"""A task's arguments arrive as their annotated types and unchanged, or are refused at enqueue."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, TypedDict, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest

from towpath import InvalidInput, Queue

from tests.support import idle


class Colour(enum.StrEnum):
    RED = "red"


class Level(enum.Enum):
    HIGH = 2


@dataclass
class Line:
    price: Decimal
    tags: "list[Colour]" = field(default_factory=list)


@dataclass
class GiftLine(Line):
    note: str = ""


class Customer(pydantic.BaseModel, strict=True):
    id: UUID = pydantic.Field(default_factory=uuid4)
    joined: date = pydantic.Field(validation_alias="since", serialization_alias="joinedOn")
    balance: Decimal = Decimal("0.10")


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


T = TypeVar("T")


class Box(pydantic.BaseModel, Generic[T]):
    item: T


class Guest(pydantic.BaseModel):
    name: str


@dataclass
class Basket:
    owner: Customer
    lines: tuple[Line, ...]


class Point(NamedTuple):
    x: int


class Row(TypedDict):
    day: date


class Safe(str):
    pass


class FrozenTime(datetime):
    pass


CUSTOMER = Customer(since=date(2020, 1, 1))
UNCHANGED = [
    (int, 10**30),
    (float, 0.1),
    (str, "\0\U0001f6a4"),
    (bytes, b"\0\xff"),
    (Decimal, Decimal("1.10")),
    (UUID, UUID(int=2**100)),
    (datetime, datetime(2026, 1, 1, 1, 1, 1, 7, UTC)),
    (datetime, datetime(2026, 1, 1)),
    (time, time(9, 30)),
    (timedelta, timedelta(days=-1, microseconds=1)),
    (Path, Path("a/b")),
    (Colour, Colour.RED),
    (Level, Level.HIGH),
    (Literal["a", "b"], "b"),
    (NewType("UserId", int), 3),
    (Line, Line(Decimal("2.50"), [Colour.RED])),
    (Customer, CUSTOMER),
    (Customer | None, None),
    (list[Customer | Guest | int], [Guest(name="Ada"), CUSTOMER, 1]),
    (list[Customer | None], [CUSTOMER, None]),
    (Basket, Basket(CUSTOMER, (Line(Decimal(1)),))),
    (pydantic.HttpUrl, pydantic.HttpUrl("https://example.com/")),
    (pydantic.AwareDatetime | None, datetime(2026, 1, 1, tzinfo=UTC)),
    (Point, Point(1)),
    (Row, {"day": date(2026, 1, 1)}),
    (dict[int, frozenset[Level]], {1: frozenset([Level.HIGH])}),
    (tuple[int, date], (1, date(2026, 1, 1))),
    ("Line", Line(Decimal(1))),
    (list["Line"], [Line(Decimal(1))]),
    (Any, {"a": [1, None]}),
    (object, [1]),
]
REPEATED_HOUR = datetime(2026, 11, 1, 1, 30, fold=1, tzinfo=ZoneInfo("America/New_York"))
AS_ANNOTATED = [
    (float, 1, 1.0),
    (Decimal, 0, Decimal(0)),
    (Box[int], Box(item=1), Box[int](item=1)),
    (str, Safe("a"), "a"),
    (str, Colour.RED, "red"),
    (Sequence[int], (1, 2), [1, 2]),
    (Mapping[str, Sequence[int]], {"a": (1,)}, {"a": [1]}),
    (datetime, FrozenTime(2026, 1, 1), datetime(2026, 1, 1)),
    (datetime, REPEATED_HOUR, REPEATED_HOUR),
]


def task_taking(queue, annotation, name="take", into=None):
    def take(value):
        into[name] = value

    take.__annotations__["value"] = annotation
    return queue.task(take, name=name)


async def test_arguments_arrive_as_their_annotated_types(queue):
    cases = [(kind, value, value) for kind, value in UNCHANGED] + AS_ANNOTATED
    got = {}
    await queue.enqueue_many(
        task_taking(queue, kind, str(at), got).job(value)
        for at, (kind, value, _) in enumerate(cases)
    )
    await queue.start_worker(concurrency=10)
    await idle(queue)
    assert [(type(got[str(at)]), got[str(at)]) for at in range(len(cases))] == [
        (type(expected), expected) for _, _, expected in cases
    ]


CYCLE = []
CYCLE.append(CYCLE)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (int, "7"),
        (int, True),
        (int, 1.0),
        (int, None),
        (float, 2**53 + 1),
        (float, float("nan")),
        (float | None, float("inf")),
        (str, UUID(int=2**100)),
        (str, b"a"),
        (str, "\ud800"),
        (bytes, "YQ=="),
        (date, "2026-01-01"),
        (date, datetime(2026, 1, 1)),
        (Decimal, 0.5),
        (Colour, "red"),
        (Literal["a"], "b"),
        (Annotated[int, msgspec.Meta(gt=0)], 0),
        (list[int], [1, "2"]),
        (list[int], (1,)),
        (Line, {"price": "1"}),
        (Line, Line(1.5)),
        (Line, GiftLine(Decimal(1), note="would be lost")),
        (Line | Basket, Line(Decimal(1))),
        (Row, {"day": date(2026, 1, 1), "extra": 1}),
        (Customer, {"since": "2020-01-01"}),
        (Login, Login(password="would arrive as stars")),
        (pydantic.AwareDatetime, datetime(2026, 1, 1)),
        (Queue, Queue()),
        (Any, date(2026, 1, 1)),
        (Any, (1,)),
        (Any, {1: 2}),
        (Any, CYCLE),
        (dict[str, Any], {"price": Decimal(1)}),
        ("Undefined", 1),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_an_argument_that_is_wrong_or_would_change_is_refused_by_name(annotation, value):
    with pytest.raises(InvalidInput, match="argument 'value' of take"):
        task_taking(Queue("not even a URL"), annotation).sync.enqueue(value)


def test_a_call_that_does_not_fit_the_signature_is_refused():
    take = task_taking(Queue("not even a URL"), int)
    for args, kwargs, words in [
        ((), {}, "missing a required argument: 'value'"),
        ((1, 2), {}, "too many"),
        ((1,), {"other": 2}, "'other'"),
    ]:
        with pytest.raises(InvalidInput, match=words):
            take.sync.enqueue(*args, **kwargs)


async def test_a_nested_field_that_no_longer_fits_is_named(queue):
    task_taking(queue, Basket)
    owner = {"joined": "2020-01-01"}
    await queue.enqueue("take", {"value": {"owner": owner, "lines": [{"price": []}]}})
    await queue.enqueue("take", {"value": {"owner": {**owner, "balance": "x"}, "lines": []}})
    await queue.run_worker(burst=True)
    second, first = await queue.get_jobs(status="dlq")
    assert "$.lines[0].price" in first.last_error
    assert "\nbalance\n" in second.last_error
