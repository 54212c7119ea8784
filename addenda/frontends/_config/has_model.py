"""Exits with 1 if no model is configured, so that `make ask` knows to run one of its own."""

import sys
from pathlib import Path

from addenda._util.log import ignoring
from addenda.errors import ConfigError
from addenda.frontends._config.agent import choose
from addenda.frontends._config.settings import Settings
from addenda.models._registry import default_model


def has_model() -> bool:
    try:
        chosen = choose(Settings(), Path())
    except ConfigError:
        return True  # settings that are wrong are for `addenda run` to explain
    with ignoring(ConfigError):
        return bool(chosen.get("model") or chosen.get("base_url") or default_model())
    return False


if __name__ == "__main__":
    sys.exit(not has_model())
