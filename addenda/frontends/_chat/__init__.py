"""The chat: on a terminal, a screen with a line to type in; elsewhere, a message a line."""
