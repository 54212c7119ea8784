"""The commands that try this machine out: `demo` and `doctor`."""

from typing import Annotated

from typer import Exit, Option


def demo() -> None:
    """Watch a scripted model work in the real sandbox. Needs no key and no network."""
    from addenda.frontends._demo import run_demo

    run_demo()


def doctor(
    python: Annotated[str | None, Option(metavar="PATH", help="Try this Python.")] = None,
) -> None:
    """Report what isolation this machine gives, by trying it."""
    from addenda.frontends._doctor import report

    raise Exit(0 if report(python) else 1)
