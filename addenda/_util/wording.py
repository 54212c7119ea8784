"""Small pieces of English that messages share."""

from collections.abc import Sequence

NOT_ON_WINDOWS = "Windows is not supported; run it inside WSL (wsl --install)"


def counted(number: int, noun: str) -> str:
    """A number with its noun, such as "1 step" or "1,200 steps"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def listed(items: Sequence[str], last_joint: str) -> str:
    """Items joined as in a sentence, such as "a, b or c"."""
    return f" {last_joint} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def clipped(text: str, chars: int) -> str:
    """The first `chars` characters of `text`, with dots if there are more."""
    return text if len(text) <= chars else f"{text[:chars]}..."
