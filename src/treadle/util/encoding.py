"""Which encoding a file's bytes are in.

The search program imports this, so it imports nothing else of Treadle.
"""

import codecs
import io
from contextlib import suppress
from typing import BinaryIO, NamedTuple

BOM = "\ufeff"
SAMPLE = 10_000_000  # bytes; the encoding of a larger file is told from its start

_HEAD = 8192  # bytes in which a NUL means UTF-16, UTF-32 or no text at all
_NOT_FOR_FILES = ("idna", "punycode", "raw-unicode-escape", "unicode-escape", "undefined")


class Encoding(NamedTuple):
    """`name` is a codec that keeps a byte order mark as a character, so that text can be saved as it was."""

    name: str
    guessed: bool = False

    @property
    def label(self) -> str:
        return f"{self.name} (a guess)" if self.guessed else self.name

    @property
    def note(self) -> str:
        """A line to add to a tool's result."""
        return f"\n[Encoding: {self.label}. To correct it, set `encoding`.]" if self.guessed else ""

    def decode(self, data: bytes) -> str:
        """As `reader` reads it."""
        return self.reader(io.BytesIO(data)).read()

    def reader(self, file: BinaryIO) -> io.TextIOWrapper:
        """The file from its start, with plain newlines, no byte order mark, and U+FFFD for invalid bytes."""
        file.seek(0)
        text = io.TextIOWrapper(file, self.name, "replace")
        if text.read(1) != BOM:
            text.seek(0)
        return text


def detect(data: bytes, *, partial: bool = False) -> Encoding | None:
    """None if `data` is not text. `partial` data may end in the middle of a character."""
    # Valid UTF-8 needs no guess, and chardet takes some of it, such as a log with colours, for binary.
    if b"\0" not in data[:_HEAD]:
        with suppress(UnicodeDecodeError):
            codecs.getincrementaldecoder("utf-8")().decode(data, final=not partial)
            return Encoding("utf-8")
    import chardet

    name = chardet.detect(data, max_bytes=len(data), prefer_superset=True, compat_names=False)["encoding"]
    if name is None:
        return None
    codec = named(name, data).name
    return Encoding(codec, guessed=codec != "utf-8" and not data[:4].decode(codec, "ignore").startswith(BOM))


def detect_file(file: BinaryIO, stated: str = "") -> Encoding | None:
    """The encoding that the caller `stated`, or else the one that `detect` finds."""
    file.seek(0)
    data = file.read(_HEAD)
    if stated:
        return named(stated, data)
    if b"\0" not in data:  # a binary file is not read further
        data += file.read(SAMPLE - _HEAD)
    return detect(data, partial=bool(file.read(1)))


def named(name: str, head: bytes = b"") -> Encoding:
    """The encoding of this name, for a file that starts with `head`. Raises `LookupError`."""
    try:
        codec = codecs.lookup(name).name.removesuffix("-sig")
        if codec in _NOT_FOR_FILES:
            raise LookupError
        "a".encode(codec)  # fails for a codec that is not for text, such as base64
    except (LookupError, ValueError):
        raise LookupError(f"There is no encoding {name[:40]!r}. Give one such as utf-8 or cp1252.") from None
    if codec in ("utf-16", "utf-32"):
        codec += "-be" if head.startswith(BOM.encode(f"{codec}-be")) else "-le"
    return Encoding(codec)
