"""The index of one save: which variables it holds, and in which blobs."""

import base64
import pickle
from typing import Any

from attrs import asdict, frozen

from addenda.context._changes import KeyPath

Blobs = tuple[str, ...]  # the names of the pieces of one run of bytes, in order


@frozen
class Group:
    """Variables that share objects. They are pickled together, so that they go on sharing them."""

    names: tuple[str, ...]
    size: int
    stream: bytes | Blobs  # a pickle of each, in turn; a short stream is held here
    buffers: tuple[tuple[int, Blobs], ...]  # the arrays that it refers to, each with its size
    globals_used: tuple[str, ...]  # by the functions in it

    @property
    def blobs(self) -> list[str]:
        own = () if isinstance(self.stream, bytes) else self.stream
        return [*own, *(name for _, names in self.buffers for name in names)]


@frozen
class Index:
    """All that a restore needs, apart from the blobs."""

    names: tuple[str, ...] = ()  # of every variable, saved or not, oldest first
    groups: tuple[Group, ...] = ()
    aliases: tuple[tuple[str, KeyPath], ...] = ()  # variables that are parts of `session`
    imports: tuple[str, ...] = ()  # with a dot, since `import a.b` binds only `a`
    search_path: tuple[str, ...] = ()  # what cells added to `sys.path`
    folder: str = "."  # the working folder, from the workspace
    used_modules: bool = False
    had_temp_files: bool = False

    @property
    def blobs(self) -> set[str]:
        return {name for group in self.groups for name in group.blobs}

    def as_text(self) -> str:
        fields = asdict(self, recurse=False)
        fields["groups"] = [asdict(group, recurse=False) for group in self.groups]
        return base64.b64encode(pickle.dumps(fields, 5)).decode()

    @classmethod
    def from_text(cls, text: str) -> "Index":
        fields: dict[str, Any] = pickle.loads(base64.b64decode(text))
        fields["groups"] = tuple(Group(**group) for group in fields["groups"])
        return cls(**fields)
