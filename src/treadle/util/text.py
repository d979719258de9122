"""Read what people write: files, durations, misspelt names and options."""

import re
from collections.abc import Iterable
from typing import Any

from treadle.core.errors import ConfigError
from treadle.util.encoding import detect


def decode(data: bytes, where: object) -> str:
    """Text that instructs or configures an agent, with plain newlines.

    A guessed encoding is refused, since a wrong guess would change a rule or a path unseen.
    """
    encoding = detect(data)
    if encoding and not encoding.guessed and "\0" not in (text := encoding.decode(data)):
        return text
    before = re.split("[\0\ufffd]", data.decode(errors="replace"), maxsplit=1)[0]
    line = before.count("\n") + 1
    hint = " (it holds NUL bytes)" if b"\0" in data else ""
    if encoding and encoding.guessed:
        hint = f" (it may be {encoding.name})"
    raise ConfigError(f"{where}:{line}: this is not UTF-8 text{hint}. Save the file as UTF-8.")


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, with a leading space, or nothing."""
    found = nearest(word, known)
    return f" Did you mean '{found}'?" if found else ""


def nearest(word: str, known: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    by_lower = {name.lower(): name for name in known}
    close = get_close_matches(word[:100].lower(), by_lower, n=1)
    return by_lower[close[0]] if close else None


def is_near(word: str, known: Iterable[str]) -> bool:
    """Whether it is so like a known word that it is surely meant as that."""
    from difflib import get_close_matches

    return bool(get_close_matches(word[:100], list(known), cutoff=0.8))


def pairs(given: Iterable[str]) -> dict[str, str]:
    """Each is written NAME=VALUE, as a label is."""
    found: dict[str, str] = {}
    for each in given:
        name, equals, value = each.partition("=")
        if not (name and equals):
            raise ConfigError(f"Write NAME=VALUE, such as user=12, not {each[:60]!r}.")
        if found.setdefault(name, value) != value:
            raise ConfigError(f"{name[:60]!r} is given twice.")
    return found


def listed(values: Any) -> tuple[Any, ...]:
    """An option that takes several values, where one, or none, may be given bare."""
    if values is None:
        return ()
    return tuple(values) if isinstance(values, list | tuple | set | frozenset) else (values,)
