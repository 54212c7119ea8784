"""The table of tools, and how it is listed for a model or handed to a sandbox.

The table is ordered by name, never by the order in which the ops were found. The listing for the
model stays within a fixed budget, however many tools there are.
"""

import asyncio
import difflib
import functools
import inspect
import json
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from attrs import frozen

from addenda._util.aio import awaited, background_loop, in_thread
from addenda._util.wording import clipped
from addenda.context._data._plain import to_plain
from addenda.context._messages import sendable
from addenda.errors import ConfigError
from addenda.renderers._dialects._statements import fenced
from addenda.renderers._values import DEFAULT_CHARS, cut_text, render_value
from addenda.tools._op import MARK, Op, is_marked, records_of, render_def
from addenda.tools._types import name_of, python_name, render_signature

Function = Callable[..., Any]

_EVIDENT = {"type", "minimum", "maximum"}  # a signature already says as much
BUDGET_CHARS = 7000  # of the prompt's list of tools: about 2,000 tokens
_MOST_ANNOUNCED, _ANNOUNCED_CHARS = 30, 250
_RESTATED_CHARS = 3000


@frozen(kw_only=True)
class Outcome:
    """What `dispatch` returns: a `result` if the call was `ok`, else an `error`."""

    ok: bool
    result: str | None = None  # as a model reads it
    error: str | None = None


class OpTable:
    """Tools by name, from functions, `Op`s, other tables, and modules or objects with `@tool`s."""

    def __init__(self, sources: Iterable[object] = ()) -> None:
        ops: dict[str, Op] = {}
        for op in _ops_in(sources):
            if (name := op.python_name) in ops:
                raise ConfigError(f"the tools {ops[name].name!r} and {op.name!r} are both {name}()")
            ops[name] = op
        self._ops = dict(sorted(ops.items()))

    def __iter__(self) -> Iterator[Op]:
        return iter(self._ops.values())

    def __len__(self) -> int:
        return len(self._ops)

    def __contains__(self, name: str) -> bool:
        return _key(name) in self._ops

    def __getitem__(self, name: str) -> Op:
        """Look up an op by its own name or its Python name."""
        if name not in self:
            near = difflib.get_close_matches(str(name)[:80], self._ops, 3)
            hint = f"; did you mean {' or '.join(near)}?" if near else ""
            raise LookupError(f"there is no tool named {name!r:.80}{hint}")
        return self._ops[_key(name)]

    def safe_reads(self) -> "OpTable":
        """A table of only the ops that read, take no host path, and are not unbounded."""
        return OpTable(
            op for op in self if op.tag == "read" and not op.host_path and not op.unbounded
        )

    def schemas(
        self, *, only: Iterable[str] | None = None, exclude: Iterable[str] = ()
    ) -> list[dict[str, Any]]:
        """Each op's name, description and JSON schema, for any provider's tool calling."""
        wanted = self._named(self._ops if only is None else only) - self._named(exclude)
        return [
            {"name": name, "description": op.doc, "input_schema": op.json_schema()}
            for name, op in self._ops.items()
            if name in wanted
        ]

    def doc(self, name: str) -> str:
        """A tool's signatures and its whole documentation."""
        op = self[name]
        schema = op.json_schema()
        flat = all(p.keys() <= _EVIDENT for p in schema.get("properties", {"": {"": ""}}).values())
        return op.stub() if flat else f"{op.stub()}\n# arguments: {json.dumps(schema)}"

    def apropos(self, text: str, *, limit: int = 20) -> dict[str, str]:
        """The tools whose name or documentation has these words, best first, with summaries."""
        words = re.findall(r"[^\W_]+", text.lower())

        def score(op: Op) -> int:
            return sum(3 * (w in op.python_name.lower()) + (w in op.doc.lower()) for w in words)

        found = sorted((op for op in self if score(op) or not words), key=score, reverse=True)
        return {" | ".join(op.signatures): op.summary for op in found[:limit]}

    def reference(self) -> str:
        """A Markdown table of the ops."""
        rows = [("Tool", "Tag", "What it does"), ("---",) * 3]
        rows += [
            (" ".join(f"`{s}`" for s in op.signatures), op.tag, " ".join(op.doc.split()))
            for op in self
        ]
        return "\n".join(
            "| " + " | ".join(c.replace("|", r"\|") for c in row) + " |" for row in rows
        )

    def dispatch(
        self, name: str, arguments: object = None, *, limit: int = DEFAULT_CHARS
    ) -> Outcome:
        """Call an op with a JSON object, or its text. This never raises, and asks no permission."""
        try:
            result = self._bind(name, arguments)()
            if inspect.isawaitable(result):
                result = asyncio.run_coroutine_threadsafe(
                    awaited(result), background_loop()
                ).result()
            return _success(result, limit)
        except (Exception, SystemExit) as error:
            return _failure(error, limit)

    async def adispatch(
        self, name: str, arguments: object = None, *, limit: int = DEFAULT_CHARS
    ) -> Outcome:
        """Call an op as `dispatch` does, without holding up the event loop."""
        try:
            # Checking may import pydantic, which would hold up the event loop.
            call = await in_thread(lambda: self._bind(name, arguments))
            return _success(await invoke(call), limit)
        except (Exception, SystemExit) as error:
            return _failure(error, limit)

    def _bind(self, name: str, arguments: object) -> Callable[[], Any]:
        op = self[name]
        if arguments is None or (isinstance(arguments, str | bytes) and not arguments.strip()):
            arguments = {}
        given = json.loads(arguments) if isinstance(arguments, str | bytes) else arguments
        if not isinstance(given, Mapping):
            raise TypeError(f"the input must be a JSON object, not {type(given).__name__}")
        return op.bind((), given)

    def _named(self, names: Iterable[str]) -> set[str]:
        return {self[name].python_name for name in ([names] if isinstance(names, str) else names)}


async def invoke(call: Callable[[], Any]) -> Any:
    """Make a call and await its result.

    A sync function runs in a thread, so that it cannot hold up the event loop.
    """
    result = call() if inspect.iscoroutinefunction(call) else await in_thread(call)
    return await awaited(result)


def _success(result: object, limit: int) -> Outcome:
    return Outcome(ok=True, result=render_value(to_plain(result, "the result"), limit)[:limit])


def _failure(error: BaseException, limit: int) -> Outcome:
    return Outcome(ok=False, error=cut_text(f"{type(error).__name__}: {error}", limit)[:limit])


def _key(name: str) -> str:
    try:
        return python_name(name)
    except (ConfigError, TypeError):
        return ""


def _ops_in(source: Any) -> Iterator[Op]:
    if isinstance(source, Op):
        yield source
    elif isinstance(source, Mapping):
        yield from (Op.of(function, name=name) for name, function in source.items())
    elif (
        inspect.isroutine(source)
        or isinstance(source, functools.partial)
        or hasattr(source, "__wrapped__")
    ):
        yield Op.of(source)
    elif marked := _marked_names(source):
        if inspect.isclass(source):
            raise ConfigError(f"pass an instance of {source.__name__} as a tool, not the class")
        yield from (Op.of(getattr(source, name)) for name in marked)
    elif isinstance(source, Iterable) and not isinstance(source, str | bytes):
        for item in source:
            yield from _ops_in(item)
    else:
        raise ConfigError(f"{source!r:.80} is not a function with a name, and has no @tool in it")


def _marked_names(owner: object) -> list[str]:
    """The names of an object's members that `tool` has marked. No property is run to find them."""
    classes = inspect.getmro(owner if inspect.isclass(owner) else type(owner))
    holders = [owner, *(kind for kind in classes if kind.__module__ != "builtins")]
    members = (item for holder in holders for item in getattr(holder, "__dict__", {}).items())
    return sorted({name for name, member in members if _is_marked(member)})


def _is_marked(member: object) -> bool:
    function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    return inspect.getattr_static(function, MARK, None) is not None


# Listing the tools for the model


def render_tools(table: OpTable, first: Container[str]) -> str:
    """Write the prompt's list of tools: whole stubs if they fit, else as many brief ones as fit.

    The tools in `first` come first, and their stubs stay whole.
    """
    ops = sorted(table, key=lambda op: op.python_name not in first)
    lines = dict.fromkeys(line for op in ops for line in (*records_of(op), render_def(op)))
    text, more = "\n".join(lines), ""
    if len(text) >= BUDGET_CHARS:
        stubs, room = [], BUDGET_CHARS
        for op in ops:
            if len(stub := render_def(op, brief=op.python_name not in first)) < room:
                stubs.append(stub)
                room -= len(stub) + 1
        text = "\n".join(stubs)
        more = f"\n{len(ops) - len(stubs)} more tools exist; use apropos() and doc()."
    return f"# Tools\n{fenced(text)}{more}" if text else ""


def signatures(table: OpTable) -> dict[str, str]:
    return {op.python_name: " | ".join(op.signatures)[:300] for op in table}


def announcements(table: OpTable, frozen: Mapping[str, str], listing: str) -> dict[str, str | None]:
    """`session["tools"]`: how the tools differ from those that the prompt was frozen with.

    `frozen` has their signatures, and `listing` is the text in which the prompt shows them.
    """
    now, changed = signatures(table), dict[str, str | None]()
    for name, signature in now.items():
        if _is_misdescribed(table[name], listing):
            changed[name] = cut_text(table[name].stub(), _RESTATED_CHARS)
        elif frozen.get(name) != signature:
            changed[name] = _announced(signature, table[name])
    changed |= dict.fromkeys(name for name in frozen if name not in now)
    if (more := len(changed) - _MOST_ANNOUNCED) > 0:
        changed = dict(list(changed.items())[:_MOST_ANNOUNCED]) | {
            "...": f"{more} more; see apropos()"
        }
    return changed


def _is_misdescribed(op: Op, listing: str) -> bool:
    """Whether `listing` has this very signature, with a docstring or a record that is outdated."""

    def has(text: str) -> bool:
        return f"\n{sendable(text)}\n" in listing

    if f"\ndef {op.signatures[-1]}:" not in listing:
        return False
    if not has(render_def(op)) and not has(render_def(op, brief=True)):
        return True
    # A listing that had no room shows no record at all, and then none can be outdated.
    shown = (line for line in records_of(op) if _defines(listing, line))
    return not all(map(has, shown))


def _defines(listing: str, record: str) -> bool:
    """Whether `listing` has a record of the same name."""
    return f"\n{record.partition(' = ')[0]} = " in listing


def _announced(signature: str, op: Op) -> str:
    hint = "doc() gives the types' fields." if records_of(op) else ""
    about = clipped(" ".join(op.doc.split("\n\n")[0].split()), _ANNOUNCED_CHARS)
    return f"{signature}: {about} {hint}".rstrip().removesuffix(":")


# Tools for a sandbox without an agent


def callables_and_docs(
    tools: Iterable[Function] | Mapping[str, Function], call_if_allowed: Function
) -> tuple[dict[str, Function], dict[str, str]]:
    """What a cell calls for each tool, and what `help` shows of it, by its name in Python.

    This is for a sandbox that has no agent. A function that is marked with `@tool` becomes an op,
    so its name, ceilings and types apply. If it needs permission, its op and its arguments go to
    `call_if_allowed`. Any other function is called as it is.
    """
    if not isinstance(tools, Iterable):
        raise ConfigError("tools must be a list of functions")
    callables: dict[str, Function] = {}
    docs: dict[str, str] = {}
    named = tools.items() if isinstance(tools, Mapping) else ((None, each) for each in tools)
    call: Function
    for given_name, function in named:
        if is_marked(function):
            op = Op.of(function, name=given_name) if given_name else Op.of(function)
            call = functools.partial(_checked_call if op.tag == "read" else call_if_allowed, op)
            name, doc = op.python_name, op.stub()
        else:
            name, call = python_name(given_name or name_of(function)), function
            doc = f"{name}{_signature_of(function)}\n{inspect.getdoc(function) or ''}"
        if name in callables:
            raise ConfigError(f"two tools are both named {name}")
        callables[name], docs[name] = call, doc
    return callables, docs


def _checked_call(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    return op.bind(args, kwargs)()


def _signature_of(function: Function) -> str:
    try:
        return render_signature(inspect.signature(function))
    except (TypeError, ValueError):
        return "(...)"
