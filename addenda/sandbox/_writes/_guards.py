"""The files that the user's own tools run unseen, and so outside the sandbox.

Those are git's hooks, git settings that may name a command, editors' tasks and other agents'
settings. A Makefile or a test is not among them, since it runs only when the user asks for it.
"""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence

from attrs import frozen

_Named = tuple[tuple[str, str], ...]  # real paths, each with why it is guarded

_BY_GIT, _BY_TOOLS = "git may run it", "an editor or another agent may run what it says"

# Each may be in any folder. One that ends in a slash covers all that is beneath it.
_SETTINGS = (
    *(".vscode/tasks.json", ".vscode/settings.json", ".vscode/mcp.json"),
    *(".zed/tasks.json", ".zed/settings.json", ".idea/", ".envrc", ".hg/hgrc"),
    *(".claude/settings.json", ".claude/settings.local.json", ".claude/hooks/"),
    *(".claude/agents/", ".claude/commands/", ".mcp.json", ".codex/", ".addenda/"),
    *(".cursor/mcp.json", ".cursor/hooks.json", ".cursor/environment.json", ".cursor/cli.json"),
    *(".gemini/settings.json", ".qwen/settings.json", ".pi/", ".opencode/", "opencode.json"),
    *("opencode.jsonc", ".aider.conf.yml", ".windsurf/hooks.json", ".roo/mcp.json"),
)
# A link could stand in place of any folder among them.
_NAMES = {part for name in _SETTINGS for part in (name.rstrip("/"), name.partition("/")[0])}
NAMES_OF_SETTINGS = sorted({name.partition("/")[0] for name in _SETTINGS})
_IS_SETTING = re.compile(
    "|".join(
        [
            r"\.code-workspace$",
            *(f"/{re.escape(name)}$" for name in sorted(_NAMES)),
            *(f"/{re.escape(name)}" for name in _SETTINGS if name.endswith("/")),
        ]
    )
)
_INSTALLED = re.compile(r"/(?:node_modules|site-packages)/")  # where no editor looks for settings
_NAMES_OF_BRANCHES = re.compile(r"/\.git/(?:refs|logs)/")
_HOOKS = re.compile("/hooks(?=/|$)", re.IGNORECASE)
_GIT_SETTINGS = ("config", "config.worktree")
_READ_BY_HOOKS = (".pre-commit-config.yaml", "lefthook.yml", ".lefthook.yml", ".husky")

_MOST_SETTINGS_BYTES = 1 << 20
_SECTION = re.compile(r'\[([\w-]+)(?: "[^"\\]*")?]')
_HARMLESS_SETTING = re.compile(
    r"(?:core\.(?:repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks"
    r"|precomposeunicode|autocrlf|safecrlf|eol|quotepath|sparsecheckout\w*)"
    r"|user\.(?:name|email)|branch\.(?:remote|pushremote|merge|rebase|description)"
    r"|remote\.(?:url|pushurl|fetch|push|tagopt|prune|mirror|promisor|partialclonefilter)"
    r"|submodule\.(?:url|active)|extensions\.(?:objectformat|refstorage|worktreeconfig)"
    r"|pull\.(?:rebase|ff)|push\.(?:default|autosetupremote)|fetch\.prune|init\.defaultbranch"
    r"|merge\.(?:conflictstyle|ff)|diff\.(?:renames|algorithm|colormoved)|rerere\.enabled"
    r"|rebase\.auto\w+|status\.\w+|lfs\.repositoryformatversion"
    r"|(?:commit|tag)\.gpgsign|gc\.auto|(?:advice|color)\.\w+)=(?!.*::)[^\\]*"
)


@frozen
class _Setting:
    """One line of git's settings. `name` is such as "remote.url", without the remote's name."""

    header: str
    name: str
    value: str


class Guards:
    """Judges the paths beneath `roots`, the folders that the user let the sandbox write.

    The user has named each root, so only what follows it in a path can be guarded. `is_open` says
    whether the sandbox has a file open for writing.
    """

    def __init__(
        self, roots: Sequence[str], is_open: Callable[[str], bool] = lambda _: False
    ) -> None:
        self._roots, self._is_open = sorted(roots, key=len, reverse=True), is_open
        self._named: dict[str, _Named] = {}  # by folder

    def forget(self) -> None:
        """Read the repositories anew, since they may have changed or moved."""
        self._named = {}

    def objection(
        self, path: str, *, new: str | None = None, find: Callable[[str], str] = str
    ) -> str | None:
        """Why a file or a link may not be written at this real path without a yes.

        `new` is a file that holds the contents, if they are known. While a folder is being moved,
        `find` gives the present place of a path beneath it.
        """
        root = next((root for root in self._roots if is_beneath(path, [root])), path)
        if not (inside := path.removeprefix(root.rstrip("/")).lower()):
            return None
        folder, name = path.rpartition("/")[0], inside.rpartition("/")[2]
        if _IS_SETTING.search(_INSTALLED.split(inside)[0]):
            return _BY_TOOLS
        if name in _GIT_SETTINGS and _is_git_folder(folder, find):
            return None if new and _risky(new) <= _risky(path) else _BY_GIT
        if name == "head" and not _is_git_folder(folder, str) and self._has_programs(find(folder)):
            return _BY_GIT  # it would turn the folder into a repository
        if name == ".git" or (name == "commondir" and _is_git_folder(folder, find)):
            return _BY_GIT  # it sends git to another folder
        if name.endswith(".sample"):
            return None
        if any(_is_git_folder(path[: at.start()], find) for at in _HOOKS.finditer(path, len(root))):
            return _BY_GIT
        for other, why in self._named_from(folder):
            if not is_beneath(root, [other]) and _is_on_one_line(path, other):
                return why
        return None

    def named_from(self, folder: str) -> list[str]:
        """The guarded paths that are known only from this folder's links and git's settings."""
        return [path for path, _ in self._named_from(folder) if not is_beneath(folder, [path])]

    def _has_programs(self, folder: str) -> bool:
        """Whether git might run something if this folder were a repository."""
        if _NAMES_OF_BRANCHES.search(f"{folder}/"):
            return False
        settings = [f"{folder}/{name}" for name in _GIT_SETTINGS]
        if any(_risky(path) or self._is_open(path) for path in settings):
            return True
        return bool(_hooks(f"{folder}/hooks")) or os.path.lexists(f"{folder}/commondir")

    def _named_from(self, folder: str) -> _Named:
        """The paths that links or git's settings lead to, from this folder and those above it."""
        if folder not in self._named:
            found: _Named = ()
            for above in itertools.accumulate(folder.split("/"), "{}/{}".format):
                if above not in self._named:
                    self._named[above] = (*found, *self._named_in(above))
                found = self._named[above]
        return self._named[folder]

    def _named_in(self, folder: str) -> Iterator[tuple[str, str]]:
        if has_git := os.path.lexists(f"{folder}/.git"):
            yield from ((os.path.realpath(path), _BY_GIT) for path in _run_by_git(folder))
        if has_git or folder in self._roots:
            paths = (f"{folder}/{name}".rstrip("/") for name in _SETTINGS)
            yield from ((real, _BY_TOOLS) for p in paths if (real := os.path.realpath(p)) != p)


def is_first_settings_file(path: str) -> bool:
    """Whether this is the file of settings in a repository that is only being made."""
    return path.endswith("/.git/config") and not os.path.lexists(f"{os.path.dirname(path)}/HEAD")


def _is_on_one_line(path: str, named: str) -> bool:
    """Whether `path` is under a named path, or is on the way to it, where a link could lead off."""
    return is_beneath(path, [named]) or is_beneath(named, [path])


def is_beneath(path: str, folders: Sequence[str]) -> bool:
    """Whether `path` is one of these real paths, or lies under one."""
    return f"{path}/".startswith(_as_prefixes(tuple(folders)))


@functools.lru_cache(64)
def _as_prefixes(folders: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{folder.rstrip('/')}/" for folder in folders)


def _is_git_folder(folder: str, find: Callable[[str], str]) -> bool:
    if _NAMES_OF_BRANCHES.search(f"{folder}/"):
        return False
    return folder.lower().endswith(".git") or os.path.lexists(find(f"{folder}/HEAD"))


def _hooks(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return [f"{folder}/{name}" for name in os.listdir(folder) if not name.endswith(".sample")]
    return []


def _run_by_git(top: str) -> Iterator[str]:
    """The paths outside `.git` from which the repository at `top` takes programs or settings."""
    own = _pointed_to(f"{top}/.git", top) or f"{top}/.git"  # as in a worktree or a submodule
    git = _pointed_to(f"{own}/commondir", own) or own
    if os.path.islink(hooks := f"{git}/hooks"):
        yield hooks
    for setting in (*_settings(f"{git}/config"), *_settings(f"{own}/config.worktree")):
        value = os.path.expanduser(setting.value.strip('"'))
        if value and setting.name == "core.hookspath":
            yield (hooks := os.path.join(top, value))
        elif value and setting.name in ("include.path", "includeif.path"):
            yield os.path.join(git, value)
    if installed := _hooks(hooks):
        yield from (*installed, *(f"{top}/{name}" for name in _READ_BY_HOOKS))


def _pointed_to(file: str, start: str) -> str | None:
    """The folder that one of git's files names, or None if it is no such file."""
    if os.path.isfile(file):
        with contextlib.suppress(OSError), open(file, "rb") as opened:
            named = os.fsdecode(opened.readline(4096)).removeprefix("gitdir:").strip()
            return os.path.join(start, named.replace("\0", ""))
    return None


def _risky(path: str) -> set[_Setting]:
    """The settings in a file that are not known to be harmless."""
    return {s for s in _settings(path) if not _HARMLESS_SETTING.fullmatch(f"{s.name}={s.value}")}


def _settings(path: str) -> Iterator[_Setting]:
    """Read a file of git's settings. A line in any but the plainest form counts as a setting."""
    if not os.path.isfile(path):
        return
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_SETTINGS_BYTES + 1)
    except OSError:
        data = b"unreadable"
    header = section = ""
    for line in map(str.strip, os.fsdecode(data).split("\n")):
        if line.startswith("["):
            plain = _SECTION.fullmatch(line)
            header, section = line, plain[1].lower() if plain else ""
        if line and line[0] not in "#;" and not (section and line == header):
            key, _, value = line.partition("=")
            yield _Setting(header, f"{section}.{key.strip().lower()}", value.strip())
    if len(data) > _MOST_SETTINGS_BYTES:
        yield _Setting("", "too long", path)
