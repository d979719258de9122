"""Whether the proxy may connect to a host, and the connection: direct, or through the machine's own proxy."""

import asyncio
import base64
import socket
import ssl
from collections.abc import Collection
from contextlib import suppress

import anyio
import h11
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteStream
from anyio.streams.tls import TLSStream
from yarl import URL

from treadle.core.addresses import Address, address_of, is_public, is_special
from treadle.core.errors import ConfigError
from treadle.core.sandbox import Host
from treadle.tools.sandbox.http import BROKEN, Headers, Peer
from treadle.tools.sandbox.tls import trusting_context
from treadle.util.network import proxy_for
from treadle.util.threads import in_thread

_CONNECT_TIME = 30.0  # seconds, in all
_ADDRESS_TIME = 8.0  # for each address, if there is another to try


class Refused(Exception):
    """The request went nowhere. The text is for the model and the journal."""

    def __init__(self, target: object, why: str, status: int = 403) -> None:
        super().__init__(f"The sandbox {'refused' if status == 403 else 'could not reach'} {target}: {why}.")
        self.status = status


def require_listed(network: Collection[Host], target: Host) -> None:
    """This comes before any lookup, since a name can itself carry data out."""
    if not any(host.covers(target) for host in network):
        raise Refused(target, "it is not in the `network` list")


def _may_connect(network: Collection[Host], target: Host, address: Address) -> bool:
    """A private address must be listed, or belong to a name that is listed with no wildcard.

    Whoever owns a name can point it anywhere, so only `localhost` may lead to this machine's loopback.
    """
    names = {host.name for host in network if host.port in (None, target.port)}
    if is_public(address) or str(address) in names:
        return True
    return target.name in names and not is_special(address) and address.is_loopback == target.is_loopback


async def connect(
    network: Collection[Host], target: Host, *, tls: bool = False, http: bool = False
) -> tuple[ByteStream, Headers | None]:
    """A stream to the target. Raises `Refused`.

    With `http` it may end at the machine's proxy instead, and then comes with the headers for that.
    """
    require_listed(network, target)
    try:
        async with asyncio.timeout(_CONNECT_TIME):
            # Loopback means this machine, and a credential for it may be in clear text.
            url = URL(f"{'http' if http else 'https'}://{target}")
            proxy = None if target.is_loopback else proxy_for(url)
            if proxy is None:
                stream = await _first(await _addresses(network, target), target)
            else:
                stream = await _to_proxy(network, target, proxy)
                if http:
                    return stream, _authorization(proxy)
                stream = await _tunnel(stream, target, proxy)
            return await _secured(stream, target.name) if tls else stream, None
    except ssl.SSLCertVerificationError as error:
        raise Refused(target, f"its certificate is not trusted ({error.verify_message})", 502) from None
    except socket.gaierror:
        raise Refused(target, "the name was not found", 502) from None
    except ConfigError as error:
        raise Refused(target, str(error).rstrip("."), 502) from None
    except (*BROKEN, ValueError):
        raise Refused(target, "no connection could be made", 502) from None


async def resolve(name: str) -> list[str]:
    found = await in_thread(lambda: socket.getaddrinfo(name, None, type=socket.SOCK_STREAM))
    return [str(each[4][0]) for each in found]


async def dial(address: str, port: int) -> ByteStream:
    return await anyio.connect_tcp(address, port)


async def _addresses(network: Collection[Host], target: Host) -> list[str]:
    """The name is looked up once, and only these are connected to, so a second answer changes nothing."""
    found = [target.name] if address_of(target.name) else await resolve(target.name)
    addresses = list(dict.fromkeys(filter(None, map(address_of, found))))
    if not (allowed := [str(each) for each in addresses if _may_connect(network, target, each)]):
        raise Refused(target, f"its address, {found[0]}, is private and is not in the `network` list")
    return allowed


async def _first(addresses: list[str], target: Host) -> ByteStream:
    assert target.port is not None
    for address in addresses[:-1]:
        try:
            return await asyncio.wait_for(dial(address, target.port), _ADDRESS_TIME)
        except OSError:
            continue
    return await dial(addresses[-1], target.port)


async def _to_proxy(network: Collection[Host], target: Host, proxy: URL) -> ByteStream:
    """That proxy looks the name up itself, and this machine may be unable to. What can be checked, is."""
    with suppress(socket.gaierror):
        await _addresses(network, target)
    assert proxy.raw_host is not None
    stream = await _first(await resolve(proxy.raw_host), Host(proxy.raw_host, proxy.port))
    return await _secured(stream, proxy.raw_host) if proxy.scheme == "https" else stream


async def _tunnel(stream: ByteStream, target: Host, proxy: URL) -> ByteStream:
    peer = Peer(buffered := BufferedByteStream(stream), h11.CLIENT)
    headers = [(b"Host", str(target).encode()), *_authorization(proxy)]
    try:
        request = h11.Request(method="CONNECT", target=str(target), headers=headers)
        await peer.send(request, h11.EndOfMessage())
        if (status := (await peer.response()).status_code) >= 300:
            raise Refused(target, f"this machine's own proxy answered {status}", 502)
    except BaseException:
        await stream.aclose()
        raise
    buffered.feed_data(peer.state.trailing_data[0])
    return buffered


def _authorization(proxy: URL) -> Headers:
    login = base64.b64encode(f"{proxy.user or ''}:{proxy.password or ''}".encode())
    return [(b"Proxy-Authorization", b"Basic " + login)] if proxy.user or proxy.password else []


async def _secured(stream: ByteStream, name: str) -> ByteStream:
    try:
        context = await in_thread(trusting_context)
        return await TLSStream.wrap(stream, hostname=name, ssl_context=context, standard_compatible=False)
    except BaseException:
        await stream.aclose()
        raise
