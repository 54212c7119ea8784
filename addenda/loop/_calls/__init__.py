"""The calls that cells make of tools: making them, permitting them, and the built-in ones."""
