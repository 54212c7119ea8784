"""A sandbox's home folder and its environment variables.

Of the host's variables, a process gets only a chosen few.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from addenda.sandbox._access._access import Access
from addenda.sandbox._access._installers import Installers
from addenda.sandbox._access._proxy import CERTIFICATE_FILES, own_authority, trusted_certificates
from addenda.sandbox._access._system import chosen_versions, git_settings, search_path, toolchains
from addenda.sandbox._protocol import own_loopback

_FIXED = {
    "USER": "sandbox",
    "LANG": "C.UTF-8",
    "TERM": "dumb",
    "PAGER": "cat",
    "MPLBACKEND": "agg",
    "PYTHONDONTWRITEBYTECODE": "1",  # bytecode is dated to the second, and would hide a quick edit
    "PYTHONUNBUFFERED": "1",
    "NODE_USE_ENV_PROXY": "1",
    "GIT_EDITOR": "true",
    "GIT_ATTR_NOSYSTEM": "1",
    "GIT_CONFIG_NOSYSTEM": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "UV_NO_SYSTEM_CONFIG": "1",
    "npm_config_update_notifier": "false",
}
# A connection may wait for the user's answer, which package managers would take for a dead server.
_PATIENCE = {
    **dict.fromkeys(("PIP_TIMEOUT", "UV_HTTP_TIMEOUT", "UV_HTTP_CONNECT_TIMEOUT"), "3600"),
    "CARGO_HTTP_TIMEOUT": "3600",
    "npm_config_fetch_timeout": "3600000",
}
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")


def make_home(
    access: Access, temp: str, installers: Installers, proxy_url: str | None
) -> dict[str, str]:
    """Set up `temp` as the home folder, and return the sandbox's environment variables.

    Nothing may have run in `temp` yet.
    """
    files = {".gitconfig": git_settings().as_config(), **installers.files}
    variables = _FIXED | {"HOME": temp, "TMPDIR": temp} | chosen_versions()
    variables |= {each.variable: str(each.named) for each in toolchains() if each.variable}
    variables |= {**installers.variables, **_python_first(access, temp)}
    variables |= {"PYTHONPATH": os.pathsep.join(map(str, access.imports))} if access.imports else {}
    stands_in = proxy_url and any(login.is_tls for login in installers.logins)
    if stands_in or not set(installers.certificates) <= set(variables.values()):
        own = own_authority().cert_pem.bytes().decode() if stands_in else ""
        files[".certificates.pem"] = trusted_certificates(installers) + own
        variables |= dict.fromkeys(CERTIFICATE_FILES, f"{temp}/.certificates.pem")
    java = [f"-Duser.home={temp}", f"-Djava.io.tmpdir={temp}", "-XX:-UsePerfData"]
    if proxy_url:
        variables |= _proxy_variables(access, temp, proxy_url)
        port = urlsplit(proxy_url).port
        for scheme in ("http", "https") if not access.network else ():
            java += [f"-D{scheme}.proxyHost=127.0.0.1", f"-D{scheme}.proxyPort={port}"]
    else:
        variables |= _users_proxy_variables(installers)
    for name, text in files.items():
        Path(temp, name).parent.mkdir(parents=True, exist_ok=True)
        Path(temp, name).write_text(text, "utf-8", "replace")
    return variables | {"JAVA_TOOL_OPTIONS": " ".join(java)}  # Java reads none of the others


def _python_first(access: Access, temp: str) -> dict[str, str]:
    """A PATH on which `python` has the cells' packages, and all else is as the user has it."""
    python, path, variables = access.interpreter, [*search_path(), "/usr/bin", "/bin"], {}
    if (python.parent.parent / "pyvenv.cfg").exists():
        first = [str(python.parent)]
        if not access.environments:  # or uv would install here, and not in those
            variables["VIRTUAL_ENV"] = str(python.parent.parent)
    else:  # its folder may be /usr/bin, which must not hide a version manager's programs
        os.mkdir(links := os.path.join(temp, ".bin"))
        for name in ("python", "python3"):
            os.symlink(python, os.path.join(links, name))
        first = [links] if str(python.parent) in path else [links, str(python.parent)]
    projects = [str(folder / "bin") for folder in access.environments]
    return variables | {"PATH": os.pathsep.join(dict.fromkeys([*projects, *first, *path]))}


def _proxy_variables(access: Access, temp: str, url: str) -> dict[str, str]:
    """The environment variables that point programs to the proxy at `url`.

    The loopback bypasses the proxy, and so is the sandbox's own, unless all ports of the host's
    were allowed.
    """
    is_hosts = any(host.is_loopback and not host.port for host in access.hosts)
    direct = "" if is_hosts else ",".join(("localhost,127.0.0.1,::1,0.0.0.0", *own_loopback(temp)))
    named = _in_both_cases({"http_proxy": url, "https_proxy": url, "no_proxy": direct})
    return named | _PATIENCE | {"CARGO_HTTP_PROXY": url}  # in place of one in a folder above


def _users_proxy_variables(installers: Installers) -> dict[str, str]:
    """The variables that name the user's own proxy, unless they hold its password."""
    given = {
        name: os.environ.get(name) or os.environ.get(name.upper()) for name in _PROXY_VARIABLES
    }
    given |= {name: given[name] or installers.proxy for name in ("http_proxy", "https_proxy")}
    return _in_both_cases({name: url for name, url in given.items() if url and "@" not in url})


def _in_both_cases(variables: Mapping[str, str]) -> dict[str, str]:
    return {**variables, **{name.upper(): value for name, value in variables.items()}}
