"""The op table. Its order is that of the names, never that in which ops were found."""

import asyncio
import difflib
import functools
import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from attrs import frozen

from addenda._util.aio import awaited, background_loop, in_thread
from addenda.context._api import to_plain
from addenda.errors import ConfigError
from addenda.renderers._api import DEFAULT_CHARS, cut_text, render_value
from addenda.tools._names import python_name
from addenda.tools._op import MARK, Op

_EVIDENT = {"type", "minimum", "maximum"}  # a signature already says as much


@frozen(kw_only=True)
class Outcome:
    """What `dispatch` gives: a `result` if it is `ok`, else an `error`."""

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
        """By its own name or its Python name."""
        if name not in self:
            near = difflib.get_close_matches(str(name)[:80], self._ops, 3)
            hint = f"; did you mean {' or '.join(near)}?" if near else ""
            raise LookupError(f"there is no tool named {name!r:.80}{hint}")
        return self._ops[_key(name)]

    def safe_reads(self) -> "OpTable":
        """Without writes, ops that take a host path, and unbounded reads."""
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
        """`dispatch` for asyncio."""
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
    """A sync function gets a thread, so that it cannot hold up the event loop."""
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
    elif marked := [name for name in dir(source) if _is_marked(source, name)]:
        if inspect.isclass(source):
            raise ConfigError(f"pass an instance of {source.__name__} as a tool, not the class")
        yield from (Op.of(getattr(source, name)) for name in marked)
    elif isinstance(source, Iterable) and not isinstance(source, str | bytes):
        for item in source:
            yield from _ops_in(item)
    else:
        raise ConfigError(f"{source!r:.80} is not a function with a name, and has no @tool in it")


def _is_marked(owner: object, name: str) -> bool:
    """Looked up statically, so that no property runs."""
    found = (inspect.getattr_static(o, name, None) for o in (owner, *type(owner).__mro__))
    members = (m.__func__ if isinstance(m, staticmethod | classmethod) else m for m in found)
    return any(inspect.getattr_static(member, MARK, None) is not None for member in members)
