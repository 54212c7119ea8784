"""The command line and the other front ends: thin readers of one event stream."""
