"""Confinement: the fork server, the warden of each process tree, and the kernel's walls."""
