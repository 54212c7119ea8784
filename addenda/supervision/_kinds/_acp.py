"""Any agent that speaks the Agent Client Protocol, by its command."""

import logging

from addenda._util.extras import require
from addenda.errors import ConfigError
from addenda.supervision._kinds._base import check_options, parse_command
from addenda.supervision._protocol import AgentSettings, Supervised


def create(settings: AgentSettings) -> Supervised:
    check_options(settings, ["command"])
    if "command" not in settings.options:
        raise ConfigError('an ACP agent needs its command: --agent-option command="addenda acp"')
    command = parse_command(settings.options["command"])
    require("acp", "an ACP agent")
    from addenda.supervision._kinds._acp_agent import AcpAgent

    # With no handler, logging would print the SDK's tracebacks, and what they quote, on stderr.
    if not (logger := logging.getLogger("acp")).handlers:
        logger.addHandler(logging.NullHandler())
    return AcpAgent(settings, command)
