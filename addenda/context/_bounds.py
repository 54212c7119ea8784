"""How much of the context window each part may take."""

from attrs import frozen

_CHARS_PER_TOKEN = 3
_MOST_RESULT_CHARS = 100_000  # a stray print is paid for at every later step


@frozen
class Bounds:
    """The sizes of a prompt's parts. The defaults are for a window that is not known."""

    result_chars: int = 12_000
    memory_chars: int = 48_000
    context_tokens: int = 50_000
    symbols: int = 100
    files: int = 40

    @classmethod
    def for_limit(cls, limit: int | None) -> "Bounds":
        if limit is None:
            return cls()
        chars = limit * _CHARS_PER_TOKEN
        return cls(
            result_chars=min(max(chars // 12, 400), _MOST_RESULT_CHARS),
            memory_chars=max(chars * 8 // 100, 400),
            context_tokens=limit // 4,
            symbols=min(max(limit // 200, 10), 100),
            files=min(max(limit // 500, 10), 40),
        )
