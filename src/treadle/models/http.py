"""The connections that every run on an event loop shares, with their timeouts, proxies and trust."""

import asyncio
import math
import os
import ssl
from functools import cache
from typing import Any
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import aiohttp
from yarl import URL

from treadle.core.errors import ConfigError, ModelError

_KEEP_ALIVE = 60.0  # seconds; longer than most tool calls


class Pool:
    """One event loop's session. It opens on first use and closes with its last holder."""

    def __init__(self) -> None:
        self.holders = 0
        self.session: aiohttp.ClientSession | None = None


_pools: dict[asyncio.AbstractEventLoop, Pool] = {}


def hold() -> None:
    _pools.setdefault(asyncio.get_running_loop(), Pool()).holders += 1


async def release() -> None:
    loop = asyncio.get_running_loop()
    pool = _pools[loop]
    pool.holders -= 1
    if not pool.holders:
        del _pools[loop]
        if pool.session:
            await pool.session.close()


def session() -> aiohttp.ClientSession:
    pool = _pools[asyncio.get_running_loop()]
    if pool.session is None:
        pool.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
    return pool.session


class Route:
    """How to reach one address, worked out once and not for each request."""

    def __init__(self, url: URL) -> None:
        self.connect = number("TREADLE_CONNECT_TIMEOUT", 5.0) or None
        self.idle = number("TREADLE_IDLE_TIMEOUT", 300.0) or None
        self.proxy = _proxy(url)
        self.options: dict[str, Any] = {
            "timeout": aiohttp.ClientTimeout(connect=self.connect, sock_read=self.idle),
            "proxy": self.proxy,
            "allow_redirects": False,
        }
        if url.scheme == "https":
            self.options["ssl"] = _trust(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))

    def explain(self, error: Exception, host: str) -> ModelError:
        if self.proxy:
            host += f" (through the proxy {self.proxy.host}:{self.proxy.port})"
        match error:
            case aiohttp.ClientConnectorCertificateError():
                return ModelError(
                    f"the certificate of {host} is not trusted ({error.certificate_error}). If your network "
                    "has its own authority, set SSL_CERT_FILE to its certificate.",
                    "unavailable",
                    retry_after=math.inf,
                )
            case aiohttp.ConnectionTimeoutError():
                text = (
                    f"could not connect to {host} within {self.connect:g} s. Check the address, or raise "
                    "TREADLE_CONNECT_TIMEOUT."
                )
            case TimeoutError():
                text = (
                    f"{host} timed out, silent for too long. If it is only slow, raise TREADLE_IDLE_TIMEOUT."
                )
            case aiohttp.ClientConnectorError():
                cause = error.os_error
                reason = "connection refused" if isinstance(cause, ConnectionRefusedError) else cause.strerror
                text = (
                    f"could not connect to {host} ({reason or cause}). Check that the server is running "
                    "and that the base URL is right."
                )
            case aiohttp.ClientHttpProxyError():
                text = f"the proxy refused to reach {host} (HTTP {error.status}). Check HTTPS_PROXY."
            case aiohttp.ClientResponseError():
                text = f"{host} did not answer in HTTP. Check the base URL."
            case _:
                text = f"the connection to {host} broke before the reply was complete."
        return ModelError(text, "unavailable")


def number(variable: str, default: float) -> float:
    text = os.environ.get(variable)
    try:
        value = float(text) if text else default
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ConfigError(f"{variable} is {text!r}. Set it to a plain number, such as {default:g}.")
    return value


def _variable(name: str) -> str:
    return (os.environ.get(name) or os.environ.get(name.upper(), "")).strip()


def _proxy(url: URL) -> URL | None:
    name = f"{url.scheme}_proxy" if _variable(f"{url.scheme}_proxy") else "all_proxy"
    address = _variable(name)
    if not address or proxy_bypass_environment(f"{url.host}:{url.port}", {"no": _variable("no_proxy")}):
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
def _trust(file: str | None, folder: str | None) -> ssl.SSLContext | bool:
    if not file and not folder:
        return True  # aiohttp's own context, over the system's store
    try:
        return ssl.create_default_context(cafile=file or None, capath=folder or None)
    except OSError as error:
        raise ConfigError(
            f"SSL_CERT_FILE names {file}, which cannot be used ({error.strerror}). Point it at PEM "
            "certificates, or unset it."
        ) from None
