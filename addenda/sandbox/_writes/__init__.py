"""Knowing each write: a sandbox's first warden makes every change to the sandbox's files.

Landlock lets a confined process only read its folders. The seccomp filter stops each call that
opens a file for writing, or that makes, removes or renames a name, and the warden makes that call
for it. So no race can get past a check, and reading is as quick as ever.

- `_calls` makes the calls, and `_writer` holds what lasts from one to the next.
- `_guards` knows the files that the user's own tools would run, which need the user's yes.
- `_ledger` keeps each path's old bytes just before they change, for the host to store.
- `_open_files` follows a file until the sandbox closes it, and counts the disk that it takes.
"""
