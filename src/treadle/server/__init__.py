"""The service over HTTP: webhooks, the API and the console."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.server.app import create_app

__all__ = ["create_app"]


def __getattr__(name: str) -> Any:
    """The protocols on standard input and output need no web framework, which takes a second to load."""
    if name != "create_app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from treadle.server.app import create_app

    return create_app
