"""Where events go: to the journal first, then to the views that are made from them."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from addenda.context._events import Event, OutputStreamed, TextStreamed
from addenda.context._meter import Meter
from addenda.context._transcript import Transcript
from addenda.context._vocabulary import Vocabulary
from addenda.loop._journal import Journal

Listener = Callable[[Event], object]


class Log:
    def __init__(self, journal: Journal, vocabulary: Vocabulary) -> None:
        self.journal = journal
        self.transcript = Transcript()
        self.meter = Meter(vocabulary)
        self._listeners: list[Listener] = []
        self._lock = threading.RLock()  # notes come from any thread

    def record(self, event: Event) -> None:
        with self._lock:
            if not isinstance(event, TextStreamed | OutputStreamed):
                self.journal.append(event)
                self.transcript.add(event)
                self.meter.add(event)
            for listener in self._listeners:
                listener(event)

    def close(self) -> None:
        """A session in which nothing was said leaves nothing behind."""
        with self._lock:
            self.journal.close(discard=not self.transcript.turn and not self.transcript.notes)

    @contextlib.contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """`listener` must not raise: it is called in the middle of a step."""
        self._listeners = [*self._listeners, listener]
        try:
            yield
        finally:
            self._listeners = [other for other in self._listeners if other is not listener]
