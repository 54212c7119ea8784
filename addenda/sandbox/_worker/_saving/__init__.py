"""Saving the cells' variables after each step, and bringing them back in another process.

- `_variables` runs a save: it decides what to pickle, forks a saver, and reports to the host.
- `_changes` tells which variables a cell may have changed, so that the rest are not read again.
- `_saver` is that fork. It pickles, and streams the bytes to the host's store (`_blobs`).
- `_restoring` loads a save, which `_index` describes. `_format_1` loads those of release 0.1.

Only a confined worker ever reads these bytes: they are pickles that the model's code could write.
"""
