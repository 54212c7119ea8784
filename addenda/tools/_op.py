"""An op, which is one tool: its name, signatures, docstring, tag and ceilings.

Each signature is a `Shape`, which checks a call's arguments. `@tool` only marks a function, and
`Op.of` makes the op from the function and its marks.
"""

import functools
import inspect
import textwrap
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

from attrs import Factory, field, frozen

from addenda._util.log import ignoring
from addenda.errors import ConfigError
from addenda.renderers._literals import literal
from addenda.tools._types import (
    Checker,
    definitions,
    is_path,
    name_of,
    python_name,
    render_signature,
)

Tag = Literal["read", "write", "execute"]
F = TypeVar("F", bound=Callable[..., Any])

MARK = "__addenda_tool__"
_P = inspect.Parameter


@frozen
class Shape:
    """One signature of an op. A `schema`, if given, replaces the one made from the annotations."""

    function: Callable[..., Any]
    signature: inspect.Signature
    schema: Mapping[str, Any] | None = None
    _checkers: dict[str, Checker] = field(init=False, eq=False, repr=False)

    @_checkers.default
    def _make_checkers(self) -> dict[str, Checker]:
        return {name: Checker(p.annotation) for name, p in self.signature.parameters.items()}

    @functools.cached_property
    def written(self) -> str:
        """The signature as a model reads it."""
        return render_signature(self.signature)

    def bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], ceilings: Mapping[str, int]
    ) -> inspect.BoundArguments:
        """Check and convert a call's arguments, or raise `TypeError` if they do not fit."""
        parameters = self.signature.parameters
        args, kwargs = [*args], {**kwargs}
        for name, parameter in list(parameters.items())[len(args) :]:
            if parameter.kind is _P.POSITIONAL_ONLY and name in kwargs:  # JSON has only names
                args.append(kwargs.pop(name))
        given = self.signature.bind_partial(*args, **kwargs)
        for name, parameter in parameters.items():
            if name in ceilings and given.arguments.get(name) is None:
                given.arguments[name] = _count_if_left_out(parameter, ceilings[name])
        bound = self.signature.bind(*given.args, **given.kwargs)
        for name, value in bound.arguments.items():
            gathers = parameters[name].kind in (_P.VAR_POSITIONAL, _P.VAR_KEYWORD)
            if parameters[name].kind is _P.VAR_POSITIONAL:
                bound.arguments[name] = tuple(self._checkers[name].check(v, name) for v in value)
            elif not gathers and not (value is None and parameters[name].default is None):
                bound.arguments[name] = self._checkers[name].check(value, name)
        for name, parameter in parameters.items():
            if name not in bound.arguments and field_with_default(parameter):
                bound.arguments[name] = _default_of(parameter)  # or it would get the `Field` itself
        return bound

    def json_schema(self, ceilings: Mapping[str, int]) -> dict[str, Any]:
        if self.schema is not None:
            return dict(self.schema)
        defs: dict[str, Any] = {}
        properties, required, open_ended = {}, [], False
        for name, parameter in self.signature.parameters.items():
            open_ended |= parameter.kind is _P.VAR_KEYWORD
            if parameter.kind not in (_P.VAR_POSITIONAL, _P.VAR_KEYWORD):
                properties[name] = self._checkers[name].schema()
                defs |= properties[name].pop("$defs", {})
                if name in ceilings:
                    properties[name] |= {"minimum": 0, "maximum": ceilings[name]}
                elif parameter.default is _P.empty:
                    required.append(name)
        schema = {"type": "object", "properties": properties, "required": required}
        schema |= {"$defs": defs} if defs else {}
        return schema | {"additionalProperties": open_ended}


class OpKeywords(TypedDict, total=False):
    """The keywords that `tool` and `Op.of` take."""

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
        """Make an op from a function, or from several that are its overloads."""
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
        """The name by which cells call the tool: `orders/by-day` is `orders_by_day`."""
        return python_name(self.name)

    @property
    def signatures(self) -> list[str]:
        """The signature of each overload, such as "add(a: int) -> int"."""
        return [self.python_name + shape.written for shape in self._shapes]

    @property
    def summary(self) -> str:
        """The start of `doc`, on one line."""
        return textwrap.shorten(self.doc.split("\n\n")[0][:1000], 120, placeholder="...")

    def stub(self) -> str:
        """The op as a Python stub for a model to read, preceded by the records that it names."""
        return "\n".join([*records_of(self), render_def(self)])

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "functools.partial[Any]":
        """Return the call, ready to be made, using the longest signature that the arguments fit."""
        function, bound = self._fit(args, kwargs)
        return functools.partial(function, *bound.args, **bound.kwargs)

    def _fit(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Callable[..., Any], inspect.BoundArguments]:
        misfits = []
        for shape in sorted(self._shapes, key=lambda shape: -len(shape.signature.parameters)):
            try:
                bound = shape.bind(args, kwargs, self.ceilings)
            except TypeError as error:
                misfits.append(str(error))
                continue
            for name in self.ceilings.keys() & bound.arguments.keys():
                count, most = bound.arguments[name], self.ceilings[name]
                if not _is_within(count, most):
                    raise ValueError(f"{name} must be from 0 to {most}, not {literal(count):.40}")
            return shape.function, bound
        why = "; ".join(dict.fromkeys(misfits))
        raise TypeError(f"{why:.600}. It takes {' or '.join(self.signatures)}")

    def json_schema(self) -> dict[str, Any]:
        """The JSON schema of the op's arguments, as an object with one property for each."""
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
    parameters = {p.name: p for s in op._shapes for p in s.signature.parameters.values()}
    limits = "; ".join(
        f"{name} is at most {most}"
        + (", and that if left out" if _count_if_left_out(parameters[name], most) == most else "")
        for name, most in op.ceilings.items()
        if parameters[name].default != most  # else the signature says enough
    )
    doc = op.summary if brief else "\n".join(filter(None, [op.doc, limits and f"{limits}."]))
    *overloads, last = op.signatures
    body = "\n" + textwrap.indent(f'"""{doc}"""', "    ") if doc else " ..."
    return "".join(f"def {signature}: ...\n" for signature in overloads) + f"def {last}:{body}"


def arguments_by_name(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Map parameter names to a call's arguments, as they were given and unchecked."""
    for shape in op._shapes:
        with ignoring(TypeError):
            return shape.signature.bind_partial(*args, **kwargs).arguments
    return dict(kwargs)


def _is_within(count: object, most: int) -> bool:
    """Whether a count keeps to its ceiling. Many stores read a negative limit as none."""
    return isinstance(count, int | float) and 0 <= count <= most


def _count_if_left_out(parameter: inspect.Parameter, most: int) -> Any:
    return default if _is_within(default := _default_of(parameter), most) else most


# Marking a function as a tool


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(**keywords: Unpack[OpKeywords]) -> Callable[[F], F]: ...
def tool(function: Any = None, /, **keywords: Unpack[OpKeywords]) -> Any:
    """Mark a function or a method as a tool. It can still be called as before.

    name, doc: used instead of the function's own.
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
    """Whether `@tool` was put on a function, or on one that it wraps."""
    wraps_one = isinstance(function, functools.partial) and is_marked(function.func)
    return wraps_one or isinstance(getattr(function, MARK, None), dict) or bool(marks_of(function))


def marks_of(function: Any) -> dict[str, Any]:
    """The keywords that `@tool` gave to a function, to what it wraps, and to what it overrides.

    They are inherited so that a tag is never lost.
    """
    inherited: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        inherited = marks_of(function.func)
    elif inspect.ismethod(function):
        for base in reversed(type(function.__self__).__mro__):
            inherited |= getattr(vars(base).get(function.__name__), MARK, {})
    own: dict[str, Any] = getattr(function, MARK, {})
    return inherited | own


# Reading a function's signatures


def shapes_of(function: Callable[..., Any]) -> Iterable[Shape]:
    declared: Sequence[Callable[..., Any]] = ()
    with ignoring(AttributeError):
        declared = typing.get_overloads(function)
    if declared and inspect.ismethod(function):
        declared = [variant.__get__(function.__self__) for variant in declared]
    own = _signature(function)
    signatures = [_with_defaults_of(own, _signature(variant)) for variant in declared]
    return [Shape(function, signature) for signature in signatures or [own]]


def _with_defaults_of(own: inspect.Signature, overload: inspect.Signature) -> inspect.Signature:
    """Give an overload's optional parameters the function's own defaults, which are what apply."""
    defaults = {p.name: p.default for p in own.parameters.values() if p.default is not _P.empty}
    parameters = [
        p if p.default is _P.empty else p.replace(default=defaults.get(p.name, p.default))
        for p in overload.parameters.values()
    ]
    return inspect.Signature(
        parameters, return_annotation=overload.return_annotation, __validate_parameters__=False
    )


def innermost(function: Any) -> Any:
    return innermost(function.func) if isinstance(function, functools.partial) else function


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return inspect.Signature([_P("args", _P.VAR_POSITIONAL), _P("kwargs", _P.VAR_KEYWORD)])
    scope = getattr(inspect.unwrap(innermost(function)), "__globals__", {})

    def resolved(annotation: Any) -> Any:
        with ignoring(Exception):  # a name that is only imported for type checkers
            return eval(annotation, scope) if isinstance(annotation, str) else annotation
        return annotation

    fixed = function.keywords if isinstance(function, functools.partial) else {}  # not the model's
    free = [p for p in signature.parameters.values() if p.name not in fixed]
    return inspect.Signature(
        [_with_field_moved(p.replace(annotation=resolved(p.annotation))) for p in free],
        return_annotation=resolved(signature.return_annotation),
        __validate_parameters__=False,  # a required `Field` may follow a default
    )


def _is_field(value: object) -> bool:
    """Whether a value came from pydantic's `Field`. pydantic is too slow to import for this."""
    return type(value).__name__ == "FieldInfo"


def field_with_default(parameter: inspect.Parameter) -> Any:
    info: Any = getattr(parameter.annotation, "__metadata__", [None])[-1]
    return info if _is_field(info) and not info.is_required() else None


def _default_of(parameter: inspect.Parameter) -> Any:
    """A parameter's default, also if a `Field` has it. A factory runs anew each time."""
    info = field_with_default(parameter)
    return info.get_default(call_default_factory=True) if info else parameter.default


def _with_field_moved(parameter: inspect.Parameter) -> inspect.Parameter:
    """Rewrite `n: int = Field(3, gt=0)` as `n: Annotated[int, Field(3, gt=0)] = 3`."""
    if not _is_field(info := parameter.default):
        return parameter
    kind = Any if parameter.annotation is _P.empty else parameter.annotation
    default = _P.empty if info.is_required() else ... if info.default_factory else info.default
    return parameter.replace(annotation=typing.Annotated[kind, info], default=default)
