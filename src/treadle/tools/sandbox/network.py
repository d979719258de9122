"""A run's own network: a loopback that its commands share, on which the proxy listens."""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from anyio.abc import SocketStream

from treadle.core import secrets
from treadle.core.errors import ConfigError
from treadle.core.sandbox import Host, Sandbox
from treadle.tools.sandbox import namespace, tls
from treadle.tools.sandbox.proxy import Proxy
from treadle.tools.sandbox.routes import Refused
from treadle.tools.sandbox.snapshot import Snapshot
from treadle.util import tasks
from treadle.util.threads import in_thread

_MOST_CONNECTIONS = 128  # at once; the rest wait their turn
_MOST_RECORDED = 20  # different refusals, each time that a run starts or resumes
_MOST_TOLD = 5  # with one result
_PROXY_PORT = 31280
_BUNDLE = Path("/run/treadle/authorities.pem")
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")

_Place = tuple[str, int]


class Network:
    def __init__(self, sandbox: Sandbox, warn: Callable[[str], None]) -> None:
        self._sandbox, self._warn = sandbox, warn
        self._proxy = Proxy(sandbox, self._refused)
        self.enter: list[str] = []  # the options with which nsenter joins it
        self.files: dict[Path, Path] = {}  # by their places in the sandbox
        self.readable: list[Path] = []
        self.jobs: list[Snapshot] = []  # what each job that is running here has mounted
        self._variables: dict[str, str] = {}
        self._recorded: set[str] = set()
        self._untold: dict[str, None] = {}
        self._starting, self._slots = asyncio.Lock(), asyncio.Semaphore(_MOST_CONNECTIONS)
        self._tasks: set[asyncio.Task[None]] = set()
        self._held = ExitStack()

    async def start(self, bwrap: str) -> None:
        """Does nothing the second time. Raises `ConfigError`."""
        if (scrub := secrets.current.get()) is not None:  # the agent that names them may not have started
            scrub.add(self._proxy.credentials.values.values())
        async with self._starting:
            if self.enter:
                return
            places = _forwarded(self._sandbox)
            if self._sandbox.network:
                port = next(each for each in count(_PROXY_PORT) if ("127.0.0.1", each) not in places)
                places["127.0.0.1", port] = []
                self._variables = _proxy_variables(self._sandbox, port)
                await self._trust()
            user, net, listeners = await in_thread(_create, bwrap, list(places))
            self._held.enter_context(user)
            self._held.enter_context(net)
            for listener, targets in zip(listeners, places.values(), strict=True):
                self._held.enter_context(listener)
                self._keep(asyncio.create_task(self._accept(listener, targets)))
            ours = f"/proc/{os.readlink('/proc/self')}/fd"
            self.enter = [f"--user={ours}/{user.fileno()}", f"--net={ours}/{net.fileno()}"]
            self.enter += ["--preserve-credentials", "--"]

    async def aclose(self) -> None:
        with self._held:
            await tasks.stop(list(self._tasks))

    def environment(self, passed: Mapping[str, str]) -> dict[str, str]:
        """The variables to set for a command. One that `env` passes on cannot bring a credential in."""
        credentials = self._proxy.credentials
        kept = {name: os.fsdecode(credentials.take_out(os.fsencode(text))) for name, text in passed.items()}
        return kept | self._variables | credentials.placeholders

    def take_refusals(self) -> list[str]:
        untold, self._untold = self._untold, {}
        return list(untold)

    def _refused(self, refusal: Refused) -> None:
        if len(self._untold) < _MOST_TOLD:
            self._untold[str(refusal)] = None
        if refusal.status == 403 and str(refusal) not in self._recorded:
            if len(self._recorded) > _MOST_RECORDED:
                return
            self._recorded.add(str(refusal))
            is_last = len(self._recorded) > _MOST_RECORDED
            self._warn(
                "The sandbox refused more connections, which are not listed." if is_last else str(refusal)
            )

    async def _trust(self) -> None:
        """Commands trust what this machine does, and the proxy too if it has to read their requests."""
        folders = filter(os.path.isabs, os.environ.get("SSL_CERT_DIR", "").split(os.pathsep))
        self.readable = [*tls.authority_files(), *map(Path, folders)]
        if self._sandbox.credentials:
            bundle = await in_thread(self._proxy.authority.bundle)
            file = self._held.enter_context(tempfile.NamedTemporaryFile(prefix="treadle-", suffix=".pem"))  # noqa: SIM115
            file.write(bundle)
            file.flush()
            self.files = {_BUNDLE: Path(file.name)}
            self._variables |= dict.fromkeys(tls.CA_VARIABLES, str(_BUNDLE))

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _accept(self, listener: socket.socket, targets: Sequence[Host]) -> None:
        listener.setblocking(False)
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # the process has no descriptor to spare
                await asyncio.sleep(0.1)
                continue
            await self._slots.acquire()
            self._keep(asyncio.create_task(self._serve(connection, targets)))

    async def _serve(self, connection: socket.socket, targets: Sequence[Host]) -> None:
        try:
            with suppress(ValueError, OSError):  # the client has gone already
                await self._proxy.serve(await SocketStream.from_socket(connection), targets)
        finally:
            self._slots.release()


def _forwarded(sandbox: Sandbox) -> dict[_Place, list[Host]]:
    """Clients use no proxy for loopback, so a listed port of this machine's is opened on the sandbox's."""
    places: dict[_Place, list[Host]] = {}
    for host in sorted(sandbox.network, key=str):
        if host.is_loopback and host.port is not None:
            places.setdefault((host.name.replace("localhost", "127.0.0.1"), host.port), []).append(host)
    return places


def _proxy_variables(sandbox: Sandbox, port: int) -> dict[str, str]:
    """They also take the place of this machine's own, such as PIP_PROXY, which may hold a password."""
    direct = ",".join(name for name in _LOOPBACK if Host(name) not in sandbox.network)
    names = [f"{kind}_proxy" for kind in ("http", "https", "all", "no")]
    names += [*map(str.upper, names), *(name for name in os.environ if name.lower().endswith("_proxy"))]
    address = f"http://127.0.0.1:{port}"
    variables = {name: direct if name.lower().endswith("no_proxy") else address for name in names}
    return variables | {"NODE_USE_ENV_PROXY": "1"}


def _create(bwrap: str, places: Sequence[_Place]) -> tuple[BinaryIO, BinaryIO, list[socket.socket]]:
    """A user namespace, a network namespace that it owns, and a listener in that for each place."""
    argv = [bwrap, "--unshare-user", "--unshare-net", "--cap-add", "CAP_NET_BIND_SERVICE"]
    argv += ["--ro-bind", "/", "/", "--", sys.executable, "-I", "-S", namespace.__file__]
    argv += [str(word) for place in places for word in place]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        done = subprocess.run(
            argv, stdin=theirs.fileno(), capture_output=True, env={}, start_new_session=True
        )
        if done.returncode:
            why = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ConfigError(f"The sandbox's network cannot start here ({why}). It needs user namespaces.")
        user, net, *listeners = descriptors = socket.recv_fds(ours, 1, len(places) + 2)[1]
    for each in descriptors:
        os.set_inheritable(each, False)
    return open(user, "rb"), open(net, "rb"), [socket.socket(fileno=each) for each in listeners]
