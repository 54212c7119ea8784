"""Servers that hold a request to its vendor's SDK types and documented rules, and keep a cache.

They share no code with the product. A token is four characters of a request's JSON.
"""

import functools
import hashlib
import json
import re
import types
import typing
from collections.abc import Iterable

import typing_extensions
from attrs import frozen

from tests.servers import Response, Server, failure

MARKERS = ("cache_control", "prompt_cache_breakpoint")
OUTPUT_TOKENS = 50


class Refused(Exception):
    pass


def need(condition, rule):
    if not condition:
        raise Refused(rule)


@functools.cache
def _fields(kind):
    hints = typing_extensions.get_type_hints(kind, include_extras=True)
    required = {n for n, h in hints.items() if typing.get_origin(h) is typing_extensions.Required}
    return typing_extensions.get_type_hints(kind), required


def mismatch(value, kind, at="body"):
    """Where `value` departs from an SDK's type, or None."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        found = []
        for choice in inner:
            if not (why := mismatch(value, choice, at)):
                return None
            found.append(why)
        return max(found, key=lambda why: ("unknown field" in why, len(why)))
    if origin is typing.Literal:
        fits = any(type(value) is type(choice) and value == choice for choice in inner)
    elif typing_extensions.is_typeddict(kind) and (fits := isinstance(value, dict)):
        fields, required = _fields(kind)
        for tag in {"type", "role"} & fields.keys() & value.keys():
            if mismatch(value[tag], fields[tag]):
                return f"{at}: wrong {tag}"
        if missing := required - value.keys():
            return f"{at}: missing {min(missing)}"
        if unknown := value.keys() - fields.keys():
            return f"{at}: unknown field {min(unknown)}"
        return _first(mismatch(item, fields[n], f"{at}.{n}") for n, item in value.items())
    elif typing_extensions.is_typeddict(kind):
        fits = False
    elif origin is dict:
        fits = isinstance(value, dict)
    elif origin and issubclass(origin, Iterable):
        if fits := isinstance(value, list):
            return _first(_item_mismatch(json.dumps(item), inner[0], at) for item in value)
    else:
        fits = kind is object or type(value) is kind or (kind, type(value)) == (float, int)
    return None if fits else f"{at}: wrong value"


@functools.cache
def _item_mismatch(text, kind, at):  # each message comes again in every later request
    return mismatch(json.loads(text), kind, f"{at}[]")


def _first(problems):
    return next(filter(None, problems), None)


def without(value, names=MARKERS):
    if isinstance(value, dict):
        return {name: without(item, names) for name, item in value.items() if name not in names}
    return [without(item, names) for item in value] if isinstance(value, list) else value


def digest(*parts):
    return hashlib.sha256("|".join(parts).encode()).hexdigest()[:24]


def pieces(text):
    return [text[start : start + 9] for start in range(0, len(text), 9)]


@frozen
class Say:
    """A reply, which each server sends in its own format."""

    text: str = ""
    cells: tuple = ()
    thinking: str | None = None
    cut_off: bool = False


@frozen
class Unit:
    """One block of a prompt."""

    role: str
    block: dict
    before: str  # a hash of all that precedes it
    upto: str
    tokens: int  # up to its end
    marker: dict | None


class Strict(Server):
    """`responses` holds `Say`s, raw `Response`s, and functions that spoil the next `Say`."""

    minimum = 0
    answers_probes = False  # by itself, without taking one of `responses`

    def __init__(self):
        super().__init__()
        self.now = 0
        self.counts = []  # of each reply: the whole prompt, read, written
        self._cache = {}

    def respond(self, request):
        try:
            need(request.path == self.path, "wrong path")
            need(request.headers["content-type"] == "application/json", "not JSON")
            body = request.body
            problem = mismatch(self.standard(body), self.request_type)
            need(not problem, problem)
            units = self.units(body)
            self.check(body, units, request.headers)
        except Refused as refusal:
            error = {"type": "invalid_request_error", "message": str(refusal)}
            return failure(400, {"type": "error", "error": error})
        if 16 in (body.get("max_tokens"), body.get("max_output_tokens")) and self.answers_probes:
            return Response(list(self.stream(Say("-"), body, "probe", units[-1].tokens, 0, 0)))
        if not isinstance(self.responses[0], Response):
            self.counts.append(self._use_cache(body, units))
        return self.reply(body, units[-1].upto, self.counts[-1] if self.counts else ())

    def reply(self, body, prefix, counts):
        if isinstance(planned := self.responses.pop(0), Response):
            return planned
        say, spoil = planned, list
        if callable(planned):
            say, spoil = next(r for r in self.responses if isinstance(r, Say)), planned
        return Response(spoil(list(self.stream(say, body, prefix, *counts))))

    def standard(self, body):
        return body

    def units(self, body):
        units, upto, tokens = [], "", 0
        for role, block in self.blocks(body):
            marker = next((block[name] for name in MARKERS if name in block), None)
            bare = {name: item for name, item in block.items() if name not in MARKERS}
            text = json.dumps(bare, sort_keys=True)
            before, upto, tokens = upto, digest(upto, role, text), tokens + len(text) // 4
            units.append(Unit(role, block, before, upto, tokens, marker))
        return units

    def _use_cache(self, body, units):
        effort = str([body.get(n) for n in ("output_config", "reasoning", "reasoning_effort")])

        def key(unit):
            return body["model"], unit.upto, unit.role not in ("tools", "system") and effort

        points, read = self.write_points(units), 0
        for point in points:
            for unit in self.within_reach(units[: point + 1]):
                if self._cache.get(key(unit), -1) >= self.now:
                    read = max(read, unit.tokens)
                    break
        stored = [units[point] for point in points if units[point].tokens >= self.minimum]
        for unit in stored:
            ttl = (unit.marker or body.get("prompt_cache_options", {})).get("ttl")
            self._cache[key(unit)] = self.now + {"1h": 3600, "12h": 43_200}.get(ttl, self.seconds)
        return units[-1].tokens, read, max([read, *(unit.tokens for unit in stored)]) - read

    def write_points(self, units):
        return [index for index, unit in enumerate(units) if unit.marker] + [len(units) - 1]

    def within_reach(self, units):
        return reversed(units)


def check_pairing(steps):
    """`steps` are ("call", id), ("result", id), ("reply", None) or ("other", None), in order."""
    waiting, answering = [], False
    for what, call_id in steps:
        if what == "result":
            need(call_id in waiting, "a result without its call")
            waiting.remove(call_id)
        else:
            need(not waiting or (what != "other" and not answering), "results must come first")
            waiting += [call_id] if what == "call" else []
        answering = what == "result"
    need(not waiting, "a call without its result")


def check_ids(ids):
    need(all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", i) for i in ids), "a call id is malformed")
    need(len(set(ids)) == len(ids), "call ids must be unique")


def check_markers(units):
    ttls = [unit.marker.get("ttl", "5m") for unit in units if unit.marker]
    need(len(ttls) <= 4, "at most 4 markers")
    need(ttls == sorted(ttls), "1h markers must precede 5m ones")


def as_blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []
