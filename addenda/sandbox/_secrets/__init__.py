"""The workspace's secrets, which stay in the sandbox.

- `_finding` says which files hold secrets, and which of their values are secret.
- `_files` searches the workspace for those files.
- `_masks` puts placeholders in their place in all that leaves the sandbox.
- `_saves` keeps them out of saved variables.

This stops accidents. It does not stop a cell that sets out to encode a secret.
"""
