"""Taking our own scaffolding out of an answer: sections, and the host's lines in brackets.

A model may copy these into its reply, whole or in part. They mean nothing to the user, and a model
that sees them in an earlier reply of its own goes on writing them. What an answer quotes as code
is left alone, since it may be about them.
"""

import re
from collections.abc import Iterable

from addenda.renderers._fences import mask_quoted

_PLACE = r"\ [ti]\d[\w./-]{0,40}"
_SECTION = re.compile(
    rf"""
      ^[ \t]*+<context{_PLACE}/> | <context{_PLACE}/>[ \t]*+$
    | <context{_PLACE}>(?=[ \t]*+$|\s*+(?:del\ )?session\b)
      (?: (?s:(?!<context).)*?</context> | (?:\s*+(?:del\ )?session\b.*)* )
    | (?P<unlabelled> <context> \s*+ (?:`++\s*+ | (?:(?:del\ )?session\b.*\s*+)++)
      (?:</context>|\Z))
    """,
    re.MULTILINE | re.VERBOSE,
)
_SENTENCE = re.compile(r"\S[^\n]*?(?:[.:?!]\]?(?=\s)|$)", re.MULTILINE)
# What stands for a reply where roles must take turns.
_FILLER = re.compile(r"\A\s*\.\.\.(?:\n+|\Z)")
_LEAST_WORDS = 4  # a shorter run may be the model's own


def without_echoes(text: str, said: Iterable[str], asked: Iterable[str]) -> str:
    """`text` without sections, and without the sentences that it copies from what the host `said`.

    The host may repeat what the user `asked`, so those words go only beside a sentence of its own.
    """
    if "<context" in text:
        tagged = _SECTION.finditer(mask_quoted(text))
        ours = (s for s in tagged if not s["unlabelled"] or "session" in text[s.start() : s.end()])
        text = _without(text, [section.span() for section in ours])
    text = _FILLER.sub("", text)
    hosts = "|".join(["", *map(_words_of, _SENTENCE.findall("\n".join(said))), ""])
    if hosts == "|":  # the host said nothing
        return text
    users = _words_of("\n".join(asked))
    copied, follows_a_copy, masked = [], False, mask_quoted(text)
    for sentence in _SENTENCE.finditer(masked):
        start, end = sentence.span()
        words = _words_of(text[start:end])
        # Words from the middle of a sentence, such as "the work is done", may be the model's own.
        is_the_hosts = f"|{words}" in hosts or f"{words}|" in hosts
        is_the_hosts &= bool(words.strip() and sentence[0].strip("`"))
        is_sure = len(words.split()) >= _LEAST_WORDS and words not in users
        follows_a_copy = is_the_hosts and (is_sure or follows_a_copy)
        if follows_a_copy:
            copied.append((start, end))
            follows_a_copy = not sentence[0].endswith("]")
    return _without(text, copied)


def _words_of(text: str) -> str:
    return " " + " ".join(re.findall(r"\w+", text.lower())) + " "


def _without(text: str, spans: list[tuple[int, int]]) -> str:
    if not spans:
        return text
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    kept = "".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    return kept.strip()
