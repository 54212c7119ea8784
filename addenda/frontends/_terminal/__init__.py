"""Reading from a terminal or a pipe, and writing to one."""
