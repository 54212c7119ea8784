"""What the user has allowed for good in one project.

It is kept in the state folder, where no cell can write, and where a cloned repository cannot bring
its own. Each answer is one file, so two sessions never overwrite each other's.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from addenda._util.files import private
from addenda._util.home import Home, state_folder
from addenda._util.log import ignoring
from addenda.errors import ConfigError


class KeptAnswers:
    """The keys of the requests that need no question in the project at `root`.

    `conditions` has words to add to a key, by its first word. An answer that was given under one
    condition then does not hold under another.
    """

    def __init__(self, root: Path, home: Home = None, conditions: Mapping[str, str] = {}) -> None:
        self._conditions = conditions
        self._folder = state_folder(home).answers / _name_for(str(root.expanduser().resolve()))

    def __contains__(self, key: str) -> bool:
        return os.path.exists(self._folder / _name_for(self._as_kept(key)))

    def _as_kept(self, key: str) -> str:
        added = (
            words for start, words in self._conditions.items() if key.partition(" ")[0] == start
        )
        return ", ".join([key, *added])

    def __iter__(self) -> Iterator[str]:
        keys = []
        for file in self._folder.glob("*"):
            with ignoring(OSError):
                key = os.fsdecode(file.read_bytes())
                keys += [key] if file.name == _name_for(key) else []
        return iter(sorted(keys))

    def add(self, key: str) -> None:
        key = self._as_kept(key)
        try:
            self._folder.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            with open(self._folder / _name_for(key), "wb", opener=private) as file:
                file.write(os.fsencode(key))
        except OSError as error:
            raise ConfigError(f"cannot write {self._folder}: {error.strerror}") from None

    def listed(self) -> str:
        """The answers for a person to read, each with the number by which `forget` knows it."""
        lines = [f"{number:3}  {key}" for number, key in enumerate(self, start=1)]
        return "\n".join(lines) or "nothing is allowed for good in this project"

    def forget(self, which: str) -> str:
        """Remove the answer with this number, or "all". Returns what to tell the user."""
        keys = {str(number): key for number, key in enumerate(self, start=1)}
        if which != "all" and which not in keys:
            raise ConfigError(
                f"no answer has the number {which!r:.40}; give one of the list, or all"
            )
        gone = list(keys.values()) if which == "all" else [keys[which]]
        try:
            for key in gone:
                (self._folder / _name_for(key)).unlink(missing_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot write {self._folder}: {error.strerror}") from None
        return f"forgotten: {', '.join(gone) or 'nothing'}"


def _name_for(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]
