"""The variables of every process in a sandbox. Of the host's own, it gets only a chosen few."""

import os
from pathlib import Path

from addenda.sandbox._access import Access
from addenda.sandbox._git_settings import git_settings
from addenda.sandbox._toolchains import chosen_versions, search_path, toolchains

_FIXED = {
    "USER": "sandbox",
    "LANG": "C.UTF-8",
    "TERM": "dumb",
    "PAGER": "cat",
    "MPLBACKEND": "agg",
    "PYTHONDONTWRITEBYTECODE": "1",  # it is checked by the second, so would hide a quick edit
    "PYTHONUNBUFFERED": "1",
    "NODE_USE_ENV_PROXY": "1",
    "GIT_EDITOR": "true",
    "GIT_ATTR_NOSYSTEM": "1",
    "GIT_CONFIG_NOSYSTEM": "1",
}


def make_home(access: Access, temp: str, proxy_port: int | None) -> dict[str, str]:
    """Furnish `temp`, in which nothing has run yet, as the home folder. Gives the variables."""
    with open(os.path.join(temp, ".gitconfig"), "w", encoding="utf-8", errors="replace") as file:
        file.write(git_settings().as_config())
    variables = _FIXED | {"HOME": temp, "TMPDIR": temp} | chosen_versions()
    variables |= {each.variable: str(each.named) for each in toolchains() if each.variable}
    variables |= _python_first(access.interpreter, temp)
    java = [f"-Duser.home={temp}", f"-Djava.io.tmpdir={temp}", "-XX:-UsePerfData"]
    if proxy_port:
        variables |= _proxy_variables(access, f"http://127.0.0.1:{proxy_port}")
        for scheme in ("http", "https") if access.hosts else ():
            java += [f"-D{scheme}.proxyHost=127.0.0.1", f"-D{scheme}.proxyPort={proxy_port}"]
    return variables | {"JAVA_TOOL_OPTIONS": " ".join(java)}  # Java reads none of the others


def _python_first(python: Path, temp: str) -> dict[str, str]:
    """A PATH on which `python` is the cells' own, and all else is as the user has it."""
    path, variables = [*search_path(), "/usr/bin", "/bin"], {}
    if (python.parent.parent / "pyvenv.cfg").exists():
        variables["VIRTUAL_ENV"] = str(python.parent.parent)
        first = [str(python.parent)]
    else:  # its folder may be /usr/bin, which must not hide a version manager's programs
        os.mkdir(links := os.path.join(temp, ".bin"))
        for name in ("python", "python3"):
            os.symlink(python, os.path.join(links, name))
        first = [links] if str(python.parent) in path else [links, str(python.parent)]
    return variables | {"PATH": os.pathsep.join(dict.fromkeys([*first, *path]))}


def _proxy_variables(access: Access, url: str) -> dict[str, str]:
    """The loopback is the sandbox's own, unless all ports of the host's were allowed."""
    is_hosts = any(host.is_loopback and not host.port for host in access.hosts)
    direct = "" if is_hosts else "localhost,127.0.0.1,::1,0.0.0.0"
    named = {"http_proxy": url, "https_proxy": url, "no_proxy": direct}
    return named | {name.upper(): value for name, value in named.items()}
