"""Tasks that a program judges, run with a real model through addenda and through smolagents."""
