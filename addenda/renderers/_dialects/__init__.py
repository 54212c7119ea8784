"""How a prompt states the dict, as a block and deltas, and how that is read back."""
