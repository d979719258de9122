"""Names that every provider accepts, the same for the same list in whatever order it comes."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence

_LIMIT = 64


def full_name(server: str, tool: str) -> str:
    return f"{server}__{tool}"


def assign(keys: Sequence[tuple[str, ...]]) -> list[str]:
    """A different name for each different key: a server, a tool, and anything more that sets it apart."""
    cleaned = [re.sub(r"^(?=[0-9-])|[^A-Za-z0-9_-]", "_", full_name(*key[:2])) for key in keys]
    untouched = [len(key) == 2 and name == full_name(*key) for key, name in zip(keys, cleaned, strict=True)]
    claims = Counter(cleaned)
    owners = Counter(name for name, own in zip(cleaned, untouched, strict=True) if own)
    kept = {
        key: name
        for key, name, own in zip(keys, cleaned, untouched, strict=True)
        if len(name) <= _LIMIT and (claims[name] == 1 or (own and owners[name] == 1))
    }
    taken = set(kept.values())
    return [kept.get(key) or _marked(name, key, taken) for key, name in zip(keys, cleaned, strict=True)]


def _marked(name: str, key: tuple[str, ...], taken: set[str]) -> str:
    stem = name if len(name) <= _LIMIT - 9 else f"{name[:24]}_{name[-30:]}"  # both ends say something
    mark = ascii(key)
    while True:
        mark = hashlib.sha256(mark.encode()).hexdigest()
        if (marked := f"{stem}_{mark[:8]}") not in taken:
            taken.add(marked)
            return marked
