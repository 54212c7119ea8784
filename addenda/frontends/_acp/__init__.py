"""An Agent Client Protocol agent. It needs the `acp` extra, so it is imported late."""
