"""A reply's deltas, with no secret in them even where one falls across two."""

from collections.abc import Iterator
from contextlib import contextmanager

from treadle.core.events import Delta, Live, Retrying
from treadle.core.ports.model import Emit
from treadle.core.secrets import Scrubber


@contextmanager
def scrubbed(scrub: Scrubber, emit: Emit) -> Iterator[Emit]:
    """Holds back the end of a delta that may start a secret, since half of one would not be scrubbed."""
    held = Delta("")

    def flush() -> None:
        if held.text:
            emit(held)

    def pass_on(event: Live) -> None:
        nonlocal held
        if not isinstance(event, Delta):
            held = Delta("") if isinstance(event, Retrying) else held
            return emit(event)
        if event.thought != held.thought:
            flush()
            held = Delta("")
        text = scrub(held.text + event.text)
        ready = len(text) - scrub.unfinished(text)
        held = Delta(text[ready:], event.thought)
        return emit(Delta(text[:ready], event.thought)) if ready else None

    yield pass_on
    flush()
