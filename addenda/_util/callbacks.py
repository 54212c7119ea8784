"""Defaults for callbacks, and the optional `close` of an object that a user supplied."""


def do_nothing(*_: object) -> None:
    """The default of a callback that only reports."""


def always_yes(*_: object) -> bool:
    """The default of a callback that asks for consent."""
    return True


def close_if_possible(thing: object) -> None:
    if close := getattr(thing, "close", None):
        close()
