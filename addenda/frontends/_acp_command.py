"""`addenda acp`."""

import importlib.util

from addenda.errors import ConfigError
from addenda.frontends._settings import Settings, with_settings


@with_settings
def acp(settings: Settings) -> None:
    """Be an editor's agent, over the Agent Client Protocol on stdin and stdout."""
    if not importlib.util.find_spec("acp"):
        raise ConfigError('addenda acp needs the acp extra: pip install ".[acp]"')
    from addenda.frontends._acp._pipes import serve

    serve(settings)


COMMANDS = ((acp, "acp --model chat:NAME --base-url URL"),)
