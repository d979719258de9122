"""What a pattern looks like to a person, whatever an editor, a keyboard or a web page made of it."""

import re
import unicodedata
from functools import lru_cache
from itertools import islice, product
from typing import Literal

from treadle.core.regex import regex

QUOTES = "\"'`"

_MAX_SPELLINGS = 64
_ASCII = {
    **dict.fromkeys("\u2018\u2019\u201a\u201b\u2032\u2039\u203a\u02bc\u00b4", "'"),
    **dict.fromkeys("\u201c\u201d\u201e\u201f\u2033\u00ab\u00bb", '"'),
    **dict.fromkeys("\u2217\u204e\u2731", "*"),
    **dict.fromkeys("\u2044\u2215", "/"),
    "\u2212": "-",
    "\u2800": " ",
    **dict.fromkeys("\u034f\u115f\u1160\u3164\uffa0", ""),
    **dict.fromkeys(map(chr, range(0xFE00, 0xFE10)), ""),  # variation selectors
}
_LONG_DASH = regex("[\u2012-\u2015]")
_CHOICES = regex(r"\{([\w./*-]*(?:, ?[\w./*-]*)+)\}")
_SEPARATOR = regex(r"(?:\||,(?!\d{3}\b))(?![^\[({]*[\])}])")  # not in 1,000, nor inside brackets
_MANY_MARKS = regex(r"((?:[^\w\x00-\x7f]|[\uff9e\uff9f]){64})")


def normalized(form: Literal["NFC", "NFD", "NFKC"], text: str) -> str:
    """A row of accents takes time by the square of its length, so a long one is done in pieces."""
    pieces = [text] if text.isascii() else _MANY_MARKS.split(text)
    return "".join([unicodedata.normalize(form, each) for each in pieces])


def plain(text: str) -> str:
    """With ASCII punctuation, single spaces, composed accents and nothing invisible."""
    text = text.translate({ord(each): _plain(each) for each in set(text)})
    return " ".join(normalized("NFC", text).split())


def folded(text: str) -> str:
    """The same for any two texts that a reader would call the same."""
    if text.isascii() and text.isprintable():
        return " ".join(text.lower().split())
    return plain(normalized("NFKC", plain(text)).casefold())


def trimmed(text: str) -> str:
    """Without the quotes, spaces and invisible characters at its ends."""
    return text.strip("".join(each for each in set(text) if plain(each) in QUOTES))


@lru_cache(maxsize=4096)
def spellings(pattern: str) -> tuple[str, ...]:
    """The plain patterns that this one may stand for."""
    if re.fullmatch(r"\*([^\w\s*]+|\s+)\*", pattern):  # it is about those very characters
        return ()
    # An editor makes a long dash of one hyphen or of two.
    text = plain(_LONG_DASH.sub("{-,--}", pattern))
    found = [plain(pattern), *expanded(text, _CHOICES, ", ?")]
    found += [each[1:-1].strip() for each in found if re.fullmatch(rf"([{QUOTES}])((?!\1).)*\1", each)]
    return tuple(dict.fromkeys(found))


def expanded(text: str, choices: re.Pattern[str], separator: str) -> list[str]:
    """The text with each of its choices made in every way."""
    pieces = [re.split(separator, piece) if n % 2 else [piece] for n, piece in enumerate(choices.split(text))]
    return list(map("".join, islice(product(*pieces), _MAX_SPELLINGS)))


def items(pattern: str) -> list[str]:
    """The items of a plain pattern that looks like a list, such as `.env, *.pem`, `[a, b]` or `a|b`."""
    if re.fullmatch(r"\*[^*|]*\*", pattern):  # a phrase to look for
        return []
    inner = pattern[1:-1] if re.fullmatch(r"[\[({][^\[\](){}]*[\])}]", pattern) else pattern
    pieces = [trimmed(piece) for piece in _SEPARATOR.split(inner)]
    if all(re.fullmatch(r"[^ ;]+((; ?| or )[^ ;]+)*", piece) for piece in pieces):
        pieces = [trimmed(each) for piece in pieces for each in re.split(";| or ", piece)]
    return pieces if pieces != [pattern] and all(re.search(r"\w", piece) for piece in pieces) else []


def _plain(character: str) -> str:
    if character in _ASCII:
        return _ASCII[character]
    if character.isspace():
        return " "
    if unicodedata.decomposition(character).startswith(("<wide>", "<small>")):
        return unicodedata.normalize("NFKC", character)
    return {"Pd": "-", "Cc": "", "Cf": "", "Cs": ""}.get(unicodedata.category(character), character)
