"""An op: one tool's name, signatures, docstring, tag and ceilings."""

import functools
import inspect
import textwrap
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

from attrs import Factory, frozen

from addenda._util.log import ignoring
from addenda.errors import ConfigError
from addenda.tools._names import name_of, python_name, render_signature
from addenda.tools._records import definitions
from addenda.tools._shape import Shape, innermost, shapes_of
from addenda.tools._types import is_path

Tag = Literal["read", "write", "execute"]
F = TypeVar("F", bound=Callable[..., Any])

MARK = "__addenda_tool__"


class OpKeywords(TypedDict, total=False):
    """What `tool` and `Op.of` take."""

    name: str
    doc: str
    tag: Tag
    ceilings: Mapping[str, int]
    host_path: bool
    unbounded: bool


@frozen(kw_only=True)
class Op:
    """One tool, as an `OpTable` holds it. `Op.of` makes one, with the keywords of `tool`."""

    name: str
    _shapes: tuple[Shape, ...]
    doc: str = ""
    tag: Tag = "read"
    ceilings: Mapping[str, int] = Factory(dict)  # the most that each count may be
    host_path: bool = False  # it takes a path, and runs unconfined
    unbounded: bool = False  # nothing limits how much it reads

    def __attrs_post_init__(self) -> None:
        python_name(self.name)
        _check_keywords(tag=self.tag, ceilings=self.ceilings, doc=self.doc)
        known = {name for shape in self._shapes for name in shape.signature.parameters}
        if unknown := sorted(self.ceilings.keys() - known):
            raise ConfigError(f"{self.name} has a ceiling for {unknown[0]}, which it does not take")

    @classmethod
    def of(cls, *functions: Callable[..., Any], **given: Unpack[OpKeywords]) -> "Op":
        """An op from a function, or from several that are its overloads."""
        inner = innermost(functions[0])
        stated: Any = {**marks_of(functions[0]), **given}
        stated["name"] = stated.get("name") or name_of(inner)
        shapes = tuple(shape for function in functions for shape in shapes_of(function))
        if inspect.isfunction(functions[0]) and "self" in [*shapes[0].signature.parameters][:1]:
            raise ConfigError(f"pass {inner.__qualname__} as the method of an instance")
        annotations = (p.annotation for s in shapes for p in s.signature.parameters.values())
        found = {"doc": inspect.getdoc(inner) or "", "host_path": any(map(is_path, annotations))}
        return cls(shapes=shapes, **found | stated)

    @property
    def python_name(self) -> str:
        """What cells call it: `orders/by-day` is `orders_by_day`."""
        return python_name(self.name)

    @property
    def signatures(self) -> list[str]:
        """One for each overload, such as "add(a: int) -> int"."""
        return [self.python_name + render_signature(shape.signature) for shape in self._shapes]

    @property
    def summary(self) -> str:
        """The start of `doc`, on one line."""
        return textwrap.shorten(self.doc.split("\n\n")[0][:1000], 120, placeholder="...")

    def stub(self) -> str:
        """The op as Python, for a model to read, after the records that it names."""
        return "\n".join([*records_of(self), render_def(self)])

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "functools.partial[Any]":
        """The call, ready to be made, by the longest signature that the arguments satisfy."""
        misfits = []
        for shape in sorted(self._shapes, key=lambda shape: -len(shape.signature.parameters)):
            try:
                bound = shape.bind(args, kwargs, self.ceilings)
            except TypeError as error:
                misfits.append(str(error))
                continue
            for name in self.ceilings.keys() & bound.arguments.keys():
                count, most = bound.arguments[name], self.ceilings[name]
                # Many stores read a negative limit as none.
                if not (isinstance(count, int | float) and 0 <= count <= most):
                    raise ValueError(f"{name} must be from 0 to {most}, not {count!r:.40}")
            return functools.partial(shape.function, *bound.args, **bound.kwargs)
        why = "; ".join(dict.fromkeys(misfits))
        raise TypeError(f"{why:.600}. It takes {' or '.join(self.signatures)}")

    def json_schema(self) -> dict[str, Any]:
        """Of its arguments, by name."""
        schemas = [shape.json_schema(self.ceilings) for shape in self._shapes]
        if len(schemas) == 1:
            return schemas[0]
        defs = {name: d for schema in schemas for name, d in schema.pop("$defs", {}).items()}
        return {"type": "object", "anyOf": schemas} | ({"$defs": defs} if defs else {})


def records_of(op: Op) -> list[str]:
    signatures = [shape.signature for shape in op._shapes]
    taken = [parameter.annotation for s in signatures for parameter in s.parameters.values()]
    return definitions([*taken, *(signature.return_annotation for signature in signatures)])


def render_def(op: Op, *, brief: bool = False) -> str:
    defaults = {p.name: p.default for s in op._shapes for p in s.signature.parameters.values()}
    limits = "; ".join(
        f"{name} is at most {most}, and that if left out"
        for name, most in op.ceilings.items()
        if defaults[name] != most  # else the signature says enough
    )
    doc = op.summary if brief else "\n".join(filter(None, [op.doc, limits and f"{limits}."]))
    *overloads, last = op.signatures
    body = "\n" + textwrap.indent(f'"""{doc}"""', "    ") if doc else " ..."
    return "".join(f"def {signature}: ...\n" for signature in overloads) + f"def {last}:{body}"


def arguments_by_name(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """As they were given, unchecked."""
    for shape in op._shapes:
        with ignoring(TypeError):
            return shape.signature.bind_partial(*args, **kwargs).arguments
    return dict(kwargs)


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(**keywords: Unpack[OpKeywords]) -> Callable[[F], F]: ...
def tool(function: Any = None, /, **keywords: Unpack[OpKeywords]) -> Any:
    """Mark a function or a method as a tool. It stays what it was.

    name, doc: instead of the function's.
    tag: "read" unless given; "write" and "execute" need the user's permission.
    ceilings: the most that each count may be, as in `{"limit": 100}`.
    host_path: it takes a path on the host. A `Path` annotation implies this.
    unbounded: nothing limits how much it reads.
    """
    _check_keywords(**keywords)
    if function is not None and not callable(function):
        raise ConfigError(f"@tool takes keywords, as in @tool(name={function!r})")

    def mark(target: Any) -> Any:
        if inspect.ismethod(target):  # marking its function would mark it for every instance
            target = functools.partial(target)
        owner = getattr(target, "__func__", target)  # of a staticmethod or a classmethod
        setattr(owner, MARK, marks_of(owner) | keywords)
        return target

    return mark if function is None else mark(function)


def _check_keywords(**keywords: Any) -> None:
    for key, value in keywords.items():
        if key not in OpKeywords.__annotations__:
            known = ", ".join(OpKeywords.__annotations__)
            raise ConfigError(f"@tool takes no {key}=, only {known}")
        if key in ("name", "doc") and not isinstance(value, str):
            raise ConfigError(f"a tool's {key} must be text, not {value!r:.40}")
        if key == "tag" and value not in typing.get_args(Tag):
            raise ConfigError(f"a tool's tag must be read, write or execute, not {value!r:.40}")
        if key == "ceilings" and not (
            isinstance(value, Mapping) and all(isinstance(n, int | float) for n in value.values())
        ):
            raise ConfigError(f'ceilings must be like {{"limit": 100}}, not {value!r:.40}')


def is_marked(function: Any) -> bool:
    """Whether `@tool` was put on it, or on what it wraps."""
    wraps_one = isinstance(function, functools.partial) and is_marked(function.func)
    return wraps_one or isinstance(getattr(function, MARK, None), dict) or bool(marks_of(function))


def marks_of(function: Any) -> dict[str, Any]:
    """What `@tool` said of it, of what it wraps, and of what it overrides: a tag is never lost."""
    inherited: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        inherited = marks_of(function.func)
    elif inspect.ismethod(function):
        for base in reversed(type(function.__self__).__mro__):
            inherited |= getattr(vars(base).get(function.__name__), MARK, {})
    own: dict[str, Any] = getattr(function, MARK, {})
    return inherited | own
