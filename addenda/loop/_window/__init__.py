"""Keeping the prompt to what its provider takes."""
