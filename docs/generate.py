"""Writes the two reference pages that come from the code. Run it with `make docs`."""

import ast
import importlib
import inspect
import pkgutil
import re
import textwrap
import typing
from collections import Counter
from pathlib import Path

import attrs
import typer

import addenda
from addenda.frontends._cli import make_app
from addenda.frontends._config.settings import SETTING_TYPES

REFERENCE = Path(__file__).with_name("reference")
NOTICE = "<!-- Written by `make docs`. To change it, change the code. -->"

ABOUT_COMMANDS = """\
# Commands

Every command, with an example and its flags. `addenda COMMAND --help` prints those of one command.
The [shared flags](#shared-flags) and the [settings](#settings) are explained once, at the end.

`ID` is a session's id, or `last`. The commands that only read a session also take a journal's path.
Every command that uses sessions takes `--store` and `--owner`."""

ABOUT_SETTINGS = """\
## Settings

Each of these can also be [a variable or a line of `config.toml`](cli.md#settings). A switch has an
opposite, such as `--no-allow-net`. Defaults are in parentheses."""

ABOUT_NAMES = """\
# Python names

Every public name, with its arguments or fields in parentheses. Any other is private, and may
change, except for the adapters' [`LiveState`](../guides/frameworks.md),
[`endpoint` and `Run`](../guides/ag-ui.md).
[The library](library.md) explains how they fit together.

An argument's or a field's type is shown where it is one of these names, or a choice of words.
`help(NAME)` gives the other types, and the whole documentation."""

FUNCTION = ast.FunctionDef | ast.AsyncFunctionDef
SHARED_BY = 3  # A flag that so many commands have is explained once.
IN_THE_OPENING = ("--store", "--owner", "`ID`: A session's id")  # entries that it explains
LONGEST_UNION = 20

# A module's names by heading. Those that are not listed go under the heading that has none, or
# else come first.
HEADINGS = {
    "addenda.events": {
        "Events for a listener": "TextStreamed OutputStreamed Waiting ChildEvent RequestSent "
        "SideRequestSent ReplyReceived Completed RequestFailed CellStarted CellEnded ToolStarted "
        "ToolEnded TurnEnded",
        "The journal's own records": "",
        "Types that go with events": "Event Place Miss FileChange",
    },
    "addenda.lab": {
        "Reading sessions": "load History Record steps Step differences Difference blame Edit "
        "verify Verdict inspector_page replay Replayed import_session open_store SessionStore "
        "Summary",
        "Cache experiments": "compare Comparison Row Conditions BreakEven Rules tune measure "
        "Measurement Trial Use Bill probe Answer with_strategy StepView as_csv",
        "Audits": "audit Audit Finding first_break Break Recorder",
        "Batches": "read_tasks Task run_batch BatchReport TaskResult",
    },
}


def commands_page():
    found = dict(leaf_commands(typer.main.get_command(make_app()), "addenda"))
    settings = [entry(flag) for flag in found["addenda run"].params if flag.name in SETTING_TYPES]
    flags = (flag for command in found.values() for flag in visible(command))
    uses = Counter(map(entry, filter(is_option, flags)))
    shared = [line for line, count in uses.items() if count >= SHARED_BY and line not in settings]
    sections = [command_section(*each, {*shared, *settings}) for each in found.items()]
    ending = ["## Shared flags", "\n".join(shared), ABOUT_SETTINGS, "\n".join(settings)]
    return page(ABOUT_COMMANDS, *sections, *ending)


def leaf_commands(command, words):
    if not hasattr(command, "commands"):
        yield words, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from leaf_commands(inner, f"{words} {name}")


def command_section(words, command, explained):
    """The entries in `explained` stand at the end of the page, so here they are only named."""
    example = command.epilog.partition("Example: ")[2]
    takes_all = set(SETTING_TYPES) <= {flag.name for flag in command.params}
    flags = [flag for flag in visible(command) if not (takes_all and flag.name in SETTING_TYPES)]
    flags = [flag for flag in flags if not any(each in entry(flag) for each in IN_THE_OPENING)]
    own = [entry(f) for f in flags if entry(f) not in explained]
    others = [f"`{max(f.opts, key=len)}`" for f in flags if entry(f) not in own]
    others += ["the [settings](#settings)"] * takes_all
    parts = [f"## {words}", inspect.cleandoc(command.help), f"```sh\n{example}\n```"]
    parts += ["\n".join(own), f"It also takes {listed(others)}." if others else ""]
    return "\n\n".join(filter(None, parts))


def listed(items):
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def visible(command):
    return [flag for flag in command.params if not getattr(flag, "hidden", False)]


def is_option(parameter):
    return parameter.param_type_name == "option"


def entry(parameter):
    text, _ = parameter.get_help_record(typer.Context(typer.core.TyperCommand("addenda")))
    usage = text.partition(" / ")[0].replace("<int range>", "<int>")
    if not is_option(parameter):
        usage = usage.partition(" ")[0].upper().replace(".JSONL", ".jsonl")
    meaning = parameter.help or ""
    if type(parameter.default) in (str, int, float) and parameter.default != "":
        meaning += f" Default: `{parameter.default}`."
    return f"- `{usage}`: {meaning.strip()}"


def names_page():
    """A name that several modules offer is described under the first."""
    modules = [module for module in public_modules() if module.__all__]
    public = {name for module in modules for name in module.__all__}
    parts, described = [], {}
    for module in modules:
        parts += [f"## {module.__name__}", summary(inspect.getdoc(module))]
        repeated = []
        for heading, names in by_heading(module).items():
            items = []
            for name in names:
                thing = getattr(module, name)
                if described.setdefault(id(thing), module) is module:
                    items.append(item(name, thing, public))
                else:
                    repeated.append(f"`{name}`")
            parts += [heading and f"### {heading}", "\n".join(items)]
        if repeated:
            parts.append(f"Also here, and described above: {', '.join(repeated)}.")
    return page(ABOUT_NAMES, *filter(None, parts)).replace(" | None=None", "=None")


def by_heading(module):
    groups = {title: names.split() for title, names in HEADINGS.get(module.__name__, {}).items()}
    rest = [name for name in module.__all__ if not any(name in its for its in groups.values())]
    spare = next((title for title, names in groups.items() if not names), "")
    return {"": []} | groups | {spare: rest}


def public_modules():
    names = (found.name for found in pkgutil.walk_packages(addenda.__path__, "addenda."))
    # An adapter imports its framework, which takes seconds. Their guide describes them.
    names = (name for name in names if "._" not in name and ".adapters." not in name)
    return [addenda, *map(importlib.import_module, names)]


def item(name, thing, public):
    """The name's item in a list. Only the types that are in `public` are shown."""
    if origin := typing.get_origin(thing):
        choices = [getattr(each, "__name__", repr(each)) for each in typing.get_args(thing)]
        if len(choices) > LONGEST_UNION:
            return f"- **`{name}`**: any of the {len(choices)} above."
        kind = "Literal" if origin is typing.Literal else "Union"
        return f"- **`{name}`**` = {kind}[{', '.join(choices)}]`"
    if inspect.isclass(thing):
        return class_item(thing, public)
    if inspect.isfunction(thing):
        return function_item(definition(thing), public, bold=True)
    return f"- **`{name}`**: a `{type(thing).__name__}`."


def definition(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def class_item(kind, public):
    node = definition(kind)
    functions = (each for each in node.body if isinstance(each, FUNCTION))
    methods = {method.name: method for method in functions}
    takes = ", ".join(fields(kind, node, public))
    if "__init__" in methods:
        takes = arguments(methods["__init__"], public)
    made_by = takes and f"`({takes})`"
    bases = ", ".join(f"`{ast.unparse(base)}`" for base in node.bases)
    bases = bases and f" (based on {bases})"
    lines = [f"- **`{node.name}`**{made_by}{bases}: {summary(ast.get_docstring(node))}"]
    for name, method in methods.items():
        if not name.startswith("_") and not (name[0] == "a" and name[1:] in methods):
            twin = f" Async: `a{name}`." if f"a{name}" in methods else ""
            lines.append(f"  {function_item(method, public)}{twin}")
    return "\n".join(lines)


def fields(kind, node, public):
    for member in node.body:
        if isinstance(member, ast.AnnAssign) and not member.target.id.startswith("_"):
            yield member.target.id + type_of(member.annotation, public) + default(kind, member)


def type_of(annotation, public):
    text = ast.unparse(annotation) if annotation else ""
    if text.startswith("Annotated["):
        return type_of(annotation.slice.elts[0], public)
    is_shown = {*public, "Literal"} & set(re.findall(r"\w+", text))
    return ": " + text.strip("'") if is_shown else ""


def default(kind, member):
    if not isinstance(member.value, ast.Call):
        return f"={ast.unparse(member.value)}" if member.value else ""
    field = attrs.fields_dict(kind).get(member.target.id) if attrs.has(kind) else None
    return "" if field and field.default is attrs.NOTHING else "=..."


def arguments(node, public):
    for each in ast.walk(node.args):
        if isinstance(each, ast.arg) and not type_of(each.annotation, public):
            each.annotation = None
    return re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(node.args))


def function_item(node, public, bold=False):
    marks = {ast.unparse(mark) for mark in node.decorator_list}
    if "property" in marks:
        rest = type_of(node.returns, public)
    else:
        returns = ast.unparse(node.returns).strip("'") if node.returns else "None"
        rest = f"({arguments(node, public)})" + f" -> {returns}" * (returns != "None")
    before = "async " * isinstance(node, ast.AsyncFunctionDef)
    before += "classmethod " * ("classmethod" in marks)
    name = f"**`{node.name}`**`" if bold else f"`{node.name}"
    meaning = summary(ast.get_docstring(node))
    return f"- {before}{name}{rest}`{meaning and ': '}{meaning}"


def summary(docstring):
    """The first sentence."""
    return re.split(r"(?<=\.) (?=[A-Z`])", (docstring or "").partition("\n")[0])[0]


def page(*parts):
    return "\n\n".join([*parts, NOTICE]) + "\n"


PAGES = {REFERENCE / "commands.md": commands_page, REFERENCE / "python.md": names_page}

if __name__ == "__main__":
    for path, make in PAGES.items():
        path.write_text(make())
