"""What the model is told when a worker is replaced: what came back, and what did not."""

from collections.abc import Container, Iterable, Sequence

from addenda.sandbox._reports import Restored

_MOST_NAMED = 40  # of the variables that are lost


def after_takeover(moment: str, *, closed_files: bool) -> str:
    """The standby is the worker now."""
    files = ", and those open for writing must be opened again" if closed_files else ""
    return (
        f"variables and memory are back as they were {moment}; threads, process pools "
        f"and connections are gone; files are not rolled back{files}"
    )


def after_empty_restart(lost: Sequence[str]) -> str:
    state = f"these variables are lost: {', '.join(lost)}" if lost else "it has no variables"
    return f"the interpreter was restarted and {state}; memory, tools and files remain"


def after_restore(moment: str, missing: Iterable[str]) -> str:
    back = f"the interpreter was restarted, and variables are back as they were {moment}"
    return "; ".join([back, *missing, "files are not rolled back"])


def not_restored(
    restored: Restored,
    known: Iterable[str],
    present: Container[str],
    python: str,
    *,
    temp_is_gone: bool,
) -> list[str]:
    """`known` and `present` are the names in `symbols`, before the restore and after it."""
    all_listed = "..." not in present  # else absence from the table says nothing
    missing = [name for name in known if all_listed and name not in present and name != "..."]
    lost, facts = list(dict.fromkeys([*missing, *restored.lost])), []
    if restored.python:
        facts.append(
            f"the variables were saved by Python {restored.python}, and this is "
            f"{python}, which cannot read them"
        )
    if restored.foreign:
        facts.append("the variables were imported, and are restored only under kernel isolation")
    if lost:
        more = f" and {len(lost) - _MOST_NAMED} more" if len(lost) > _MOST_NAMED else ""
        facts.append(f"these variables are lost: {', '.join(lost[:_MOST_NAMED])}{more}")
    if restored.lacked_memory:
        facts.append("the largest did not fit in the memory limit")
    if restored.used_modules:
        facts.append("what cells set inside modules (seeds, logging, os.environ) is gone")
    if restored.had_temp_files and temp_is_gone:
        facts.append("the files in $TMPDIR are gone")
    return facts
