"""`addenda acp`."""

from addenda._util.extras import require
from addenda.frontends._config.settings import Settings, with_settings


@with_settings
def acp(settings: Settings) -> None:
    """Be an editor's agent, over the Agent Client Protocol on stdin and stdout."""
    require("acp", "addenda acp")
    from addenda.frontends._acp._pipes import serve

    serve(settings)
