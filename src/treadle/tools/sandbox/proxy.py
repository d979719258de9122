"""The only way out of a sandbox: an HTTP proxy for the listed hosts.

A tunnel is passed on unread, unless its host has a credential. Then the proxy is the other end of it, and
makes each request anew. It follows no redirect, so each one is a new request that is checked again.
"""

import asyncio
import re
import zlib
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from functools import cached_property

import h11
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteStream
from anyio.streams.tls import TLSStream

from treadle.core.sandbox import Host, Sandbox, host_of
from treadle.core.truncation import shorten
from treadle.tools.sandbox import routes, tls
from treadle.tools.sandbox.credentials import Credentials
from treadle.tools.sandbox.http import BROKEN, Headers, Peer
from treadle.tools.sandbox.routes import Refused
from treadle.util import tasks

_ABSOLUTE = re.compile(rb"(?i)(https?)://([^/?#]*)/?(.*)")
_HOP_BY_HOP = {
    b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"te", b"trailer", b"upgrade",
    b"expect",
}  # fmt: skip
# These could have a credential echoed in pieces or compressed, or sent on to another host.
_NOT_WITH_CREDENTIALS = {b"range", b"request-range", b"accept-encoding", b"forwarded", b"x-forwarded-host"}
_LINGER = 2.0  # seconds


class Proxy:
    def __init__(self, sandbox: Sandbox, report: Callable[[Refused], None]) -> None:
        self._network, self._report = sandbox.network, report
        self.credentials = Credentials(sandbox)

    @cached_property
    def authority(self) -> tls.Authority:
        return tls.Authority()

    async def serve(self, stream: ByteStream, targets: Sequence[Host] = ()) -> None:
        """With `targets`, the client has connected straight to the loopback port that they all name."""
        client = BufferedByteStream(stream)
        async with stream:
            try:
                if targets:
                    await self._tunnel(client, targets, await self._unread(targets))
                else:
                    await self._requests(client, (), secure=False)
            except Refused as refusal:
                self._report(refusal)
            except (*BROKEN, zlib.error):
                return
            with suppress(*BROKEN):  # closing with bytes unread would reset it, and lose our last ones
                await stream.send_eof()
                async with asyncio.timeout(_LINGER):
                    async for _ in stream:
                        pass

    async def _unread(self, targets: Sequence[Host]) -> ByteStream | None:
        """The far end of a tunnel, if it is one to pass on unread."""
        routes.require_listed(self._network, targets[0])
        if any(map(self.credentials.are_for, targets)):
            return None
        return (await routes.connect(self._network, targets[0]))[0]

    async def _tunnel(
        self, client: BufferedByteStream, targets: Sequence[Host], server: ByteStream | None
    ) -> None:
        if server is not None:
            async with server:
                await _relay(client, server, targets)
        elif await _starts_tls(client, targets):
            context = self.authority.context_for([each.name for each in targets])
            inner = await TLSStream.wrap(client, ssl_context=context, standard_compatible=False)
            await self._requests(BufferedByteStream(inner), targets, secure=True)
        else:
            await self._requests(client, targets, secure=False)

    async def _requests(self, stream: BufferedByteStream, targets: Sequence[Host], *, secure: bool) -> None:
        """Those to the proxy itself or, with `targets`, those within a tunnel."""
        client = Peer(stream, h11.SERVER)
        while isinstance(request := await client.receive(), h11.Request):
            try:
                if request.method == b"CONNECT" and not targets:
                    return await self._connect(client, stream, _target(request.target, 443))
                await self._exchange(client, request, *_destination(request, targets, secure=secure))
            except Refused as refusal:
                self._report(refusal)  # before the command can end
                return await _explain(client, request, refusal)
            if client.state.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                break
            client.state.start_next_cycle()
        return None

    async def _connect(self, client: Peer, stream: BufferedByteStream, target: Host) -> None:
        await client.receive()  # the request's end
        server = await self._unread([target])
        with suppress(*BROKEN):  # the tunnel finds that out, and closes its far end
            await client.send(h11.Response(status_code=200, headers=[], reason=b"Connection established"))
        stream.feed_data(client.state.trailing_data[0])
        await self._tunnel(stream, [target], server)

    async def _exchange(
        self, client: Peer, request: h11.Request, target: Host, path: bytes, secure: bool
    ) -> None:
        """One request, on a connection of its own."""
        guarded = self.credentials.are_for(target)
        headers = [
            (name, self.credentials.put_in(name, value, target, tls=secure))
            for name, value in _passed_on(request, _NOT_WITH_CREDENTIALS if guarded else set())
        ]
        headers += [(b"Connection", b"close"), *([(b"Accept-Encoding", b"identity")] if guarded else [])]
        if not any(name == b"host" for name, _ in request.headers):  # HTTP/1.0
            headers.append((b"Host", str(target).encode()))
        stream, for_proxy = await routes.connect(self._network, target, tls=secure, http=not secure)
        async with stream:
            if for_proxy is not None:
                path, headers = f"http://{target}".encode() + path, headers + for_proxy
            server = Peer(stream, h11.CLIENT)
            await server.send(h11.Request(method=request.method, target=path, headers=headers))
            if client.state.they_are_waiting_for_100_continue:
                await client.send(h11.InformationalResponse(status_code=100, headers=[]))
            upload = asyncio.create_task(_upload(client, server))  # a server may answer before it has all
            try:
                await self._download(server, client, target if guarded else None, request.method)
            finally:
                await tasks.stop([upload])

    async def _download(self, server: Peer, client: Peer, guarded: Host | None, method: bytes) -> None:
        response, body = await server.response(), server.body()
        headers, reason = _passed_on(response, set()), response.reason
        if guarded is not None:
            if method != b"HEAD":  # a placeholder has another length than its credential
                headers = _passed_on(response, {b"content-length", b"content-encoding"})
                body = self._without_credentials(_decoded(body, response, guarded))
            take_out = self.credentials.take_out
            headers, reason = [(take_out(name), take_out(value)) for name, value in headers], take_out(reason)
        await client.send(h11.Response(status_code=response.status_code, headers=headers, reason=reason))
        await _send_body(body, client)

    async def _without_credentials(self, body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        held = b""
        async for data in body:
            ready, held = self.credentials.split(held + data)
            yield ready
        yield self.credentials.take_out(held)


def _target(authority: bytes, default_port: int | None) -> Host:
    host = host_of(text := authority.decode("latin-1"))
    if host is None or "*" in host.name:
        raise Refused(ascii(shorten(text.rpartition("@")[2], 80)), "it is not a host")
    return Host(host.name, host.port or default_port)


def _destination(request: h11.Request, targets: Sequence[Host], *, secure: bool) -> tuple[Host, bytes, bool]:
    """The host and path of a request, and whether it takes TLS. All that names the host must agree."""
    path, absolute = request.target, _ABSOLUTE.fullmatch(request.target)
    if absolute and not targets:
        path, secure = b"/" + absolute[3], absolute[1].lower() == b"https"
        targets = [_target(absolute[2], 443 if secure else 80)]
    elif not (targets and path.startswith(b"/")):
        raise Refused(targets[0] if targets else "a request", "its first line is not one for a proxy")
    header = dict(request.headers).get(b"host")
    named = targets[0] if header is None else _target(header, targets[0].port)
    if named not in targets:
        raise Refused(targets[0], f"the request's Host header names {named}")
    return named, path, secure


def _passed_on(message: h11.Request | h11.Response, dropped: set[bytes]) -> Headers:
    dropped = dropped | _HOP_BY_HOP
    if b"transfer-encoding" in dict(message.headers):  # with both, two parsers may find different ends
        dropped.add(b"content-length")
    return [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]


def _decoded(body: AsyncIterator[bytes], response: h11.Response, target: Host) -> AsyncIterator[bytes]:
    """A host may compress though it was asked not to. What cannot be searched is not passed on."""
    codings = [value.lower() for name, value in response.headers if name == b"content-encoding"]
    if codings in ([], [b"identity"]):
        return body
    if codings in ([b"gzip"], [b"deflate"]):
        return _inflated(body)
    raise Refused(f"the reply of {target}", "it is compressed in a way that could hide a credential")


async def _inflated(body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Raises `zlib.error` if it is cut short. A gzip body may hold several streams, one after another."""
    inflater = None
    async for data in body:
        while data or (inflater and not inflater.eof):
            if inflater is None or inflater.eof:
                inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
            piece = inflater.decompress(data, 1 << 18)
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if not (piece or data):
                break
            yield piece
    if inflater and not inflater.eof:
        raise zlib.error


async def _send_body(body: AsyncIterator[bytes], peer: Peer) -> None:
    async for data in body:
        if data:
            await peer.send(h11.Data(data))
    await peer.send(h11.EndOfMessage())


async def _upload(client: Peer, server: Peer) -> None:
    try:
        await _send_body(client.body(), server)
    except BROKEN:
        if client.state.their_state is h11.ERROR:  # the rest will never come, so no reply will
            await server.stream.aclose()


async def _explain(client: Peer, request: h11.Request, refusal: Refused) -> None:
    if client.state.our_state is h11.SEND_RESPONSE:
        text = f"{refusal}\n".encode()
        headers = [
            ("Content-Type", "text/plain"),
            ("Content-Length", str(len(text))),
            ("Connection", "close"),
        ]
        await client.send(h11.Response(status_code=refusal.status, headers=headers))
        await client.send(*([] if request.method == b"HEAD" else [h11.Data(text)]), h11.EndOfMessage())


async def _starts_tls(client: BufferedByteStream, targets: Sequence[Host]) -> bool:
    """Raises `Refused` if it does so for another name, which a shared server would answer to."""
    client.feed_data(await client.receive(1 << 20))
    if not client.buffer.startswith(tls.HANDSHAKE):
        return False
    name = await tls.server_name(client)
    if name is not None and (named := _target(name.encode(), targets[0].port)) not in targets:
        raise Refused(targets[0], f"the TLS handshake names {named.name}")
    return True


async def _relay(client: BufferedByteStream, server: ByteStream, targets: Sequence[Host]) -> None:
    """Until the server has no more to say. In some protocols it speaks first."""

    async def send() -> None:
        with suppress(*BROKEN):
            await _starts_tls(client, targets)
            async for data in client:
                await server.send(data)
        with suppress(*BROKEN, NotImplementedError):  # the latter within TLS to this machine's proxy
            await server.send_eof()

    async def receive() -> None:
        async for data in server:
            await client.send(data)

    sending, receiving = asyncio.create_task(send()), asyncio.create_task(receive())
    try:
        for each in asyncio.as_completed([sending, receiving]):
            await each
            if receiving.done():
                break
    finally:
        await tasks.stop([sending, receiving])
