"""The errors that Treadle raises. Each message says what happened, where, and what to do."""

from typing import Literal


class TreadleError(Exception):
    """A fault whose message is fit to show without a traceback."""


class ConfigError(TreadleError):
    """An agent, option or file is wrong. No run starts."""


class StoreError(TreadleError):
    """The journal cannot be read or written. Nothing runs unrecorded, so the driver stops."""


class NotFound(TreadleError):
    """No run or request has this id, or several share this prefix."""


class AlreadyDecided(TreadleError):
    """The request was decided, or withdrawn, before this decision arrived."""


class Expired(TreadleError):
    """The request ran out of time before this decision arrived."""


class RunBusy(TreadleError):
    """Another driver holds the run."""


class RunLost(TreadleError):
    """Another driver took the run over, so this one may not write or start a tool."""


class Suspended(Exception):
    """A shutdown, a pause or an outage. The run has no outcome yet, and the next driver goes on with it."""


class JournalError(TreadleError):
    """An event cannot follow the ones before it."""


class ToolError(Exception):
    """Raise this in a tool to give the model exactly this message as an error."""


class Blocked(Exception):
    """Raise this in middleware, with the reason, to stop a message, a reply, a call or a result."""


class ToolSourceError(TreadleError):
    """A source of tools, such as an MCP server, could not start."""


class WorkspaceError(TreadleError):
    """A run's own workspace could not be made."""


ModelFault = Literal[
    "unavailable",  # overload, outage, rate limit, timeout, cut stream: retried, then the next model
    "auth",  # bad key
    "quota",  # spent credit
    "overflow",  # the request does not fit the context window
    "rejected",  # any other request that would fail the same way again
]


class ModelError(TreadleError):
    """One attempt to get a reply failed."""

    def __init__(
        self,
        message: str,
        fault: ModelFault = "rejected",
        *,
        retry_after: float | None = None,
        window: int | None = None,
    ) -> None:
        super().__init__(message)
        self.fault = fault
        self.retry_after = retry_after  # seconds, when the server named a delay
        self.window = window  # tokens, when an overflow error named the window


def describe_error(error: BaseException) -> str:
    """An unexpected exception as its type and message. A group gives those of its members."""
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(map(describe_error, error.exceptions))
    return f"{type(error).__name__}: {error}"
