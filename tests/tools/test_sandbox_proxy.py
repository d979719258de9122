"""The proxy on seeded, damaged traffic. Both of its ends are in memory, so nothing is looked up or sent."""

import gzip
import random
import ssl
from contextlib import suppress

import anyio
import h11
import pytest
from anyio.abc import ByteStream

from treadle.tools.sandbox import routes
from treadle.tools.sandbox.options import sandbox_of
from treadle.tools.sandbox.proxy import Proxy

# `ssl` itself reports a handshake's name that is not ASCII, before any code of ours is called.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

SECRET, LONGER = b"made-up/0kT3n+Qx81", b"made-up/0kT3n+Qx81:and-its-tail"
SANDBOX = {
    "network": ["api.test:80", "open.test"],
    "credentials": {"BOT": "api.test:80", "ALL": "api.test:80"},
}
GET = b"GET http://api.test/ HTTP/1.1\r\nHost: api.test\r\n\r\n"
NOISE = [
    b"\r\n",
    b"\n",
    b"\0",
    b"\xff",
    b" ",
    b":",
    b"@",
    b"[",
    b"*",
    b"/",
    b".",
    b"-1",
    b"9" * 30,
    b"other.test",
]
NOISE += [b"Content-Length: 3\r\n", b"Transfer-Encoding: chunked\r\n", b"Host: open.test\r\n", b"a" * 70]


class End(ByteStream):
    """Says `data` in pieces of `size` bytes, and keeps what it is sent."""

    def __init__(self, data, size):
        self.pieces, self.heard = [data[at : at + size] for at in range(0, len(data), size)][::-1], b""

    async def receive(self, max_bytes=65536):
        await anyio.lowlevel.checkpoint()
        if not self.pieces:
            raise anyio.EndOfStream
        return self.pieces.pop()

    async def send(self, item):
        self.heard += item

    async def send_eof(self):
        pass

    async def aclose(self):
        pass


@pytest.fixture
def proxy(monkeypatch):
    monkeypatch.setenv("BOT", SECRET.decode())
    monkeypatch.setenv("ALL", LONGER.decode())
    return Proxy(sandbox_of(SANDBOX), lambda refusal: str(refusal).encode())


@pytest.fixture
def exchange(monkeypatch, proxy):
    """Gives what the client heard, and what each host did."""

    async def run(request, reply, size):
        servers = []

        async def connect(network, target, **_):
            routes.require_listed(network, target)
            servers.append((str(target), server := End(reply, size)))
            return server, None

        monkeypatch.setattr(routes, "connect", connect)
        with anyio.fail_after(30):
            await proxy.serve(client := End(request, size))
        return client.heard, [(name, server.heard) for name, server in servers]

    return run


def reply_of(body, *headers):
    return b"\r\n".join([b"HTTP/1.1 200 OK", *headers, b"Content-Length: %d" % len(body), b"", body])


def body_of(reply):
    """Raises `h11.RemoteProtocolError` if it was cut short."""
    client, body = h11.Connection(h11.CLIENT), b""
    client.send(h11.Request(method="GET", target="/", headers=[("Host", "a")]))
    for data in (reply, b""):
        client.receive_data(data)
    while not isinstance(event := client.next_event(), h11.EndOfMessage):
        body += getattr(event, "data", b"")
    return body


def hello(name):
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(
            ssl.MemoryBIO(), outgoing, False, name
        ).do_handshake()
    return outgoing.read()


def damaged(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([0, 1, 1, 2, 4])):
        at = chance.randrange(len(data) + 1)
        data[at : at + chance.choice([0, 0, 1, 5])] = chance.choice([*NOISE, b"", chance.randbytes(1)])
    return bytes(data)


@pytest.mark.parametrize("rounds", [300, pytest.param(40_000, marks=pytest.mark.slow)])
async def test_damaged_traffic_raises_nothing_and_a_credential_goes_only_to_its_host(proxy, exchange, rounds):
    chance, used = random.Random(1), 0
    key = b"Authorization: Bearer %s\r\n" % proxy.credentials.placeholders["BOT"].encode()
    requests = [
        each.replace(b"HOST", host).replace(b"KEY", key)
        for host in (b"api.test:80", b"open.test:80", b"other.test:80")
        for each in (
            b"GET http://HOST/a?b HTTP/1.1\r\nHost: HOST\r\nKEY\r\n" * 2,
            b"HEAD http://HOST HTTP/1.0\r\nKEY\r\n",
            b"PUT http://HOST/ HTTP/1.1\r\nHost: HOST\r\nKEYExpect: 100-continue\r\n"
            b"Content-Length: 2\r\n\r\nhi",
            b"POST http://HOST/ HTTP/1.1\r\nHost: HOST\r\nTransfer-Encoding: chunked\r\n\r\n"
            b"2\r\nhi\r\n0\r\nKEY\r\n",
            b"CONNECT HOST HTTP/1.1\r\nHost: HOST\r\n\r\nGET / HTTP/1.1\r\nHost: HOST\r\nKEY\r\n",
            b"CONNECT HOST HTTP/1.1\r\nHost: HOST\r\n\r\n" + hello("api.test"),
        )
    ]
    replies = [
        reply_of(SECRET, b"X-Seen: " + SECRET),
        reply_of(gzip.compress(SECRET, mtime=0), b"Content-Encoding: gzip"),
        b"HTTP/1.1 103 Early\r\n\r\nHTTP/1.1 204 %s\r\n\r\n" % SECRET,
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
        b"4\r\n%s\r\nE\r\n%s\r\n0\r\n\r\n" % (SECRET[:4], SECRET[4:]),
    ]
    for _ in range(rounds):
        request, reply = damaged(chance.choice(requests), chance), damaged(chance.choice(replies), chance)
        heard, hosts = await exchange(request, reply, chance.choice([7, 40, 4000]))
        assert all(SECRET not in sent for name, sent in hosts if name != "api.test:80"), request
        if all(name == "api.test:80" for name, _ in hosts):
            assert SECRET not in heard, reply
        used += any(SECRET in sent for _, sent in hosts)
    assert used > rounds / 20


@pytest.mark.parametrize("size", [1, 5, len(SECRET), 1000])
async def test_a_credential_that_starts_with_another_is_taken_out_whole(proxy, exchange, size):
    short, long = (proxy.credentials.placeholders[name].encode() for name in ("BOT", "ALL"))
    heard, _ = await exchange(GET, reply_of(b"%s%s %s" % (LONGER, SECRET, LONGER)), size)
    assert body_of(heard) == b"%s%s %s" % (long, short, long)


@pytest.mark.parametrize("size", [1, 1000])
async def test_a_compressed_reply_arrives_whole_or_is_seen_to_be_cut(exchange, size):
    async def passed_on(body):
        return body_of((await exchange(GET, reply_of(body, b"Content-Encoding: gzip"), size))[0])

    large = b"a" * 600_000
    assert await passed_on(gzip.compress(large) + gzip.compress(b"end")) == large + b"end"
    assert await passed_on(b"") == b""
    with pytest.raises(h11.RemoteProtocolError):
        await passed_on(gzip.compress(large)[:-20])


async def test_a_handshake_whose_name_is_not_ascii_goes_nowhere(exchange):
    request = b"CONNECT open.test:443 HTTP/1.1\r\nHost: a\r\n\r\n" + hello("a.test").replace(
        b"a.test", b"\xff.test"
    )
    _, hosts = await exchange(request, b"x" * 5000, 1)
    assert hosts == [("open.test:443", b"")]
