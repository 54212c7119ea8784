"""The whole output of recent cells, for `recall`. Their values stay in the worker."""

_KEPT_CHARS = 16_000_000
_OVERHEAD_CHARS = 500


class Outputs:
    """What recent cells printed. The oldest is forgotten first."""

    def __init__(self) -> None:
        self._held: dict[str, tuple[str, str]] = {}
        self._chars = 0

    def remember(self, place: str, stdout: str, stderr: str) -> None:
        if stdout or stderr:
            self._forget(place)
            self._held[place] = stdout, stderr
            self._chars += len(stdout) + len(stderr) + _OVERHEAD_CHARS
            while self._chars > _KEPT_CHARS and len(self._held) > 1:
                self._forget(next(iter(self._held)))

    def recall(self, place: str, part: str) -> str:
        if part not in ("value", "stdout", "stderr"):
            raise ValueError('the part to recall is "value", "stdout" or "stderr"')
        if part == "value" or place not in self._held:
            raise LookupError(f"nothing is held for {place!r}: it gave nothing, or is too old")
        stdout, stderr = self._held[place]
        return stdout if part == "stdout" else stderr

    def _forget(self, place: str) -> None:
        if streams := self._held.pop(place, None):
            self._chars -= sum(map(len, streams)) + _OVERHEAD_CHARS
