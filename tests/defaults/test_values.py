"""A value arrives as it was sent, on every road into a job."""

import dataclasses
import uuid
from datetime import datetime, time, timedelta, tzinfo
from typing import Literal
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest

from towpath import InvalidInput, current_job
from towpath.model.conversion import Converter
from towpath.testing import drain

BERLIN = ZoneInfo("Europe/Berlin")
NINE = datetime(2030, 3, 28, 9, tzinfo=BERLIN)  # summer time begins within the week


class Address(pydantic.BaseModel):
    city: str | None = None
    since: datetime | None = None


class Patch(pydantic.BaseModel, extra="forbid"):
    kind: Literal["patch"] = "patch"
    key: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)
    name: str | None = None
    email: str | None = None
    addresses: list[Address] = []


class Addresses(pydantic.RootModel[list[Address]]):
    pass


@dataclasses.dataclass(frozen=True)
class Meeting:
    times: tuple[datetime, ...]
    note: str = ""


class Slot(msgspec.Struct, frozen=True, rename="camel"):
    starts_at: datetime


@pytest.mark.parametrize("road", ["argument", "step", "event"])
async def test_unset_fields_and_time_zones_arrive(queue, road):
    sent = Patch(name="Ada", addresses=[Address(since=NINE)])

    def fetch() -> Patch:
        return sent

    @queue.task
    async def apply(patch: Patch):
        job = current_job()
        if road == "step":
            patch = await job.step("fetch", fetch)
        event = await job.wait_for("go", type=Patch)
        got.append(event if road == "event" else patch)

    got = []
    added = await apply.enqueue(sent)
    await drain(queue)
    await queue.send_event(added.id, "go", sent)
    [job] = await drain(queue)
    assert got == [sent]
    assert got[0].model_dump(exclude_unset=True) == {"name": "Ada", "addresses": [{"since": NINE}]}
    assert str(got[0].addresses[0].since + timedelta(weeks=1)) == "2030-04-04 09:00:00+02:00"
    assert (job.payload["patch"]["name"], job.payload["patch"]["kind"]) == ("Ada", "patch")


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (datetime, NINE),
        (datetime, datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=BERLIN)),
        (dict[int, datetime], {2: NINE, 1: NINE}),
        (Meeting, Meeting((NINE,), "2030-01-01T09:00:00+01:00[Europe/Berlin]")),
        (Slot, Slot(NINE)),
        (list[Patch | Address], [Address(since=NINE)]),
        (Addresses, Addresses([Address(city="Bonn")])),
        (dict[str, Address | None], {"__unset__": None, "a": Address()}),
    ],
)
def test_they_do_inside_anything(annotation, value):
    converter = Converter(annotation)
    form = msgspec.json.decode(msgspec.json.encode(converter.to_form(value)))
    back = converter.from_form(form)
    assert back == value
    assert converter.to_form(back) in (form, converter.to_form(value))
    assert repr(back).count("Europe/Berlin") == repr(value).count("Europe/Berlin")


class Unnamed(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=1 + (moment.month in range(4, 11)))


@pytest.mark.parametrize("value", [NINE.replace(tzinfo=Unnamed()), time(9, tzinfo=BERLIN), {NINE}])
async def test_a_zone_that_cannot_be_kept_is_refused(queue, value):
    def remind(at): ...

    remind.__annotations__["at"] = set[datetime] if isinstance(value, set) else type(value)
    with pytest.raises(InvalidInput, match="would arrive"):
        await queue.task(remind).enqueue(value)


def test_a_field_that_an_operator_has_filled_in_is_set():
    converter = Converter(Patch)
    form = converter.to_form(Patch()) | {"email": "a@example.com"}
    assert converter.from_form(form).model_fields_set == {"email"}


def test_a_default_that_was_validated_or_changed_in_place_stays_unset():
    class Order(pydantic.BaseModel):
        wait: timedelta = pydantic.Field(30, validate_default=True)
        tags: list[str] = []

    (order := Order()).tags.append("gift")
    back = Converter(Order).from_form(Converter(Order).to_form(order))
    assert (back, back.model_fields_set) == (order, set())


def test_a_set_of_models_with_unset_fields_is_refused():
    class Seat(pydantic.BaseModel, frozen=True):
        row: int = 1

    with pytest.raises(ValueError, match="left unset"):
        Converter(frozenset[Seat]).to_form(frozenset({Seat()}))
