"""The authorities that this machine trusts, and one of a run's own, which only its sandbox trusts."""

import os
import re
import ssl
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path

from anyio.streams.buffered import BufferedByteStream
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from treadle.core.addresses import address_of

# Each of these names a file of authorities for some programs.
CA_VARIABLES = (
    "SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS", "CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE", "DENO_CERT", "NIX_SSL_CERT_FILE",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE", "HTTPLIB2_CA_CERTS", "npm_config_cafile", "NPM_CONFIG_CAFILE",
)  # fmt: skip
HANDSHAKE = b"\x16"  # the first byte that a TLS client sends

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
_PEM = serialization.Encoding.PEM
_HOOK_LOCK = threading.Lock()


def authority_files() -> tuple[Path, ...]:
    """The system's, and those that the environment names."""
    names = [ssl.get_default_verify_paths().cafile, *map(os.environ.get, CA_VARIABLES)]
    return tuple(dict.fromkeys(Path(name).absolute() for name in names if name and os.path.isfile(name)))


def trusting_context() -> ssl.SSLContext:
    return _trusting(_certificates(), ssl.get_default_verify_paths().capath)


@cache
def _trusting(certificates: bytes, folder: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=certificates.decode() or None, capath=folder)
    context.set_alpn_protocols(["http/1.1"])
    return context


def _certificates() -> bytes:
    """Nothing else in those files is taken, as one may also hold a key."""
    found: list[bytes] = []
    for file in authority_files():
        with suppress(OSError):
            found += _CERTIFICATE.findall(file.read_bytes())
    return b"".join(each + b"\n" for each in dict.fromkeys(found))


class Authority:
    """Its key is only ever in memory."""

    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _named(f"Treadle sandbox {os.urandom(4).hex()}")
        signs = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        self._certificate = self._sign(self._name, self._key, x509.BasicConstraints(True, 0), signs)

    def bundle(self) -> bytes:
        """All that a command should trust."""
        return self._certificate + _certificates()

    def context_for(self, names: list[str]) -> ssl.SSLContext:
        """For a server with these names."""
        key = ec.generate_private_key(ec.SECP256R1())
        alternatives = [x509.IPAddress(a) if (a := address_of(n)) else x509.DNSName(n) for n in names]
        certificate = self._sign(
            _named("Treadle sandbox proxy"),
            key,
            x509.BasicConstraints(False, None),
            x509.SubjectAlternativeName(alternatives),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        )
        private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        with open(os.memfd_create("certificate"), "wb", buffering=0) as file:  # `ssl` loads only files
            file.write(certificate + private)
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context

    def _sign(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> bytes:
        now, public = datetime.now(UTC), key.public_key()
        serial, start, end = x509.random_serial_number(), now - timedelta(days=1), now + timedelta(days=365)
        builder = x509.CertificateBuilder(self._name, subject, public, serial, start, end)
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(public),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        )
        for extension in (*extensions, *identifiers):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


async def server_name(client: BufferedByteStream) -> str | None:
    """The name in a client's TLS hello, which is left unread. Raises `ssl.SSLError` if it is no hello."""
    names: list[str | None] = []
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = lambda _, name, __: names.append(name)
    incoming, read = ssl.MemoryBIO(), b""
    handshake = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    while not names:
        incoming.write(data := await client.receive(1 << 20))
        read += data
        try:
            with _catching_odd_names(names):
                handshake.do_handshake()
        except ssl.SSLError as error:  # it has no certificate, so it fails once it has read the name
            if not (names or (isinstance(error, ssl.SSLWantReadError) and len(read) < 65536)):
                raise
    client.feed_data(read)
    return names[0]


@contextmanager
def _catching_odd_names(names: list[str | None]) -> Iterator[None]:
    """`ssl` gives a name that is not ASCII only to the process's hook, which prints a traceback."""

    def hook(fault: "sys.UnraisableHookArgs") -> None:
        if isinstance(fault.exc_value, UnicodeDecodeError) and threading.get_ident() == thread:
            names.append(fault.exc_value.object.decode("ascii", "backslashreplace"))
        else:
            usual(fault)

    with _HOOK_LOCK:
        thread, usual, sys.unraisablehook = threading.get_ident(), sys.unraisablehook, hook
        try:
            yield
        finally:
            sys.unraisablehook = usual
