"""Saving the cells' variables after each step, and bringing them back in another process.

- `_variables` runs a save: it decides what to pickle, forks a saver, and reports to the host.
- `_saver` is that fork. It pickles, and streams the bytes to the host's store.
- `_pickling` pickles the objects that pickle and cloudpickle would refuse or change.
- `_index` describes a save, moves its blobs, and tells which variables may have changed.
- `_restoring` loads a save, including one in format 1.

Only a worker reads these bytes, never the host: they are pickles that the model's code could write.
"""
