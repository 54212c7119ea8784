"""The files that the user's own tools run unseen, and so outside the sandbox.

Those are git's hooks, git settings that may name a command, editors' tasks and other agents'
settings. A Makefile or a test is not among them, since it runs only when the user asks for it.
"""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence

from attrs import frozen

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
_FOLDERS_OF_SETTINGS = {name.partition("/")[0] for name in _SETTINGS}  # a link could stand there
_IS_SETTING = re.compile(
    r"(?:\.code-workspace$|/(?:{}))".format(
        "|".join(
            re.escape(name) + ("" if name.endswith("/") else "$")
            for name in (*_SETTINGS, *_FOLDERS_OF_SETTINGS, ".claude/hooks", ".claude/agents")
        )
    )
)
_INSTALLED = re.compile(r"/(?:node_modules|site-packages)/")  # where no editor looks for settings
_NAMES_OF_BRANCHES = re.compile(r"/\.git/(?:refs|logs)/")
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

    A root that is itself guarded has the user's yes already. `is_open` says whether the sandbox
    has a file open for writing.
    """

    def __init__(
        self, roots: Sequence[str], is_open: Callable[[str], bool] = lambda _: False
    ) -> None:
        self._is_open = is_open
        self._run_by_name = functools.cache(self._find_run_by_name)
        self._roots, self._agreed = roots, list[str]()
        self._agreed = [root for root in roots if self.objection(root)]

    def forget(self) -> None:
        """Read the repositories anew, since they may have changed or moved."""
        self._run_by_name.cache_clear()

    def objection(
        self, path: str, *, new: str | None = None, find: Callable[[str], str] = str
    ) -> str | None:
        """Why a file or a link may not be written at this real path without a yes.

        `new` is a file that holds the contents, if they are known. While a folder is being moved,
        `find` gives the present place of a path beneath it.
        """
        if not is_beneath(path, self._roots) or is_beneath(path, self._agreed):
            return None
        folder, _, name = path.rpartition("/")
        lowered, name = path.lower(), name.lower()
        if _IS_SETTING.search(_INSTALLED.split(lowered)[0]):
            return _BY_TOOLS
        if name in _GIT_SETTINGS and _is_git_folder(folder, find):
            return None if new and _risky(new) <= _risky(path) else _BY_GIT
        if name == "head" and not _is_git_folder(folder, str) and self._has_programs(find(folder)):
            return _BY_GIT  # it would turn the folder into a repository
        if name == ".git" or (name == "commondir" and _is_git_folder(folder, find)):
            return _BY_GIT  # it sends git to another folder
        if name.endswith(".sample"):
            return None
        for hooks in re.finditer("/hooks(?=/|$)", lowered):
            if _is_git_folder(path[: hooks.start()], find):
                return _BY_GIT
        named = self._run_by_name(folder)
        return next((why for other, why in named if is_beneath(path, [other])), None)

    def _has_programs(self, folder: str) -> bool:
        """Whether git might run something if this folder were a repository."""
        if _NAMES_OF_BRANCHES.search(f"{folder}/"):
            return False
        settings = [f"{folder}/{name}" for name in _GIT_SETTINGS]
        if any(_risky(path) or self._is_open(path) for path in settings):
            return True
        return bool(_hooks(f"{folder}/hooks")) or os.path.lexists(f"{folder}/commondir")

    def _find_run_by_name(self, folder: str) -> tuple[tuple[str, str], ...]:
        """The paths that links or git's settings lead to, from this folder and those above it."""
        found = list(self._run_by_name(folder.rpartition("/")[0]) if folder else ())
        has_git = os.path.lexists(f"{folder}/.git")
        if has_git:
            found += ((os.path.realpath(path), _BY_GIT) for path in _run_by_git(folder))
        if has_git or folder in self._roots:
            paths = (f"{folder}/{name}".rstrip("/") for name in _SETTINGS)
            found += ((real, _BY_TOOLS) for p in paths if (real := os.path.realpath(p)) != p)
        return tuple(found)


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
    git, hooks = f"{top}/.git", f"{top}/.git/hooks"
    if os.path.islink(hooks):
        yield hooks
    for setting in _settings(f"{git}/config"):
        value = os.path.expanduser(setting.value.strip('"'))
        if value and setting.name == "core.hookspath":
            yield (hooks := os.path.join(top, value))
        elif value and setting.name in ("include.path", "includeif.path"):
            yield os.path.join(git, value)
    if installed := _hooks(hooks):
        yield from (*installed, *(f"{top}/{name}" for name in _READ_BY_HOOKS))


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
