"""Checks of arguments, each with one wording wherever it is needed. They name what is wrong."""

from addenda.errors import ConfigError


def check_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise ConfigError(f"{name} must be True or False, not {flag!r:.40}")


def check_counts(least: int = 1, **counts: object) -> None:
    """None passes, since it stands for no limit or for the default."""
    for name, count in counts.items():
        if count is not None and not (type(count) is int and least <= count < 1 << 30):
            raise ConfigError(f"{name} must be a whole number from {least}, not {count!r:.40}")


def check_amounts(**amounts: object) -> None:
    for name, amount in amounts.items():
        if amount is not None and not (isinstance(amount, int | float) and amount > 0):
            raise ConfigError(f"{name} must be a number above 0, not {amount!r:.40}")
