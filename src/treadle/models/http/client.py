"""One request to a model's server, with its timeouts, and what to say when it fails."""

import asyncio
import errno
import math
import ssl
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import StreamWriter
from yarl import URL

from treadle.core.errors import ConfigError, ModelError
from treadle.core.headers import combined
from treadle.core.messages import Reply
from treadle.models import errors
from treadle.models.http import session
from treadle.models.http.body import BadCompression, ResponseBody
from treadle.models.http.sse import EventStream
from treadle.models.providers import AWS, Endpoint, env_number
from treadle.models.wires.wire import NoReply, ReplyReader
from treadle.util import network

_QUOTED = 4096  # bytes that are kept of a body, to show if it turns out to be no reply
_DRAIN = 0.25  # seconds to wait for the end of a finished body, so that its connection can be used again
_CHECK_EVERY = 0.5  # seconds
_STALLED = 2  # times the idle timeout; a model may think for long behind keep-alives
_KEEP_ALIVE = 60.0  # seconds; longer than most tool calls
_LONGEST_HEADER, _MOST_HEADERS = 2**16, 1024  # gateways can exceed aiohttp's defaults
_HEADERS = {"User-Agent": "treadle", "Accept-Encoding": "identity", "Content-Type": "application/json"}
# UnicodeError is a name that DNS cannot spell.
_FAILURES = (aiohttp.ClientError, OSError, UnicodeError)


class HttpClient:
    """Requests to one address. The environment is read once, and not for each request."""

    def __init__(self, endpoint: Endpoint, address: str) -> None:
        try:
            url = URL(address).extend_query(endpoint.base.partition("?")[2])
            self.url, proxy = url.with_user(None), network.proxy_for(url)
        except ValueError:
            raise ConfigError(f"{endpoint.host} is not an HTTP address. Check the base URL.") from None
        self._host = endpoint.host + (f" through the proxy {proxy.host}:{proxy.port}" if proxy else "")
        self._headers = _HEADERS | _basic_auth("Authorization", url) | endpoint.headers
        self._events: type[EventStream] = EventStream
        if endpoint.provider.cloud is AWS:
            from treadle.models.http.aws_stream import AwsEventStream

            self._events = AwsEventStream
        self._timeout = aiohttp.ClientTimeout(
            connect=env_number("TREADLE_CONNECT_TIMEOUT", 5.0) or None,
            sock_read=env_number("TREADLE_IDLE_TIMEOUT", 300.0) or None,
        )
        self._patience = _STALLED * (self._timeout.sock_read or math.inf)
        # Following a redirect could hand the key to another host.
        self._options: dict[str, Any] = {"timeout": self._timeout, "allow_redirects": False}
        if "https" in (url.scheme, proxy and proxy.scheme):
            self._options["ssl"] = network.tls_context()
            # A final dot only tells DNS not to search, and no certificate has one.
            self._options["server_hostname"] = (url.raw_host or "").rstrip(".")
        if proxy:
            self._options["proxy"] = proxy.origin()
            if url.scheme == "https":
                self._options["proxy_headers"] = _basic_auth("Proxy-Authorization", proxy)
            else:  # there is no tunnel, so the proxy reads the request's own headers
                self._headers |= _basic_auth("Proxy-Authorization", proxy)

    async def post(self, content: bytes, headers: dict[str, str], reader: ReplyReader) -> Reply:
        upload = _Upload(content, self._timeout.sock_read)
        watch = _Watch(self._patience, reader.progress)
        try:
            async with (
                watch,
                session.current(_new_session).post(
                    self.url, data=upload, headers=combined(self._headers, headers), **self._options
                ) as response,
            ):
                with watch.reading(response):
                    return await self._receive(response, reader)
        except _FAILURES as error:
            if watch.expired():
                raise ModelError(
                    f"{self._host} kept the connection open, but added nothing to the reply for "
                    f"{self._patience:g} s. If it is only slow, raise TREADLE_IDLE_TIMEOUT.",
                    "unavailable",
                ) from None
            raise self._explain(error, connected=upload.started) from None

    async def get(self, url: URL, headers: dict[str, str]) -> bytes:
        """A short page of the same server, or nothing."""
        with suppress(*_FAILURES):
            async with (
                _Watch(self._patience, lambda: None) as watch,
                session.current(_new_session).get(
                    url, headers=combined(self._headers, headers), **self._options
                ) as response,
            ):
                with watch.reading(response):
                    return await ResponseBody(response).read_short()
        return b""

    async def _receive(self, response: aiohttp.ClientResponse, reader: ReplyReader) -> Reply:
        body = ResponseBody(response)
        if response.status < 200:  # a switch to another protocol
            raise self._not_http()
        if response.status >= 300:
            said = await body.read_short()
            if body.unsupported:
                said = f"the reason is compressed ({body.unsupported}), and cannot be read".encode()
            raise errors.from_response(response.status, response.headers, said)
        start = await _feed(body, self._events(), reader)
        if not response.content.is_eof():
            await body.read_short(_DRAIN)
        return _reply(reader, start)

    def _explain(self, error: Exception, *, connected: bool) -> ModelError:
        host = self._host
        match error:
            case aiohttp.ClientConnectorCertificateError(
                certificate_error=ssl.SSLCertVerificationError(verify_message=reason)
            ):
                text = (
                    f"the certificate of {host} is not trusted ({reason}). If your network has its own "
                    "authority, set SSL_CERT_FILE to its certificate."
                )
                return ModelError(text, "unavailable", retry_after=math.inf)
            case aiohttp.ClientHttpProxyError():
                text = f"the proxy refused to reach {host} (HTTP {error.status}). Check HTTPS_PROXY."
            case aiohttp.ClientResponseError():
                return self._not_http()
            case aiohttp.ConnectionTimeoutError() if self._timeout.connect:
                text = (
                    f"could not connect to {host} within {self._timeout.connect:g} s. Check the address, or "
                    "raise TREADLE_CONNECT_TIMEOUT."
                )
            case _ if not connected:
                text = (
                    f"could not connect to {host} ({_reason(error)}). Check that the server is running and "
                    "that the base URL is right."
                )
            case TimeoutError():
                text = (
                    f"{host} timed out, silent for too long. If it is only slow, raise TREADLE_IDLE_TIMEOUT."
                )
            case BadCompression():
                text = (
                    f"the compressed reply of {host} is damaged. Turn compression off in the server or its "
                    "proxy."
                )
            case _:
                text = f"the connection to {host} broke before the reply was complete."
        return ModelError(text, "unavailable")

    def _not_http(self) -> ModelError:
        return ModelError(f"{self._host} did not answer in HTTP. Check the base URL.", "unavailable")


def _new_session() -> aiohttp.ClientSession:
    # Left to choose, aiohttp would use aiodns where that is installed, and not the system's resolver.
    resolver = aiohttp.ThreadedResolver()
    return aiohttp.ClientSession(
        connector=_Connector(limit=0, keepalive_timeout=_KEEP_ALIVE, resolver=resolver),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,  # it would trust the header; see `body.py`
        max_field_size=_LONGEST_HEADER,
        max_headers=_MOST_HEADERS,
    )


class _Connector(aiohttp.TCPConnector):
    def __del__(self, _warnings: object = None) -> None:
        """aiohttp would close the connections here. In a fork, that stops the parent from reading them."""


class _Upload(aiohttp.Payload):
    """A request's body, with a time limit. aiohttp's own limit starts only once the body has been sent."""

    def __init__(self, content: bytes, seconds: float | None) -> None:
        super().__init__(content)
        self.started = False
        self._content, self._seconds = content, seconds

    @property
    def size(self) -> int:
        return len(self._content)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self._content.decode(encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        self.started, stream = True, cast(StreamWriter, writer)
        transport = stream.transport
        try:
            await stream.write(self._content, drain=False)
            if stream.protocol.writing_paused:  # most bodies go at once, and need no timer
                async with asyncio.timeout(self._seconds):
                    await stream.drain()
        except (TimeoutError, asyncio.CancelledError):
            if transport:
                transport.abort()  # closing it would wait for the server to read the rest
            raise


class _Watch:
    """Makes sure that an exchange ends, and that its connection closes if the response is left unread."""

    def __init__(self, patience: float, progress: Callable[[], object]) -> None:
        """Raises `TimeoutError` once `progress` has given the same value for `patience` seconds."""
        self._patience, self._progress = patience, progress
        self._seen: object = None
        self._stalled = 0.0  # counted in checks, so that a blocked event loop is not held against the server
        self._scope = asyncio.timeout(None)
        self._response: aiohttp.ClientResponse | None = None

    async def __aenter__(self) -> "_Watch":
        await self._scope.__aenter__()
        self._timer = asyncio.get_running_loop().call_later(_CHECK_EVERY, self._check)
        return self

    async def __aexit__(self, *error: Any) -> None:
        self._timer.cancel()
        await self._scope.__aexit__(*error)

    def expired(self) -> bool:
        return self._scope.expired()

    @contextmanager
    def reading(self, response: aiohttp.ClientResponse) -> Iterator[None]:
        self._response = response
        try:
            yield
        finally:
            if (protocol := _unfinished(response)) is not None and protocol.transport:
                protocol.transport.abort()  # over TLS, closing it would wait for the server

    def _check(self) -> None:
        # At a malformed chunk, aiohttp 3.14 stops its timer and does not wake the body's reader.
        if self._response and (protocol := _unfinished(self._response)) is not None and protocol.exception():
            content = self._response.content
            content.set_exception(content.exception() or aiohttp.ClientPayloadError())
        before, self._seen = self._seen, self._progress()
        self._stalled = self._stalled + _CHECK_EVERY if self._seen == before else 0.0
        if self._stalled >= self._patience:
            self._scope.reschedule(0)
        else:
            self._timer = asyncio.get_running_loop().call_later(_CHECK_EVERY, self._check)


def _unfinished(response: aiohttp.ClientResponse) -> ResponseHandler | None:
    connection = response.connection
    return connection.protocol if connection and not response.content.is_eof() else None


def _basic_auth(header: str, url: URL) -> dict[str, str]:
    """The user and password of an address. Left in it, aiohttp would take only Latin-1, and no key beside."""
    if url.user is None and url.password is None:
        return {}
    pair = f"{url.user or ''}:{url.password or ''}".encode()
    return {header: f"Basic {b64encode(pair).decode()}"}


def _reason(error: Exception) -> str:
    """asyncio's own words for a refusal are "Connect call failed", once for each address."""
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
    if isinstance(cause, ConnectionRefusedError) or f"[Errno {errno.ECONNREFUSED}]" in str(cause):
        return "connection refused"
    if isinstance(cause, aiohttp.ServerDisconnectedError):
        return "it closed the connection"
    return getattr(cause, "strerror", None) or str(cause) or "it closed the connection"


async def _feed(body: ResponseBody, events: EventStream, reader: ReplyReader) -> bytes:
    """Gives the reader each event, and returns how the body began."""
    if body.unsupported:
        raise ModelError(
            f"the reply is compressed ({body.unsupported}), though the request said not to. "
            "Turn that off in the server or its proxy."
        )
    start = b""
    while True:
        chunk = await body.read()
        if len(start) < _QUOTED:
            start += chunk[:_QUOTED]
        for data in events.feed(chunk) if chunk else events.close():
            if events.plain and data.startswith(b"<"):
                raise errors.from_page(data)
            reader.feed(data)
            if reader.done:
                return start
        if not chunk:
            return start


def _reply(reader: ReplyReader, start: bytes) -> Reply:
    try:
        return reader.reply()
    except NoReply as error:
        said = errors.quote(start.decode(errors="replace"), 200)
        seen = f"It began: {said}" if said else "It was empty."
        raise ModelError(
            f"{error} Check the base URL, and that the server speaks this model's wire. {seen}", "unavailable"
        ) from None
