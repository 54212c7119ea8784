"""What comes out of a tool goes back in."""

import collections
import dataclasses
import datetime
import decimal
import enum
import ipaddress
import typing
import uuid
from pathlib import PurePosixPath

import attrs
import pydantic
import pytest
from pydantic import BaseModel, Field, computed_field
from pydantic.alias_generators import to_camel

from addenda import tool
from addenda.context._data._plain import to_rich
from addenda.tools._types import Checker


class Size(enum.Enum):
    SMALL = "s"


class Camel(BaseModel, alias_generator=to_camel, serialize_by_alias=True):
    unit_price: int = 0


class Renamed(BaseModel):
    sender: str = Field(validation_alias=pydantic.AliasPath("from", 0), serialization_alias="by")


class Totalled(BaseModel, extra="forbid"):
    count: int

    @computed_field
    def total(self) -> int:
        return self.count * 2


@dataclasses.dataclass
class Line:
    count: int
    total: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.total = self.count * 2


class Strict(BaseModel, strict=True):
    id: uuid.UUID
    size: Size
    corner: tuple[int, int]
    tags: frozenset[str]
    path: PurePosixPath
    day: datetime.date
    price: decimal.Decimal
    raw: bytes
    by_size: dict[Size, int]
    parts: list[Camel | Totalled]
    anything: typing.Any


class Hook(BaseModel):
    url: pydantic.HttpUrl
    address: ipaddress.IPv4Address
    body: pydantic.Json[dict[str, int]]


class Tagged(BaseModel):
    size: typing.Literal[Size.SMALL]


@attrs.frozen
class Account:
    _number: int
    parent: "Account | None" = None
    label: str = attrs.field(init=False, default="x")


@pydantic.dataclasses.dataclass(config={"strict": True})
class Checked:
    size: Size
    unit_price: int = Field(alias="unitPrice")


STRICT = Strict(
    id=uuid.UUID(int=1),
    size=Size.SMALL,
    corner=(1, 2),
    tags=frozenset("ab"),
    path=PurePosixPath("/a"),
    day=datetime.date(2026, 1, 2),
    price=decimal.Decimal("1.10"),
    raw=b"\xff",
    by_size={Size.SMALL: 1},
    parts=[Camel(unitPrice=5)],
    anything=datetime.date(2026, 1, 3),
)
RECORDS = [
    Camel(unitPrice=5),
    Renamed(**{"from": ["ada"]}),
    Totalled(count=2),
    Line(2),
    STRICT,
    Hook(url="https://example.invalid/a", address="10.0.0.1", body='{"a": 1}'),
    Tagged(size=Size.SMALL),
    Account(1, Account(2)),
    Checked(Size.SMALL, unitPrice=5),
    collections.namedtuple("Pair", "a b")(1, 2),
]


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: type(record).__name__)
def test_a_record_goes_to_another_tool_and_to_finish(scripted, record):
    kind, saved = type(record), []

    @tool
    def load() -> kind:
        return record

    @tool
    def save(records: list[kind] | None) -> None:
        saved.extend(records)

    cell = "save([load(), load()]); finish(load())"
    agent, _ = scripted(cell, tools=[load, save], output_type=kind, workspace=None)
    assert (agent.run("go").value, saved) == (record, [record, record])


def test_a_derived_field_is_worked_out_anew():
    assert Checker(Totalled).check({"count": 5, "total": 4}, "value").total == 10


@pytest.mark.parametrize(
    ("kind", "data", "error"),
    [
        (Strict, to_rich(STRICT) | {"corner": [1, "2"]}, r"^value\['corner'\]\[1\]: [^;]*$"),
        (pydantic.StrictBool, 1, "valid boolean"),
        (Totalled, {"count": 1, "total": 2, "totl": 2}, r"^value\['totl'\]: [^;]*$"),
    ],
)
def test_what_no_tool_gave_is_still_refused(kind, data, error):
    with pytest.raises(TypeError, match=error):
        Checker(kind).check(data, "value")
