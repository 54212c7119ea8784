import asyncio
import dataclasses
import datetime
import enum
import functools
import sqlite3
import threading
import types
import typing
from pathlib import Path

import attrs
import jsonschema
import pydantic
import pytest

from addenda import tool
from addenda.errors import ConfigError
from addenda.tools import Op, OpTable, Outcome
from addenda.tools._types import Checker
from tests.support import DONE, results


class Shop:
    """An application's operations, over a real database."""

    def __init__(self):
        self.db = sqlite3.connect(":memory:", check_same_thread=False)
        self.db.execute("create table orders(id, day)")
        self.db.executemany(
            "insert into orders values (?, '2026-01-02')", ([n] for n in range(900))
        )

    @property
    def trap(self):
        raise AssertionError("looking for tools must run no property")

    @tool(name="orders/find-by-day", ceilings={"limit": 50})
    def orders(self, day: datetime.date, limit: int) -> list[int]:
        """The orders of a day."""
        query = "select id from orders where day = ? limit ?"
        return [row[0] for row in self.db.execute(query, (day.isoformat(), limit))]

    @tool(name="orders/cancel!", tag="write")
    def cancel(self, id: int) -> int:
        """Cancel an order."""
        return self.db.execute("delete from orders where id = ?", (id,)).rowcount

    @tool(tag="execute")
    def vacuum(self):
        self.db.execute("vacuum")

    @tool
    def size_of(self, path: Path | None) -> int:
        return path.stat().st_size

    @tool(unbounded=True)
    def dump(self) -> list:
        return self.db.execute("select * from orders").fetchall()


@pytest.fixture
def table():
    return OpTable([Shop()])


@pytest.mark.parametrize(
    ("name", "python"),
    [
        ("shell/run", "shell_run"),
        ("find-terms", "find_terms"),
        ("ask?", "ask"),
        ("in", "in_"),
        ("3d", "_3d"),
    ],
)
def test_an_ops_python_name(name, python):
    assert Op.of(abs, name=name).python_name == python


def test_either_name_finds_the_op_and_its_tag(table):
    assert table["orders/cancel!"].tag == table["orders_cancel"].tag == "write"


def test_collisions_are_errors_and_order_is_by_name():
    with pytest.raises(ConfigError, match=r"both a_b\(\)"):
        OpTable([Op.of(print, name="a-b"), Op.of(print, name="a/b")])
    assert [op.name for op in OpTable([sum, abs])] == [op.name for op in OpTable([abs, sum])]


def test_a_module_gives_its_marked_functions():
    module = types.ModuleType("m")
    exec("from addenda import tool\n@tool\ndef one(): ...\ndef helper(): ...", vars(module))
    assert [op.name for op in OpTable([module])] == ["one"]


def test_the_safe_subset_reads_and_lacks_each_excluded_kind(scripted):
    safe = OpTable([Shop()]).safe_reads()
    assert [op.name for op in safe] == ["orders/find-by-day"]
    for options in ({"tools": safe}, {"tools": [Shop()], "read_only": True}):
        agent, model = scripted(
            "orders_find_by_day('2026-01-02', 2)", "sorted(vars(tools))", DONE, **options
        )
        agent.run("go")
        rows, names = map(eval, results(model))
        assert rows == [0, 1]
        assert not {"orders_cancel", "vacuum", "size_of", "dump"} & set(names)
    assert not {"write", "edit", "shell"} & set(names)
    assert "grep" in names


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"day": "2026-01-02", "limit": 51}, "limit must be from 0 to 50"),
        ({"day": "2026-01-02", "limit": -1}, "limit must be from 0 to 50"),
        ({"day": "soon"}, "day: Input should be a valid date"),
        (
            {"day": "2026-01-02", "colour": 1},
            "'colour'. It takes orders_find_by_day(day: date, limit: int)",
        ),
        (None, "missing a required argument: 'day'"),
        ([1], "must be a JSON object"),
        ("null", "must be a JSON object"),
        ("{", "JSONDecodeError"),
        ("[" * 99_999, "RecursionError"),
    ],
    ids=range(9),
)
def test_dispatch_refuses_without_raising(table, arguments, error):
    outcome = table.dispatch("orders/find-by-day", arguments)
    assert not outcome.ok
    assert error in outcome.error


def test_dispatch_fills_in_ceilings_and_bounds_its_result(table):
    assert table.dispatch("orders_find_by_day", '{"day": "2026-01-02"}').result == str(
        list(range(50))
    )
    everything = table.dispatch("dump").result
    assert len(everything) <= 4000
    assert "more items" in everything
    assert "did you mean dump" in table.dispatch("dumb").error
    assert "FileNotFoundError" in table.dispatch("size_of", {"path": "/no/such"}).error
    assert not table.dispatch(None).ok


@typing.overload
def area(side: int): ...
@typing.overload
def area(side: int, height: int): ...
async def area(side, height=None):
    return side * (height or side)


def test_the_longest_signature_that_the_input_satisfies_wins():
    table = OpTable(
        [area, Op.of(lambda a: "short", lambda a, b=1: "long", lambda c: "other", name="f")]
    )
    assert [table.dispatch("f", given).result for given in ({"a": 1}, {"c": 1})] == [
        "long",
        "other",
    ]
    assert table.dispatch("area", {"side": 2, "height": 3}) == Outcome(ok=True, result="6")
    refused = asyncio.run(table.adispatch("area", {"side": 2, "depth": 3}))
    assert "area(side: int) or area(side: int, height: int)" in refused.error


@attrs.frozen
class Item:
    sku: str
    count: int = 1


@dataclasses.dataclass
class Receipt:
    total: int


def order(items: list[Item], note: "str | None" = None) -> Receipt:
    return Receipt(sum(item.count for item in items))


def test_typed_arguments_arrive_as_their_types_and_schemas_agree(table):
    given = {"items": [{"sku": "a"}, {"sku": "b", "count": 2}]}
    (schema,) = (entry["input_schema"] for entry in OpTable([order]).schemas())
    jsonschema.validate(given, schema)
    assert not jsonschema.Draft202012Validator(schema).is_valid({"items": [{"count": 1}]})
    assert OpTable([order]).dispatch("order", given).result == '{"total": 3}'
    (only,) = table.schemas(only=["dump", "orders/find-by-day"], exclude=["dump"])
    assert only["input_schema"]["properties"]["limit"]["maximum"] == 50
    with pytest.raises(LookupError):
        table.schemas(exclude=["typo"])


def test_200_tools_stay_within_the_budget_and_are_all_found(scripted):
    many = [
        Op.of(abs, name=f"op{n:03}", doc=f"Handles topic{n}x. " + "More words. " * 30)
        for n in range(200)
    ]
    agent, model = scripted("apropos('topic199x')", "doc('op199')", "op199(-1)", DONE, tools=many)
    agent.run("go")
    listing = model.prompts[0].system.instructions.partition("\n\n# ")[0]
    assert len(listing) < 7200
    assert "def shell(" in listing
    assert "op199" not in listing
    found, doc, value = results(model)
    assert ("op199(" in found, doc.count("More words."), value) == (True, 30, "1")


def test_a_tool_added_in_mid_session_is_announced_by_a_delta(scripted):
    agent, model = scripted(DONE, "order([{'sku': 'a'}])", DONE)
    agent.run("one")
    agent.add_tools(order)
    agent.run("two")
    assert model.prompts[-1].system == model.prompts[0].system
    assert (
        'session["tools"] = {"order": "order(items: list[Item]'
        in model.prompts[1].messages[-1].text
    )
    assert results(model) == ['{"total": 1}']


def test_a_tag_is_never_lost_and_a_partials_keywords_are_not_the_models():
    class Archive(Shop):
        def cancel(self, id): ...

    shop = Shop()
    ops = [OpTable([Archive()])["orders/cancel!"], Op.of(functools.partial(shop.cancel, id=1))]
    ops.append(Op.of(tool(name="undo")(shop.cancel)))
    assert [(op.name, op.tag) for op in ops] == [("orders/cancel!", "write")] * 2 + [
        ("undo", "write")
    ]
    assert not OpTable([ops[1]]).dispatch("orders_cancel", {"id": 2}).ok
    assert "undo" not in OpTable([shop])


def test_paths_and_checks_survive_annotations_that_cannot_be_resolved():
    @dataclasses.dataclass
    class Export:
        target: Path

    def cat(path: "Path", n: "int") -> "OnlyForTypeCheckers": ...  # noqa: F821
    def export(job: list[Export]): ...

    assert not OpTable([cat, export]).safe_reads()
    assert "valid integer" in OpTable([cat]).dispatch("cat", {"path": "/x", "n": "abc"}).error
    assert '"target"' in OpTable([export]).doc("export")


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Address(pydantic.BaseModel):
    town: str
    floor: int = 0


class Label(typing.TypedDict, total=False):
    text: str


@dataclasses.dataclass
class Parcel:
    items: "list[Item]"
    to: Address
    size: Size = Size.SMALL
    label: Label | None = None
    inside: "Parcel | None" = None


def send(parcel: Parcel) -> "Receipt":
    return Receipt(sum(item.count for item in parcel.items))


def test_the_model_is_shown_each_records_fields_once(scripted):
    agent, model = scripted(DONE, tools=[order, send], workspace=None)
    agent.run("go")
    lines = model.prompts[0].system.instructions.partition("\n\n# ")[0].splitlines()
    assert [line for line in lines if line[:1].isupper()] == [
        "Receipt = TypedDict[{'total': int}]",
        "Item = TypedDict[{'sku': str, 'count': NotRequired[int]}]",
        "Parcel = TypedDict[{'items': list[Item], 'to': Address, 'size': NotRequired[Size],"
        " 'label': NotRequired[Label | None], 'inside': NotRequired[Parcel | None]}]",
        "Address = TypedDict[{'town': str, 'floor': NotRequired[int]}]",
        "Size = Literal['s', 'l']",
        "Label = TypedDict[{'text': NotRequired[str]}]",
    ]
    assert "Receipt = TypedDict" in OpTable([send]).doc("send")


@pytest.mark.parametrize(
    ("change", "path"),
    [
        ({"sise": "l"}, "parcel['sise']"),
        ({"items": [{"sku": "a", "cuont": 2}]}, "parcel['items'][0]['cuont']"),
        ({"label": {"txet": ""}}, "parcel['label']['txet']"),
        ({"inside": {"items": [], "to": {"town": ""}, "x": 1}}, "parcel['inside']['x']"),
    ],
)
def test_a_misspelt_field_is_refused(change, path):
    table, parcel = OpTable([send]), {"items": [{"sku": "a"}], "to": {"town": "Ely"}}
    assert table.dispatch("send", {"parcel": parcel}).result == '{"total": 1}'
    assert path in table.dispatch("send", {"parcel": parcel | change}).error


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda: tool(tag="wirte"), "tag must be read, write or execute"),
        (lambda: tool(description="x"), "takes no description=, only name, doc"),
        (lambda: tool(name=1), "name must be text"),
        (lambda: tool(ceilings=10), "ceilings must be like"),
        (lambda: tool(ceilings={"limit": "10"}), "ceilings must be like"),
        (lambda: OpTable([Shop.cancel]), "Shop.cancel as the method of an instance"),
        (lambda: Checker.insisting(Receipt(1), "output_type"), "output_type must be a type"),
        (lambda: Checker.insisting({"type": "object"}, "output_type"), "must be a type"),
        (lambda: Checker.insisting(Shop, "output_type"), "must be a type"),
    ],
)
def test_a_mistake_is_refused_where_it_is_made(mistake, error):
    with pytest.raises(ConfigError, match=error):
        mistake()


def test_an_annotation_that_cannot_be_checked_lets_any_value_pass():
    def odd(a: list["Unknown"], b: [int], c: Shop):  # noqa: F821
        return [a, b, c]

    table = OpTable([odd])
    assert table.dispatch("odd", {"a": [1], "b": 2, "c": 3}).result == "[[1], 2, 3]"
    assert "def odd(" in table.doc("odd")


def test_arguments_are_checked_off_the_event_loop():
    where = pydantic.AfterValidator(lambda _: threading.current_thread().name)

    async def echo(text: typing.Annotated[str, where]):
        return text

    assert asyncio.run(OpTable([echo]).adispatch("echo", {"text": ""})).result == "addenda"
