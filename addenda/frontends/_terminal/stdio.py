"""Keeping stdout for a protocol."""

import os
import sys
from typing import BinaryIO


def own_stdout() -> BinaryIO:
    """The real stdout. From now on, what anything else writes to descriptor 1 goes to stderr."""
    sys.stdout.flush()
    real = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return real
