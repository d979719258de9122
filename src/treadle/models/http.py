"""One exchange over HTTP, with its timeouts, its proxy and the authorities that it trusts."""

import asyncio
import math
import os
import ssl
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from treadle.core.errors import ConfigError, ModelError
from treadle.core.text import shorten
from treadle.models import faults, pool
from treadle.models.providers import Endpoint, number
from treadle.models.silence import Silence
from treadle.models.sse import Events
from treadle.models.wires.wire import Reader

_MAX_SHORT = 2**16  # bytes that are read of a body that is not a reply
_SHORT_WAIT = 10.0  # seconds for which those are awaited
_DRAIN = 0.25  # seconds to wait for the end of a finished body, so that its connection can be used again
_BROKEN = (aiohttp.ClientError, HttpProcessingError, OSError)  # which includes TimeoutError


class Route:
    """How to reach one address, worked out once and not for each request."""

    def __init__(self, endpoint: Endpoint, address: str) -> None:
        try:
            url = URL(address).extend_query(endpoint.base.partition("?")[2])
        except ValueError:
            raise ConfigError(f"{endpoint.host} is not an HTTP address. Check the base URL.") from None
        self._endpoint = endpoint
        self._headers = {"Content-Type": "application/json", "User-Agent": "treadle", **endpoint.headers}
        self.url = url.with_user(None) if "Authorization" in self._headers else url
        self._connect = number("TREADLE_CONNECT_TIMEOUT", 5.0)
        self._idle = number("TREADLE_IDLE_TIMEOUT", 300.0) or None
        self._proxy = _proxy(url)
        self._options: dict[str, Any] = {
            "timeout": aiohttp.ClientTimeout(connect=self._connect or None),
            "proxy": self._proxy,
            "allow_redirects": False,
        }
        if "https" in (url.scheme, self._proxy and self._proxy.scheme):
            self._options["ssl"] = _trust(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))

    async def post(self, body: bytes, headers: dict[str, str], reader: Reader) -> None:
        try:
            async with (
                Silence(self._idle) as silence,
                pool.session().post(
                    self.url, data=body, headers=self._headers | headers, **self._options
                ) as response,
            ):
                if response.status >= 300:
                    said = await _start_of(response.content)
                    raise faults.from_response(response.status, response.headers, said)
                await _read(response.content, reader, silence)
        except _BROKEN as error:
            raise self._explain(error) from None

    async def get(self, url: URL) -> bytes:
        """A short page of the same server, or nothing."""
        with suppress(*_BROKEN):
            async with (
                Silence(self._idle),
                pool.session().get(url, headers=self._headers, **self._options) as response,
            ):
                return await _start_of(response.content)
        return b""

    def _explain(self, error: Exception) -> ModelError:
        host = self._endpoint.host
        if self._proxy:
            host += f" through the proxy {self._proxy.host}:{self._proxy.port}"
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
                    f"could not connect to {host} within {self._connect:g} s. Check the address, or raise "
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


async def _read(content: aiohttp.StreamReader, reader: Reader, silence: Silence) -> None:
    events = Events()
    while True:
        silence.heard()
        chunk = await content.readany()
        for data in events.feed(chunk) if chunk else events.close():
            if events.plain and data.startswith(b"<"):
                title = shorten(faults.page_title(data[:_MAX_SHORT].decode(errors="replace")), 100)
                raise ModelError(f"the server sent a web page ({title}). Check the base URL.", "unavailable")
            reader.feed(data)
            if reader.done:
                return await _drain(content)
        if not chunk:
            return None


async def _drain(content: aiohttp.StreamReader) -> None:
    if not content.is_eof():
        with suppress(*_BROKEN):
            async with asyncio.timeout(_DRAIN):
                while await content.readany():
                    pass


async def _start_of(content: aiohttp.StreamReader) -> bytes:
    body = b""
    with suppress(*_BROKEN):
        async with asyncio.timeout(_SHORT_WAIT):
            while len(body) < _MAX_SHORT and (more := await content.read(_MAX_SHORT)):
                body += more
    return body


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
