"""All benchmarks, or those named. Each figure is a ratio between things measured in one run."""

import importlib
import os
import platform
import sys
import tempfile

ALL = (
    "startup",
    "deltas",
    "delta_sizes",
    "sandbox",
    "saving",
    "frames",
    "files",
    "children",
    "grep",
    "long_sessions",
    "audit",
)

if __name__ == "__main__":
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(ADDENDA_HOME=home, ADDENDA_VOCABULARY="cached")
        for name in sys.argv[1:] or ALL:
            print(f"\n## {name}")
            importlib.import_module(f"benchmarks.{name}").main()
