"""An op: one tool's name, signatures, docstring, tag and ceilings."""

import contextlib
import functools
import inspect
import textwrap
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

from attrs import Factory, field, frozen

from addenda.errors import ConfigError
from addenda.sandbox._names import name_of, python_name, render_signature
from addenda.tools._types import Checker, is_path

Tag = Literal["read", "write", "execute"]
F = TypeVar("F", bound=Callable[..., Any])

MARK = "__addenda_tool__"
_P = inspect.Parameter


class OpKeywords(TypedDict, total=False):
    name: str
    doc: str
    tag: Tag
    ceilings: Mapping[str, int]
    host_path: bool
    unbounded: bool


@frozen
class Shape:
    """One way to call an op. A `schema`, if given, is used in place of the annotations'."""

    function: Callable[..., Any]
    signature: inspect.Signature
    schema: Mapping[str, Any] | None = None
    _checkers: dict[str, Checker] = field(init=False, eq=False, repr=False)

    @_checkers.default
    def _make_checkers(self) -> dict[str, Checker]:
        return {name: Checker(p.annotation) for name, p in self.signature.parameters.items()}

    def bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], ceilings: Mapping[str, int]
    ) -> inspect.BoundArguments:
        """Raises `TypeError` if the arguments do not satisfy this shape."""
        parameters = self.signature.parameters
        args, kwargs = [*args], {**kwargs}
        for name, parameter in list(parameters.items())[len(args) :]:
            if parameter.kind is _P.POSITIONAL_ONLY and name in kwargs:  # JSON has only names
                args.append(kwargs.pop(name))
        given = self.signature.bind_partial(*args, **kwargs)
        for name in ceilings.keys() & parameters.keys():
            if given.arguments.get(name) is None:
                given.arguments[name] = ceilings[name]
        bound = self.signature.bind(*given.args, **given.kwargs)
        for name, value in bound.arguments.items():
            gathers = parameters[name].kind in (_P.VAR_POSITIONAL, _P.VAR_KEYWORD)
            if parameters[name].kind is _P.VAR_POSITIONAL:
                bound.arguments[name] = tuple(self._checkers[name].check(v, name) for v in value)
            elif not gathers and not (value is None and parameters[name].default is None):
                bound.arguments[name] = self._checkers[name].check(value, name)
        return bound

    def json_schema(self, ceilings: Mapping[str, int]) -> dict[str, Any]:
        if self.schema is not None:
            return dict(self.schema)
        definitions: dict[str, Any] = {}
        properties, required, open_ended = {}, [], False
        for name, parameter in self.signature.parameters.items():
            open_ended |= parameter.kind is _P.VAR_KEYWORD
            if parameter.kind not in (_P.VAR_POSITIONAL, _P.VAR_KEYWORD):
                properties[name] = self._checkers[name].schema()
                definitions |= properties[name].pop("$defs", {})
                if name in ceilings:
                    properties[name] |= {"minimum": 0, "maximum": ceilings[name]}
                elif parameter.default is _P.empty:
                    required.append(name)
        schema = {"type": "object", "properties": properties, "required": required}
        schema |= {"$defs": definitions} if definitions else {}
        return schema | {"additionalProperties": open_ended}


@frozen(kw_only=True)
class Op:
    name: str
    shapes: tuple[Shape, ...]
    doc: str = ""
    tag: Tag = "read"
    ceilings: Mapping[str, int] = Factory(dict)  # the most that each count may be
    host_path: bool = False  # it takes a path, and runs unconfined
    unbounded: bool = False  # nothing limits how much it reads

    def __attrs_post_init__(self) -> None:
        python_name(self.name)
        if self.tag not in typing.get_args(Tag):
            raise ConfigError(f"{self.name}'s tag must be read, write or execute, not {self.tag!r}")
        known = {name for shape in self.shapes for name in shape.signature.parameters}
        if unknown := sorted(self.ceilings.keys() - known):
            raise ConfigError(f"{self.name} has a ceiling for {unknown[0]}, which it does not take")

    @classmethod
    def of(cls, *functions: Callable[..., Any], **given: Unpack[OpKeywords]) -> "Op":
        """An op from a function, or from several that are its overloads."""
        inner = _innermost(functions[0])
        stated: Any = {**marks_of(functions[0]), **given}
        stated["name"] = stated.get("name") or name_of(inner)
        shapes = tuple(shape for function in functions for shape in _shapes_of(function))
        annotations = (p.annotation for s in shapes for p in s.signature.parameters.values())
        found = {"doc": inspect.getdoc(inner) or "", "host_path": any(map(is_path, annotations))}
        return cls(shapes=shapes, **found | stated)

    @property
    def python_name(self) -> str:
        return python_name(self.name)

    @property
    def is_safe_read(self) -> bool:
        return self.tag == "read" and not self.host_path and not self.unbounded

    @property
    def signatures(self) -> list[str]:
        return [self.python_name + render_signature(shape.signature) for shape in self.shapes]

    @property
    def summary(self) -> str:
        return textwrap.shorten(self.doc.split("\n\n")[0][:1000], 120, placeholder="...")

    def stub(self, *, brief: bool = False) -> str:
        """The op as Python, for a model to read."""
        limits = "; ".join(
            f"{name} is at most {most}, and that if left out"
            for name, most in self.ceilings.items()
        )
        doc = (
            self.summary if brief else "\n".join(filter(None, [self.doc, limits and f"{limits}."]))
        )
        *overloads, last = self.signatures
        body = "\n" + textwrap.indent(f'"""{doc}"""', "    ") if doc else " ..."
        return "".join(f"def {signature}: ...\n" for signature in overloads) + f"def {last}:{body}"

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "functools.partial[Any]":
        """The call, ready to be made, by the longest signature that the arguments satisfy."""
        misfits = []
        for shape in sorted(self.shapes, key=lambda shape: -len(shape.signature.parameters)):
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
        schemas = [shape.json_schema(self.ceilings) for shape in self.shapes]
        if len(schemas) == 1:
            return schemas[0]
        definitions = {name: d for s in schemas for name, d in s.pop("$defs", {}).items()}
        return {"type": "object", "anyOf": schemas} | (
            {"$defs": definitions} if definitions else {}
        )


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(**keywords: Unpack[OpKeywords]) -> Callable[[F], F]: ...
def tool(function: Any = None, /, **keywords: Unpack[OpKeywords]) -> Any:
    """Mark a function or a method as a tool. It stays what it was.

    `tag` is "read" unless given; "write" and "execute" need the user's permission.
    `ceilings` caps counts, as in `{"limit": 100}`. See `Op` for the rest.
    """
    if unknown := sorted(keywords.keys() - OpKeywords.__optional_keys__):
        raise ConfigError(f"@tool takes no {unknown[0]}=")

    if function is not None and not callable(function):
        raise ConfigError(f"@tool takes keywords, as in @tool(name={function!r})")

    def mark(target: Any) -> Any:
        if inspect.ismethod(target):  # marking its function would mark it for every instance
            target = functools.partial(target)
        owner = getattr(target, "__func__", target)  # of a staticmethod or a classmethod
        setattr(owner, MARK, marks_of(owner) | keywords)
        return target

    return mark if function is None else mark(function)


def _shapes_of(function: Callable[..., Any]) -> Iterable[Shape]:
    declared: Sequence[Callable[..., Any]] = ()
    with contextlib.suppress(AttributeError):
        declared = typing.get_overloads(function)
    if declared and inspect.ismethod(function):
        declared = [variant.__get__(function.__self__) for variant in declared]
    return [Shape(function, _signature(variant)) for variant in declared or [function]]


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


def _innermost(function: Any) -> Any:
    return _innermost(function.func) if isinstance(function, functools.partial) else function


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return inspect.Signature([_P("args", _P.VAR_POSITIONAL), _P("kwargs", _P.VAR_KEYWORD)])
    scope = getattr(inspect.unwrap(_innermost(function)), "__globals__", {})

    def resolved(annotation: Any) -> Any:
        with contextlib.suppress(Exception):  # a name that is only imported for type checkers
            return eval(annotation, scope) if isinstance(annotation, str) else annotation
        return annotation

    fixed = function.keywords if isinstance(function, functools.partial) else {}  # not the model's
    free = [p for p in signature.parameters.values() if p.name not in fixed]
    return signature.replace(
        parameters=[p.replace(annotation=resolved(p.annotation)) for p in free]
    )
