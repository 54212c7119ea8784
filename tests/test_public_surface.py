"""All that a program may rely on, pinned. A line of a snapshot may be added, but never lost."""

import inspect
import typing

import attrs
import pytest
import typer
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from addenda.frontends._cli import make_app
from addenda.frontends._paperclip._flags import command as paperclip_command
from docs.generate import public_modules


class Text(SingleFileSnapshotExtension):
    _write_mode = WriteMode.TEXT
    file_extension = "txt"


def public_objects():
    """Each once, under the first name that gives it."""
    found = {}
    for module in public_modules():
        for name in getattr(module, "__all__", ()):
            found.setdefault(id(thing := getattr(module, name)), (module, name, thing))
    return list(found.values())


def parameters(function):
    def shown(parameter):
        default = parameter.default
        if isinstance(default, attrs.Factory) or default is attrs.NOTHING or callable(default):
            default = default if default is parameter.empty else ...
        return parameter.replace(annotation=parameter.empty, default=default)

    given = inspect.signature(function).parameters.values()
    signature = inspect.Signature([shown(p) for p in given if p.name != "self"])
    return str(signature).replace("Ellipsis", "...")


def members(kind):
    own = (base for base in kind.__mro__ if base.__module__.startswith("addenda"))
    fields = attrs.fields_dict(kind) if attrs.has(kind) else ()
    found = {name: member for base in own for name, member in vars(base).items()}
    return {n: m for n, m in sorted(found.items()) if not n.startswith("_") and n not in fields}


def describe(name, thing):
    if typing.get_origin(thing):
        choices = (getattr(each, "__name__", repr(each)) for each in typing.get_args(thing))
        yield from (f"{name} | {choice}" for choice in choices)
    elif typing.is_typeddict(thing):
        yield from (f"{name}[{key!r}]" for key in sorted(thing.__annotations__))
    elif inspect.isclass(thing):
        bases = [b.__name__ for b in thing.__bases__ if b not in (object, typing.Generic)]
        made = "__init__" in vars(thing) and not getattr(thing, "_is_protocol", False)
        yield f"class {name}{parameters(thing) if made else ''} {' '.join(bases)}".rstrip()
        for member in members(thing):
            yield from describe(f"{name}.{member}", getattr(thing, member))
    elif inspect.isroutine(thing) and callable(thing):
        yield f"{'async ' * inspect.iscoroutinefunction(thing)}def {name}{parameters(thing)}"
    else:
        yield name


def commands(command, words):
    for parameter in command.params:
        yield " ".join([words, *parameter.opts, *parameter.secondary_opts])
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield f"{words} {name}"
        yield from commands(inner, f"{words} {name}")


def test_python(snapshot):
    lines = [f"{m.__name__}.{name}" for m in public_modules() for name in getattr(m, "__all__", ())]
    for module, name, thing in public_objects():
        lines += describe(f"{module.__name__}.{name}", thing)
    assert "\n".join(lines) + "\n" == snapshot(extension_class=Text)


def test_command_line(snapshot):
    lines = [
        *commands(typer.main.get_command(make_app()), "addenda"),
        *commands(paperclip_command(), "addenda --mode json --print"),
    ]
    assert "\n".join(lines) + "\n" == snapshot(extension_class=Text)


def test_what_is_public_has_a_docstring():
    documented = (t for _, _, t in public_objects() if inspect.isclass(t) or inspect.isfunction(t))
    assert [thing.__name__ for thing in documented if not thing.__doc__] == []


@pytest.mark.parametrize("module", public_modules(), ids=lambda module: module.__name__)
def test_a_module_without_an_underscore_says_what_it_promises(module):
    assert hasattr(module, "__all__")
