"""The file tools themselves. They run in a confined helper, never on the host."""
