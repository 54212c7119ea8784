"""The calls that cells make of tools."""
