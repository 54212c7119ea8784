"""Helpers that know nothing of agents. Any package may import any of these modules."""
