"""An MCP tool as an op: a Python signature made from its JSON schema."""

import inspect
import keyword
import re
import unicodedata
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from attrs import field, frozen

from addenda.context._api import to_plain
from addenda.tools._op import Op
from addenda.tools._shape import Shape

if TYPE_CHECKING:
    from mcp_types import Tool

_P = inspect.Parameter
_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_BOUNDS = {
    "exclusiveMinimum": "> {}",
    "minimum": ">= {}",
    "exclusiveMaximum": "< {}",
    "maximum": "<= {}",
}


@frozen
class _Shape(Shape):
    """Takes the schema's own names too, since a caller that has only the schema uses those."""

    spellings: Mapping[str, str] = field(factory=dict)  # the schema's name to the parameter's

    def bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], ceilings: Mapping[str, int]
    ) -> inspect.BoundArguments:
        respelled = {self.spellings.get(name, name): value for name, value in kwargs.items()}
        if len(respelled) < len(kwargs):
            raise TypeError("an argument is given twice, under two spellings")
        return super().bind(args, respelled, ceilings)


def make_op(name: str, tool: "Tool", call: Callable[[str, dict[str, Any]], Awaitable[Any]]) -> Op:
    schema = tool.input_schema
    required = dict.fromkeys(schema.get("required") or ())
    properties = dict(schema.get("properties") or {})
    properties |= {key: {} for key in required if key not in properties}
    spellings = _spellings(sorted(properties, key=lambda key: key not in required))
    parameters, notes, not_null = [], [], set()
    for key, spelling in spellings.items():
        about = properties[key] if isinstance(properties[key], dict) else {}
        types = _types(about, schema)
        default = _P.empty if key in required else about.get("default")
        parameters.append(
            _P(spelling, _P.POSITIONAL_OR_KEYWORD, default=default, annotation=" | ".join(types))
        )
        if key not in required and "None" not in types:
            not_null.add(key)
        bounds = (form.format(about[name]) for name, form in _BOUNDS.items() if name in about)
        if note := "; ".join(map(str, filter(None, [about.get("description"), *bounds]))):
            notes.append(f"{spelling}: {note}")
    rest = _unused("extra", [*properties, *spellings.values()])
    elsewhere = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}
    if elsewhere or schema.get("additionalProperties", "properties" not in schema) is not False:
        parameters.append(_P(rest, _P.VAR_KEYWORD))
    signature = inspect.Signature(parameters)

    async def function(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        sent = {key: given[spelling] for key, spelling in spellings.items() if spelling in given}
        # The signature shows None as the default, so passing None must mean the same.
        sent = {k: value for k, value in sent.items() if value is not None or k not in not_null}
        return await call(tool.name, to_plain(sent | given.get(rest, {}), "arguments"))

    summary = inspect.cleandoc(tool.description or tool.title or "")
    return Op(
        name=name,
        shapes=(_Shape(function, signature, schema, spellings),),
        doc="\n\n".join(filter(None, [summary, "\n".join(notes)])),
        tag="read" if tool.annotations and tool.annotations.read_only_hint else "write",
    )


def _spellings(keys: Sequence[str]) -> dict[str, str]:
    """`max-results` is `max_results` and `from` is `from_`. A usable name never changes."""
    spellings: dict[str, str] = {}
    for key in keys:
        text = unicodedata.normalize("NFKC", key)
        text = "".join(c if f"_{c}".isidentifier() else "_" for c in text)
        text = re.sub(r"^__+", "_", text if text.isidentifier() else f"_{text}")
        text = f"{text}_" if keyword.iskeyword(text) else text
        spellings[key] = key if text == key else _unused(text, [*keys, *spellings.values()])
    return spellings


def _unused(name: str, taken: Sequence[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _types(schema: object, root: Mapping[str, Any], depth: int = 0) -> list[str]:
    """The members of the union that `schema` allows, as Python. The server does the checking."""
    if not isinstance(schema, dict) or depth > 4:
        return ["Any"]
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return _types(target if reference.startswith("#") else None, root, depth + 1)
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list) and values and len(repr(values)) <= 400:
        shown = ", ".join(repr(value) for value in values if value is not None)
        return [f"Literal[{shown}]"] * bool(shown) + ["None"] * (None in values)
    kind = schema.get("type")
    choices = schema.get("anyOf") or schema.get("oneOf") or (schema.get("allOf") or [])[:1]
    if isinstance(kind, list):
        choices = [schema | {"type": one} for one in kind]
    if choices and not isinstance(kind, str):
        return [*dict.fromkeys(t for one in choices[:8] for t in _types(one, root, depth + 1))]
    if kind == "array":
        items = " | ".join(_types(schema.get("items"), root, depth + 1))
        return ["list" if items == "Any" else f"list[{items}]"]
    if kind == "object":
        # Its keys are told, as the model has no other way to learn them.
        needed = schema.get("required") or ()
        keys = []
        for key, about in [*(schema.get("properties") or {}).items()][:20]:
            text = " | ".join(_types(about, root, depth + 2))
            keys.append(f"{key!r}: {text if key in needed else f'NotRequired[{text}]'}")
        text = f"TypedDict[{{{', '.join(keys)}}}]"
        return [text if keys and len(text) <= 600 else "dict"]
    return [_TYPES.get(str(kind), "Any")]
