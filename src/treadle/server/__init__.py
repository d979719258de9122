"""The service over HTTP: webhooks, the API and the console."""

from treadle.server.app import create_app

__all__ = ["create_app"]
