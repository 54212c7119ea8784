"""The work of the file tools. It runs in a confined helper process, never on the host."""
