"""Writes the two reference pages that come from the code. Run it with `make docs`."""

import ast
import importlib
import inspect
import pkgutil
import subprocess
import sys
import textwrap
import typing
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

Every command, with its flags. `addenda COMMAND --help` prints those of one command.
The [settings](#settings) that several commands share are listed once, at the end."""

ABOUT_SETTINGS = """\
## Settings

Each of these can also be [a variable or a line of `config.toml`](cli.md#settings)."""

ABOUT_NAMES = """\
# Python names

Every public name, with its signature. A name that is not here is private, and may change.
[The library](library.md) explains how they fit together. The modules of `addenda.adapters` also
have public names that its guide describes: [`LiveState`](../guides/frameworks.md), and
[`endpoint` and `Run`](../guides/ag-ui.md)."""

# What is said before a name's definition.
NOTES = {
    "Agent": """\
Five methods of `Agent` are coroutines with no blocking twin: `fold`, `run_cell`, `complete`,
`call_tool` and `request_permission`. They do nothing unless they are awaited.""",
}

# Each of the lab's entry points, followed by the types that it gives or takes.
LAB = (
    "load History Record",
    "steps Step",
    "differences Difference",
    "blame Edit",
    "verify Verdict",
    "inspector_page",
    "replay Replayed",
    "import_session",
    "open_store SessionStore Summary",
    "compare Comparison Row Conditions BreakEven Rules",
    "tune",
    "measure Measurement Trial Use Bill",
    "probe Answer",
    "with_strategy StepView",
    "audit Audit Finding",
    "first_break Break",
    "Recorder",
    "read_tasks Task",
    "run_batch BatchReport TaskResult",
)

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
    "addenda.lab": {f"`{names.split()[0]}`": names for names in LAB},
}


def commands_page():
    found = dict(leaf_commands(typer.main.get_command(make_app()), "addenda"))
    sections = [command_section(words, command) for words, command in found.items()]
    settings = [flag for flag in found["addenda run"].params if flag.name in SETTING_TYPES]
    return page(ABOUT_COMMANDS, *sections, ABOUT_SETTINGS, table(settings))


def leaf_commands(command, words):
    if not hasattr(command, "commands"):
        yield words, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from leaf_commands(inner, f"{words} {name}")


def command_section(words, command):
    example = command.epilog.partition("Example: ")[2]
    parts = [f"## {words}", inspect.cleandoc(command.help), f"```sh\n{example}\n```"]
    takes_all = set(SETTING_TYPES) <= {flag.name for flag in command.params}
    own = [flag for flag in command.params if not (takes_all and flag.name in SETTING_TYPES)]
    if shown := [flag for flag in own if not getattr(flag, "hidden", False)]:
        parts.append(table(shown))
    if takes_all:
        parts.append("It also takes the [settings](#settings).")
    return "\n\n".join(parts)


def table(parameters):
    rows = [f"| `{usage(each)}` | {meaning(each)} |" for each in parameters]
    return "\n".join(["| | Meaning |", "|---|---|", *rows])


def usage(parameter):
    """As `--help` has it."""
    text, _ = parameter.get_help_record(typer.Context(typer.core.TyperCommand("addenda")))
    return text.replace("|", r"\|")


def meaning(parameter):
    text = (parameter.help or "").replace("|", r"\|")
    if type(parameter.default) in (str, int, float) and parameter.default != "":
        text += f" Default: `{parameter.default}`."
    return text.strip()


def names_page():
    """A name that several modules offer is described under the first."""
    sections, described = [], {}
    for module in public_modules():
        if not module.__all__:
            continue
        parts = [f"## {module.__name__}", inspect.getdoc(module).partition("\n\n")[0]]
        repeated = []
        for heading, names in by_heading(module).items():
            parts += [f"### {heading}"] if heading else []
            for name in names:
                thing = getattr(module, name)
                if described.setdefault(id(thing), module) is module:
                    parts += [NOTES[name]] if name in NOTES else []
                    parts.append(f"```py\n{stub(name, thing)}\n```")
                else:
                    repeated.append(f"`{name}`")
        if repeated:
            parts.append(f"Also here, and described above: {', '.join(repeated)}.")
        sections.append("\n\n".join(parts))
    return formatted(page(ABOUT_NAMES, *sections))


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


def stub(name, thing):
    """The definition as the source has it, without bodies and private members."""
    if typing.get_origin(thing):
        choices = (getattr(each, "__name__", repr(each)) for each in typing.get_args(thing))
        origin = typing.get_origin(thing)
        kind = "Literal" if origin is typing.Literal else "Union"
        return f"{name} = {kind}[{', '.join(choices)}]"
    if inspect.isclass(thing):
        return class_stub(thing)
    if inspect.isfunction(thing):
        return function_stub(definition(thing))
    return f"{name}: {type(thing).__name__}"


def definition(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def class_stub(kind):
    node = definition(kind)
    bases = ", ".join(ast.unparse(base) for base in node.bases)
    members = [quoted(node), *fields(kind, node)]
    for member in node.body:
        is_method = isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef)
        if is_method and (member.name == "__init__" or not member.name.startswith("_")):
            members.append(function_stub(member))
    heading = f"class {node.name}({bases}):" if bases else f"class {node.name}:"
    return "\n".join([heading, *(textwrap.indent(member, "    ") for member in members)])


def fields(kind, node):
    for member in node.body:
        if isinstance(member, ast.AnnAssign) and not member.target.id.startswith("_"):
            annotation = member.annotation
            if ast.unparse(annotation).startswith("Annotated["):
                annotation = annotation.slice.elts[0]
            field = f"{member.target.id}: {ast.unparse(annotation)}"
            yield field + default(kind, member)


def default(kind, member):
    if not isinstance(member.value, ast.Call):
        return f" = {ast.unparse(member.value)}" if member.value else ""
    field = attrs.fields_dict(kind).get(member.target.id) if attrs.has(kind) else None
    return "" if field and field.default is attrs.NOTHING else " = ..."


def function_stub(node):
    marks = [f"@{ast.unparse(mark)}" for mark in node.decorator_list if isinstance(mark, ast.Name)]
    keyword = "async def" if isinstance(node, ast.AsyncFunctionDef) else "def"
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    heading = f"{keyword} {node.name}({ast.unparse(node.args)}){returns}:"
    if not ast.get_docstring(node):
        return "\n".join([*marks, f"{heading} ..."])
    return "\n".join([*marks, heading, textwrap.indent(quoted(node), "    ")])


def quoted(node):
    text = ast.get_docstring(node)
    return f'"""{text}\n"""' if "\n" in text else f'"""{text}"""'


def formatted(markdown):
    """The page, with its code laid out by ruff."""
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", REFERENCE / "python.md"]
    return subprocess.check_output(command, input=markdown, encoding="utf-8")


def page(*parts):
    return "\n\n".join([*parts, NOTICE]) + "\n"


PAGES = {REFERENCE / "commands.md": commands_page, REFERENCE / "python.md": names_page}

if __name__ == "__main__":
    for path, make in PAGES.items():
        path.write_text(make())
