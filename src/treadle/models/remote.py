"""A model behind HTTP: one attempt, on any wire."""

import asyncio
from contextlib import suppress

import aiohttp
from yarl import URL

from treadle.core.errors import ConfigError, ModelError
from treadle.core.messages import Reply, View
from treadle.core.ports.model import Emit
from treadle.core.text import shorten
from treadle.models import faults, http
from treadle.models.prices import Listing, look_up
from treadle.models.providers import Endpoint
from treadle.models.sse import Events
from treadle.models.wire import Reader, Target, Wire

_MAX_ERROR = 2**16  # bytes of an error's body that are read
_DRAIN = 0.25  # seconds to wait for the end of a finished body, so that its connection can be used again


class Remote:
    def __init__(self, target: Target, endpoint: Endpoint, wire: Wire) -> None:
        self.name = target.name
        self.target, self.endpoint, self._wire = target, endpoint, wire
        base, _, query = endpoint.base.partition("?")
        try:
            url = URL(wire.url(base.rstrip("/"), target)).extend_query(query)
        except ValueError:
            raise ConfigError(f"{endpoint.host} is not an HTTP address. Check the base URL.") from None
        self.secrets = tuple(secret for secret in (endpoint.key, url.password) if secret)
        self.headers = {"Content-Type": "application/json", "User-Agent": "treadle", **endpoint.headers}
        self.url = url.with_user(None) if "Authorization" in self.headers else url
        self.route = http.Route(url)

    @property
    def listing(self) -> Listing:
        return look_up(self.endpoint.provider.priced_as, self.target.model, self.endpoint.base)

    async def reply(self, view: View, emit: Emit) -> Reply:
        try:
            return await self._exchange(view, emit)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._explained(self.route.explain(error, self.endpoint.host)) from None
        except ModelError as error:
            raise self._explained(error) from None

    async def _exchange(self, view: View, emit: Emit) -> Reply:
        body = self._wire.encode(self.target, view)
        headers = self.headers | self._wire.headers(self.target, view)
        # aiohttp's idle timer starts once the body is sent, and a stuck server may never take it.
        async with asyncio.timeout(self.route.idle and self.route.idle + (self.route.connect or 0)):
            response = await http.session().post(self.url, data=body, headers=headers, **self.route.options)
        async with response:
            if response.status >= 300:
                raise faults.from_response(response.status, response.headers, await start_of(response))
            reader = self._wire.reader(self.target, emit)
            await _read(response.content, reader)
            return reader.reply()

    def _explained(self, error: ModelError) -> ModelError:
        message = f"{self.name}: {error}{self._advice(error)}"
        for secret in self.secrets:  # servers quote a key that they reject
            if len(secret) >= 8:
                message = message.replace(secret, "[secret]")
        error.args = (message,)
        return error

    def _advice(self, error: ModelError) -> str:
        if error.fault == "auth":
            variable = self.endpoint.variable
            return f" Check {variable}." if variable else f" Set {self.endpoint.provider.keys[0]}."
        if error.fault == "quota":
            return " Add credit or raise the quota with the provider, then resume the run."
        if isinstance(error, faults.NotServed):
            return f" Check the model's name, and the base URL ({self.endpoint.host})."
        return ""


async def start_of(response: aiohttp.ClientResponse) -> bytes:
    """As much of a short body as arrives."""
    body = b""
    with suppress(aiohttp.ClientError):
        while len(body) < _MAX_ERROR and (more := await response.content.read(_MAX_ERROR)):
            body += more
    return body


async def _read(content: aiohttp.StreamReader, reader: Reader) -> None:
    events = Events()
    while True:
        chunk = await content.readany()
        for data in events.feed(chunk) if chunk else events.close():
            if events.plain and data.startswith(b"<"):
                title = shorten(faults.page_title(data[:_MAX_ERROR].decode(errors="replace")), 100)
                raise ModelError(f"the server sent a web page ({title}). Check the base URL.", "unavailable")
            reader.feed(data)
            if reader.done:
                return await _drain(content)
        if not chunk:
            return None


async def _drain(content: aiohttp.StreamReader) -> None:
    if not content.is_eof():
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(_DRAIN):
                while await content.readany():
                    pass
