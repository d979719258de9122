"""The `fetch` toolset: a page from the public internet, as text."""

import asyncio
import re
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Any

import aiohttp
from msgspec.structs import replace
from w3lib import encoding as web_encoding
from yarl import URL

from treadle.core.addresses import address_of, is_public
from treadle.core.errors import ConfigError, ToolError
from treadle.core.messages import Marks, Media
from treadle.core.ports.tool import Arguments, Site, Subjects, Toolbox
from treadle.core.rules import matches
from treadle.core.truncation import shorten
from treadle.tools.builtin.html_text import readable
from treadle.tools.results import media_type
from treadle.tools.toolbox import StaticToolbox, builtin_tool
from treadle.util.encoding import Encoding
from treadle.util.text import listed
from treadle.util.threads import in_thread

SECONDS = 30.0
_MAX_REDIRECTS = 10
_LONGEST_URL = 16_000  # characters
# It changes nothing, but whoever owns the address reads it.
_MARKS = Marks(untrusted=True, read_only=True, destinations=("url",))
_HEADERS = {"User-Agent": "treadle", "Accept": "text/markdown, text/html;q=0.9, */*;q=0.8"}


@dataclass(frozen=True)
class Fetch:
    """`allow` holds the private hosts, addresses and networks that may be reached."""

    starts_nothing = True  # so replay may open it

    allow: Sequence[str] | str = ()
    max_bytes: int = 5_000_000

    def __post_init__(self) -> None:
        if self.max_bytes < 1:
            raise ConfigError("The 'max_bytes' of 'fetch' must be above zero.")
        for entry in listed(self.allow):
            if not _network(entry) and not re.fullmatch(r"[\w.-]+", entry):
                raise ConfigError(
                    f"'fetch' cannot allow '{entry}'. Give a host name, an address or a network, with no "
                    "scheme or port: wiki.internal, 127.0.0.1 or 10.0.0.0/8."
                )

    @asynccontextmanager
    async def open(self, site: Site) -> AsyncIterator[Toolbox]:
        async def fetch(url: str, encoding: str = "") -> str | Media:
            """Get a web page as readable text. Also reads JSON, plain text, images and PDFs."""
            return await self._fetch(url, encoding, whole=False)

        async def for_scripts(url: str, encoding: str = "") -> str | Media:
            return await self._fetch(url, encoding, whole=True)

        tool = builtin_tool(fetch, _MARKS, subjects=_subjects, idempotent=True)
        yield StaticToolbox([replace(tool, for_scripts=builtin_tool(for_scripts))])

    async def _fetch(self, url: str, encoding: str, *, whole: bool) -> str | Media:
        """With `whole`, it gives all of the page and no note, or fails."""
        if encoding and not web_encoding.resolve_encoding(encoding):
            raise ToolError(f"No page is in '{shorten(encoding, 40)}'. Give one such as utf-8 or cp1252.")
        try:
            async with asyncio.timeout(SECONDS):
                return await self._follow(_parse(url), encoding, whole)
        except TimeoutError:
            raise ToolError(f"{url} did not arrive within {SECONDS:g} s.") from None
        except (aiohttp.ClientError, OSError, UnicodeError) as error:
            raise ToolError(f"{url} could not be fetched: {shorten(str(error), 300)}") from None

    async def _follow(self, url: URL, encoding: str, whole: bool) -> str | Media:
        for _ in range(_MAX_REDIRECTS + 1):
            async with self._get(url) as response:
                location = response.headers.get("Location")
                if response.status not in (301, 302, 303, 307, 308) or not location:
                    return await self._content(response, encoding, whole)
            source, url = url, _parse(location, url)
            if _server(url) != _server(source):
                if address_of(_host(url)) and not self._reachable(_host(url), _host(url)):
                    raise ToolError(f"{source} redirects to {url}. {_refusal(url)}")
                # The gate allowed one host. Another needs a call, and a decision, of its own.
                elsewhere = f"{source} redirects to another host. Fetch that address to go on: {url}"
                if whole:
                    raise ToolError(elsewhere)
                return elsewhere
        raise ToolError(f"{url} was reached after {_MAX_REDIRECTS} redirects, and redirects again.")

    @asynccontextmanager
    async def _get(self, url: URL) -> AsyncIterator[aiohttp.ClientResponse]:
        opened: list[bool] = []

        def checked_socket(info: tuple[Any, ...]) -> socket.socket:
            """Sees the very address that is connected to, so a second DNS answer changes nothing."""
            opened.append(self._reachable(_host(url), info[4][0]))
            if not opened[-1]:
                raise PermissionError
            return socket.socket(*info[:3])

        connector = aiohttp.TCPConnector(resolver=aiohttp.ThreadedResolver(), socket_factory=checked_socket)
        try:
            async with (
                aiohttp.ClientSession(connector=connector, headers=_HEADERS) as session,
                session.get(url, allow_redirects=False) as response,
            ):
                yield response
        except aiohttp.ClientConnectorError:
            if opened and not any(opened):
                raise ToolError(_refusal(url)) from None
            raise

    def _reachable(self, host: str, peer: str) -> bool:
        address = address_of(peer)
        return address is not None and (
            is_public(address)
            or any(
                address in network if (network := _network(entry)) else entry.lower().rstrip(".") == host
                for entry in listed(self.allow)
            )
        )

    async def _content(self, response: aiohttp.ClientResponse, encoding: str, whole: bool) -> str | Media:
        body = bytearray()
        while len(body) <= self.max_bytes and (chunk := await response.content.read(65536)):
            body += chunk
        data, cut = bytes(body[: self.max_bytes]), len(body) > self.max_bytes
        kind = media_type(data)
        if cut and (kind or whole) and response.ok:
            raise ToolError(f"{response.url} is larger than the limit of {self.max_bytes:,} bytes.")
        if kind and response.ok:
            return Media(kind, data, response.url.name)
        header = f"charset={encoding}" if encoding else response.headers.get("Content-Type")
        text, note = await in_thread(_decode, data, header, str(response.url))
        binary = "\0" in text[:8192] and not response.charset
        if "html" in response.content_type or re.match(r"(?i)\s*<(!doctype html|html)", text):
            text = await in_thread(readable, text, str(response.url))
        if not response.ok:
            said = f"{response.status} {response.reason}. {'' if binary else shorten(text, 1000)}"
            raise ToolError(f"{response.url} answered {said.strip()}")
        if binary:
            raise ToolError(f"{response.url} is {response.content_type}, which cannot be shown as text.")
        if whole:
            return text
        return (f"{text}\n[Cut at {self.max_bytes:,} bytes.]" if cut else text or "(no text)") + note


def _parse(text: str, base: URL | None = None) -> URL:
    if len(text) > _LONGEST_URL:
        raise ToolError(f"An address may have at most {_LONGEST_URL:,} characters.")
    try:
        url = (base.join(URL(text)) if base else URL(text.strip())).with_fragment(None)
        valid = url.scheme in ("http", "https") and url.host and url.port
    except (ValueError, IndexError):  # yarl raises the second for some misplaced brackets
        valid = False
    if not valid:
        raise ToolError(f"'{shorten(text, 200)}' is not a full http:// or https:// address.")
    if url.user is not None or url.password is not None:  # `https://good.example@evil.example`
        raise ToolError("An address with a user name or password cannot be fetched.")
    return url


def _host(url: URL) -> str:
    return (url.raw_host or "").rstrip(".")


def _server(url: URL) -> tuple[str, int | None]:
    """Another port may be another's server, unless the move is from http to https."""
    return _host(url).removeprefix("www."), None if url.is_default_port() else url.port


def _network(entry: str) -> IPv4Network | IPv6Network | None:
    try:
        return ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        return None


def _refusal(url: URL) -> str:
    return f"Refused: {_host(url)} is a private address. Only the `allow` option of `fetch` can open it."


def _subjects(arguments: Arguments) -> Subjects:
    url = _parse(arguments["url"])
    host = f"[{_host(url)}]" if ":" in _host(url) else _host(url)
    port = "" if url.is_default_port() else f":{url.port}"
    paths = dict.fromkeys([url.raw_path_qs, re.sub("//+", "/", url.path_qs)])
    aliases = [f"{scheme}{host}{path}" for scheme in ("http://", "https://", "") for path in paths]
    site = f"{url.scheme}://{host}{port}"

    def by_domain(pattern: str) -> list[str]:
        """As in Claude Code's `WebFetch(domain:example.com)`."""
        kind, _, domain = pattern.partition(":")
        return ["*"] if kind == "domain" and matches(domain.strip().lower(), host) else []

    return Subjects(
        (site + url.raw_path_qs,),
        (arguments["url"], host, *aliases),
        readings=by_domain,
        synonyms=by_domain,
        similar=lambda part: None if "*" in site else f"{site}/*",
    )


def _decode(data: bytes, content_type: str | None, url: str) -> tuple[str, str]:
    """The text as a browser reads it, and a line to add to the result if its encoding was guessed."""
    name, text = web_encoding.html_to_unicode(content_type, data, url=url)
    certain = (
        name == "utf-8"
        or web_encoding.read_bom(data)[0]
        or web_encoding.http_content_type_encoding(content_type)
        or web_encoding.html_body_declared_encoding(data)
    )
    return text, Encoding(name, guessed=not certain).note
