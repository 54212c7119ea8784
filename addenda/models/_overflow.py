"""Telling from a refusal that the prompt is too long.

Every server has words of its own, so this goes by their meaning: something that a prompt is
measured by, beside a word for too much.
"""

import re

from addenda.errors import ModelError

_PROMPT = r"(?:context|prompt|inputs?|messages|conversation|request|payload|sequence|tokens?)\b"
_WINDOW = r"(?:context|window|tokens?|prompt|input|sequence|model|max\w* length)\b"
_TOO_LONG = re.compile(
    rf"""
    \b{_PROMPT} .{{0,40}} \b (?: too\ (?:long|large|big) | overflow | \w+(?:\ not|n't|not)\ fit )
    | \b (?:exceed\w* | (?:greater|longer|larger|more)\ than | beyond) .{{0,60}} \b{_WINDOW}
    | \b (?:context|prompt|input|token) .{{0,60}} \b exceed
    | \b max\w*\ (?:context|prompt|input|sequence|model)\ (?:length|size|window|limit|tokens)
    | \b (?:reduce|shorten)\ (?:the|your)\ (?:length|number\ of\ tokens|prompt|input|messages)
    | \b too\ many\ (?:\w+\ )?tokens
    | \b (?:context|token)\ (?:length\ |window\ |limit\ )?(?:is\ |was\ )?(?:reached|full)
    | \b inputs\W+tokens\ \+
    | \b input.{{0,30}} (?:must\ have\ less\ than\ \d+\ tokens) | \b range\ of\ input\ length
    | \b current\ length\ is\ \d+\ while
    """,
    re.IGNORECASE | re.VERBOSE,
)
# These have the same words, and mean something else.
_OTHER_LIMIT = re.compile(
    r"rate.?limit|throttl|per (?:min|hour|day)|\b[TR]P[MD]\b|quota|too many requests|credit|budget"
    r"|deadline|timed? ?out|please wait|string above max length|array (?:above|too long)",
    re.IGNORECASE,
)
_OF_THE_REPLY = re.compile(r"max (?:\w+ )?tokens|(?:output|completion) tokens", re.IGNORECASE)
_OF_THE_PROMPT = re.compile(r"context|prompt|input|messages", re.IGNORECASE)
_NAMES_A_CAUSE = re.compile(
    r"polic|filter|safety|moderat|flagged|tool|function|schema|\brole|image|signature|thinking"
    r"|reasoning|temperature|max.tokens|unsupported|not support|unknown|unrecogni"
    r"|not (?:found|exist)|\bkey\b|region|required|json",
    re.IGNORECASE,
)


class Refusal(ModelError):
    """An error that a server sent. `said` is all of it, and is never shown: it may quote a key."""

    status: int | None = None  # there is none inside a stream
    said: str = ""


def says_overflow(text: str) -> bool:
    words = " ".join(text[:10_000].replace("_", " ").split())
    if _OTHER_LIMIT.search(words):
        return False
    if _OF_THE_REPLY.search(words) and not _OF_THE_PROMPT.search(words):
        return False
    return bool(_TOO_LONG.search(words))


def may_be_overflow(error: ModelError) -> bool:
    """Whether it is a 400 that gives no cause, as some servers send for a prompt too long."""
    if not isinstance(error, Refusal) or (error.fault, error.status) != ("refused", 400):
        return False
    return not _NAMES_A_CAUSE.search(error.said) and not _OTHER_LIMIT.search(error.said)
