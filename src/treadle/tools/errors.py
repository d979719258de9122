"""Tell whether a tool's exception leaves the call's result unknown."""

import re
from collections.abc import Iterator

from treadle.core.regex import regex

# Each client library has classes of its own, and none is imported here, so they are known by their names.
_LOST = regex(
    "Timeout|TimedOut|Deadline|Cancelled|Connection|Disconnect|EOF|IncompleteRead|NetworkError|ProtocolError"
    "|ChunkedEncoding|ClientPayload|ClientOSError"
)
LOST_IN_WORDS = regex(
    "timed out|deadline exceeded|gateway time-?out|bad gateway|(lost|closed the) connection"
    "|connection (was )?(reset|closed|lost|aborted)|empty reply from server"
    "|exit status 124|died with <Signals.SIG(KILL|TERM|HUP)",
    re.IGNORECASE,
)
_NEVER_SENT = regex(
    "ConnectionRefused|ConnectError|ConnectTimeout|ConnectorError|NewConnection|PoolTimeout|gaierror"
)


def is_lost(error: BaseException) -> bool:
    """Whether a timeout or a lost connection is behind it. A connection that was never made is neither."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_lost, error.exceptions))
    for attempt in _attempts(error):
        names = " ".join(kind.__name__ for each in attempt for kind in type(each).__mro__)
        words = " ".join(str(each)[:500] for each in attempt)
        if (_LOST.search(names) or LOST_IN_WORDS.search(words)) and not _NEVER_SENT.search(names):
            return True
    return False


def _attempts(error: BaseException | None) -> Iterator[list[BaseException]]:
    """A chain of causes, cut after each of the system's own errors: what lies beyond was an earlier try."""
    attempt: list[BaseException] = []
    for _ in range(50):  # a chain can be circular
        if error is None:
            break
        attempt.append(error)
        if isinstance(error, OSError) and type(error).__module__ in ("builtins", "socket"):
            yield attempt
            attempt = []
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    yield attempt
