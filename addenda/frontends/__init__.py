"""The command line and the other front ends: thin readers of one event stream.

Nothing here is public to Python; the commands and their flags are.
"""

__all__: list[str] = []
