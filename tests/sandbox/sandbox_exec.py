"""A stand-in for macOS's `sandbox-exec`, so that the rest of that back end can be run on Linux.

It parses the profile, and has nono enforce the paths and ports that it allows. It cannot enforce a
`deny`, or any rule about modes, Unix sockets or services.
"""

import json
import os
import re
import sys

import nono_py

TOKEN = re.compile(r'\s+|;.*|[()]|#"[^"]*"|"(?:\\.|[^"\\])*"|[\w*.-]+')


def parse(text):
    """The profile's rules as nested lists. A regex is a compiled one."""
    stack, tokens = [[]], TOKEN.findall(text)
    assert "".join(tokens) == text
    for token in tokens:
        if token == "(":
            stack.append([])
        elif token == ")":
            stack[-2].append(stack.pop())
        elif token[0] in '#"':
            stack[-1].append(re.compile(token[2:-1]) if token[0] == "#" else json.loads(token))
        elif token.strip() and token[0] != ";":
            stack[-1].append(token)
    (rules,) = stack
    return rules


def main(profile, *command):
    allowed, mode = nono_py.CapabilitySet(), nono_py.AccessMode
    allowed.allow_path("/dev/shm", mode.READ_WRITE)  # where Linux has its semaphores
    allowed.allow_file("/dev/null", mode.READ_WRITE)
    if '"*:*"' not in profile:
        allowed.block_network()
    for verb, *rest in parse(profile):
        for kind, *values in [each for each in rest if isinstance(each, list) and verb == "allow"]:
            if kind == "subpath" and os.path.exists(path := values[0]) and path != "/dev/fd":
                allow = allowed.allow_path if os.path.isdir(path) else allowed.allow_file
                allow(path, mode.READ_WRITE if "file-write*" in rest else mode.READ)
            elif kind == "remote" and values[0] == "ip" and values[1] != "*:*":
                allowed.allow_localhost_port(int(values[1].rpartition(":")[2]))
    nono_py.apply(allowed)
    os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[2:])
