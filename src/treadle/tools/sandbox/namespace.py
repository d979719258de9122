"""Runs in a new network namespace, and hands it to Treadle with a listening socket for each address.

    python namespace.py [ADDRESS PORT]...

Standard input is a Unix socket. The namespace lasts while those descriptors are open, so no process has to
hold it, and it goes when Treadle does. This is run as a script, so it imports nothing of Treadle's.
"""

import os
import socket
import sys


def _main(words: list[str]) -> None:
    descriptors = [os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in ("user", "net")]
    for address, port in zip(words[::2], words[1::2], strict=True):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        descriptors.append(socket.create_server((address, int(port)), family=family, backlog=1024).detach())
    socket.send_fds(socket.socket(fileno=0), [b"."], descriptors)


if __name__ == "__main__":
    _main(sys.argv[1:])
