"""The way to a server: its proxy, the authorities that are trusted, and how a request is addressed."""

import asyncio
import os
import ssl
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from yarl import URL

from treadle.core.errors import ConfigError
from treadle.models.http import pool
from treadle.models.http.connection import Connection

_HEAD_START = 0.25  # seconds that one of a name's addresses has before the next is tried too (RFC 8305)


class ProxyRefused(OSError):
    """Its argument is the proxy's status."""


@dataclass(frozen=True, eq=False)
class Way:
    """Requests with the same way can share a connection. `way_to` makes only one of each."""

    origin: URL
    proxy: URL | None
    trust: ssl.SSLContext | None

    async def connect(self) -> Connection:
        near = self.proxy or self.origin
        connection = await _dial(near, self.trust if near.scheme == "https" else None)
        if self.proxy and self.trust and self.origin.scheme == "https":
            try:
                await self._tunnel(connection, self.proxy, self.trust)
            except BaseException:
                connection.close()
                raise
        return connection

    async def _tunnel(self, connection: Connection, proxy: URL, trust: ssl.SSLContext) -> None:
        place = f"{self.origin.host_subcomponent}:{self.origin.port}"
        fields = lines({"Host": place, **credentials("Proxy-Authorization", proxy)})
        response = await connection.send(b"CONNECT %b HTTP/1.1\r\n%b\r\n" % (place.encode(), fields))
        if response.status >= 300:
            raise ProxyRefused(response.status)
        await connection.secure(trust, _certified(self.origin))

    def opening(self, method: str, url: URL) -> bytes:
        """A request's first lines. With no TLS there is no tunnel, and the proxy needs the whole address."""
        target, fields = url.raw_path_qs, {"Host": url.host_port_subcomponent or ""}
        if self.proxy and url.scheme == "http":
            target, fields = f"{self.origin}{target}", fields | credentials("Proxy-Authorization", self.proxy)
        return f"{method} {target} HTTP/1.1\r\n".encode() + lines(fields)


async def _dial(url: URL, trust: ssl.SSLContext | None) -> Connection:
    host, port, name = url.raw_host or "", url.port or 0, _certified(url) if trust else None
    create = asyncio.get_running_loop().create_connection
    if host.replace(".", "").isdigit():
        return (await create(Connection, host, port, ssl=trust, server_hostname=name))[1]
    from aiohappyeyeballs import start_connection  # asyncio can race addresses itself, but uvloop cannot

    winner = await start_connection(await pool.addresses(host, port), happy_eyeballs_delay=_HEAD_START)
    return (await create(Connection, sock=winner, ssl=trust, server_hostname=name))[1]


def _certified(url: URL) -> str:
    """A final dot only tells DNS not to search, and no certificate has one."""
    return (url.raw_host or "").rstrip(".")


def way_to(url: URL) -> Way:
    proxy, trust = _proxy(url), None
    if "https" in (url.scheme, proxy and proxy.scheme):
        trust = _trust(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
    return _way(url.origin(), proxy, trust)


_way = cache(Way)


def lines(fields: Mapping[str, str]) -> bytes:
    for name, value in fields.items():
        if not value.isprintable():
            raise ConfigError(f"The header {name} would hold a line break or a control character.")
    return "".join([f"{name}: {value}\r\n" for name, value in fields.items()]).encode()


def credentials(field: str, url: URL) -> dict[str, str]:
    """The user and password of an address, as a header."""
    if url.user is None and url.password is None:
        return {}
    pair = f"{url.user or ''}:{url.password or ''}".encode()
    return {field: f"Basic {b64encode(pair).decode()}"}


def _variable(name: str) -> str:
    return (os.environ.get(name) or os.environ.get(name.upper(), "")).strip()


def _proxy(url: URL) -> URL | None:
    name = f"{url.scheme}_proxy" if _variable(f"{url.scheme}_proxy") else "all_proxy"
    if not (address := _variable(name)):
        return None
    from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

    if proxy_bypass_environment(f"{url.host}:{url.port}", {"no": _variable("no_proxy")}):
        return None
    try:
        proxy = URL(address if "://" in address else f"http://{address}")
    except ValueError:
        proxy = URL()
    if proxy.scheme not in ("http", "https") or not proxy.host:
        raise ConfigError(
            f"{name.upper()} is not an http:// or https:// proxy, and Treadle can use no other kind. "
            f"Change it, or add {url.host} to NO_PROXY."
        )
    return proxy


@cache
def _trust(file: str | None, folder: str | None) -> ssl.SSLContext:
    """With neither, the system's own authorities."""
    try:
        context = ssl.create_default_context(cafile=file or None, capath=folder or None)
    except OSError as error:
        raise ConfigError(
            f"SSL_CERT_FILE names {file}, which cannot be used ({error.strerror}). Point it at PEM "
            "certificates, or unset it."
        ) from None
    context.set_alpn_protocols(["http/1.1"])
    return context
