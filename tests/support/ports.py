"""Ports for servers that cannot be handed a socket."""

import socket
from contextlib import ExitStack, contextmanager


@contextmanager
def reserved_port():
    """A port that stays ours even while nothing listens on it.

    It is below those that the system hands out, and holding its UDP twin keeps other workers off it.
    """
    for port in range(23000, 24000):
        with ExitStack() as held:
            try:
                held.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            yield port
            return
    raise OSError("No port from 23000 to 23999 is free.")
