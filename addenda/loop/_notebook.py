"""How a turn shows itself in a notebook: while it runs, and once it has ended."""

import html
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

from addenda import events as ev
from addenda.context._data._images import Image
from addenda.context._messages import Usage
from addenda.renderers._for_people import render_usage
from addenda.renderers._values import cut_text
from addenda.tools._permissions import PermissionRequest

_PACE_SECONDS = 0.1
_SHOWN_CHARS = 1500


def turn_html(
    answer: str,
    error: str | None,
    images: Iterable[Image],
    pending: Iterable[PermissionRequest],
    steps: int,
    usage: Usage,
) -> str:
    """Render an ended turn as HTML. The model's words are escaped, so they are only ever text."""
    waiting = (f"waits for decide({request.id!r}, ...): {request.action}" for request in pending)
    parts = [_text(text) for text in (answer, error, *waiting) if text]
    for image in images:
        parts.append(f'<img src="{html.escape(image.url)}" alt="{html.escape(str(image))}">')
    return "".join([*parts, f"<div><small>steps: {steps}; {render_usage(usage)}</small></div>"])


def _text(text: str) -> str:
    return f'<pre style="white-space: pre-wrap">{html.escape(text)}</pre>'


def notebook_progress() -> Callable[[ev.Event], None] | None:
    """Make a listener that shows the running step in place. Returns None outside a notebook."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return _Progress().add if hasattr(shell, "kernel") else None


class _Progress:
    def __init__(self) -> None:
        self._display: Any = sys.modules["IPython.display"].DisplayHandle()
        self._display.display({"text/plain": "starting"}, raw=True)
        self._heading = self._body = ""
        self._shown_at = 0.0

    def add(self, event: ev.Event) -> None:
        match event:
            case ev.TextStreamed(kind="text", text=text) | ev.OutputStreamed(text=text):
                self._body = (self._body + text)[-_SHOWN_CHARS:]
                if time.monotonic() - self._shown_at < _PACE_SECONDS:
                    return
            case ev.RequestSent(place):
                self._heading, self._body = f"{place}: the model is writing", ""
            case ev.CellStarted(place, code):
                self._heading, self._body = f"{place}: running\n{cut_text(code, _SHOWN_CHARS)}", ""
            case ev.TurnEnded(turn, reason):
                self._heading, self._body = f"t{turn}: {reason}", ""
            case _:
                return
        self._shown_at = time.monotonic()
        self._display.update({"text/plain": f"{self._heading}\n{self._body}".strip()}, raw=True)
