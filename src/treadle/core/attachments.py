"""The files that go with an answer. A journal holds their bytes once, and all else names them by digest."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from posixpath import basename, splitext

from treadle.core.errors import ToolError
from treadle.core.events import Attached, Event
from treadle.core.markup import UNSAFE
from treadle.core.outcomes import Attachment

MOST_FILES = 20
MOST_BYTES = 15_000_000  # in all. As base64 that is under the 25 MB that most mail servers take
_LONGEST_NAME = 120  # bytes


def listed(digests: Mapping[str, str], contents: Mapping[str, bytes]) -> tuple[Attachment, ...]:
    """From each file's path and digest. Raises `ToolError` if they are too many or too large together."""
    if len(digests) > MOST_FILES:
        raise ToolError(f"An answer takes at most {MOST_FILES} attached files. Put them in one archive.")
    if (size := sum(len(contents[digest]) for digest in digests.values())) > MOST_BYTES:
        raise too_large("The attached files have", size)
    taken: dict[str, int] = {}
    return tuple(
        Attachment(_unique_name(path, taken), len(contents[digest]), digest, path)
        for path, digest in digests.items()
    )


def too_large(subject: str, size: int) -> ToolError:
    return ToolError(f"{subject} {size:,} bytes, and an answer takes at most {MOST_BYTES:,} in all.")


def read(journal: Iterable[Event], wanted: Iterable[Attachment]) -> dict[str, bytes]:
    """Their bytes, by name. A name is made safe again, since the journal may be from someone's file."""
    contents = {each.sha256: each.data for each in journal if isinstance(each, Attached) and each.data}
    taken: dict[str, int] = {}
    return {_unique_name(each.name, taken): contents.get(each.sha256, b"") for each in wanted}


def _unique_name(path: str, taken: dict[str, int]) -> str:
    """One that is plain text in a header, and a new, visible file in any folder on any system.

    `taken` has the number of each name's last copy.
    """
    name = re.sub(r'[\t\\:*?"<>|]', "_", UNSAFE.sub("_", basename(path))).strip(". ")
    stem, suffix = splitext(name or "file")
    stem, suffix = _cut(stem, _LONGEST_NAME - 20), _cut(suffix, 16)
    name = first = (stem + suffix).rstrip(". ")
    while _folded(name) in taken:
        taken[_folded(first)] += 1
        name = f"{stem}-{taken[_folded(first)]}{suffix}".rstrip(". ")
    taken[_folded(name)] = 1
    return name


def _folded(name: str) -> str:
    """Some file systems tell neither case nor the forms of an accent apart."""
    return unicodedata.normalize("NFC", name).casefold()


def _cut(text: str, most: int) -> str:
    return text.encode()[:most].decode(errors="ignore")
