"""The extensions that are on by default. They use nothing that a user's own could not."""

from addenda.loop._recipes import commands, project_instructions, token_totals

DEFAULT_EXTENSIONS = (project_instructions.setup, token_totals.setup, commands.setup)
