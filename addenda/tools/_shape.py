"""A shape: one signature of an op, which checks a call's arguments."""

import functools
import inspect
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from attrs import field, frozen

from addenda._util.log import ignoring
from addenda.tools._types import Checker

_P = inspect.Parameter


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
        for name, parameter in parameters.items():
            info: Any = getattr(parameter.annotation, "__metadata__", [None])[-1]
            if name not in bound.arguments and _is_field(info) and not info.is_required():
                # Or the function would get the `Field` itself. A factory runs anew for each call.
                bound.arguments[name] = info.get_default(call_default_factory=True)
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


def shapes_of(function: Callable[..., Any]) -> Iterable[Shape]:
    declared: Sequence[Callable[..., Any]] = ()
    with ignoring(AttributeError):
        declared = typing.get_overloads(function)
    if declared and inspect.ismethod(function):
        declared = [variant.__get__(function.__self__) for variant in declared]
    return [Shape(function, _signature(variant)) for variant in declared or [function]]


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
    """Whether it is what pydantic's `Field` gives. pydantic is too slow to import for this."""
    return type(value).__name__ == "FieldInfo"


def _with_field_moved(parameter: inspect.Parameter) -> inspect.Parameter:
    """`n: int = Field(3, gt=0)` as `n: Annotated[int, Field(3, gt=0)] = 3`."""
    if not _is_field(info := parameter.default):
        return parameter
    kind = Any if parameter.annotation is _P.empty else parameter.annotation
    default = _P.empty if info.is_required() else ... if info.default_factory else info.default
    return parameter.replace(annotation=typing.Annotated[kind, info], default=default)
