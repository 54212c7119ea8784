"""The extensions that are on by default. They use nothing that a user's own could not."""

from addenda.loop._recipes import commands, token_totals

DEFAULT_EXTENSIONS = (token_totals.setup, commands.setup)
