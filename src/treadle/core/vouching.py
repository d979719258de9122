"""Email addresses, links and host names in a text, and whether a text or a pattern names a value whole.

Everything here errs towards finding an address, and away from finding that a value was named.
"""

import re
from collections.abc import Iterator
from urllib.parse import unquote

from treadle.core.lookalikes import normalized, plain
from treadle.core.regex import regex
from treadle.core.rules import matches

SHORTEST_NUMBER = 7  # digits. Amounts, years and row numbers are in any text by chance.

_OPENING, _CLOSING = "([{'`\u2018\u201c\u00ab", ".,;:!?)]}'`\u2019\u201d\u00bb"
_GAP = r"""[\s<>"\u3001\u300c\u300d\uff08\uff09\uff0c\uff1a]|\]\(|\*\*"""
_GAPS = regex(_GAP)
_BEFORE = regex(rf"(?:\A|{_GAP})[(\[{{'`\u2018\u201c\u00ab]*\Z")
_AFTER = regex(rf"[.,;:!?)\]}}'`\u2019\u201d\u00bb\u3002]{{0,8}}(?:\Z|{_GAP})")
_COMMAS, _SEPARATOR = regex("[,;]"), regex("[,;] ?")

# Thai, Japanese, Chinese and Korean put no space between an address and the next word.
_UNSPACED = r"[\u0e01-\u0e5b\u3041-\u30ff\u3400-\u9fff\uac00-\ud7a3]"
_IDEOGRAPHIC_DOT = regex(rf"(?<!{_UNSPACED})\u3002(?!{_UNSPACED})|\u3002(?=[a-z])")
# What else may stand next to an email address or a link, as in `cc:ann@corp.com`.
_BEFORE_ADDRESS = regex(rf"(?:{_UNSPACED}|[\u2014\u3002]|(?:\A|[\s(<])[A-Za-z-]{{1,12}}[:=])\Z")
_AFTER_ADDRESS = regex(rf"(?<=[A-Za-z0-9])(?:\u3002?{_UNSPACED}++(?![./]\w)|[\u2014\u2026\uff01\uff1f])")
_AFTER_EMAIL = regex(r"[,;]|['\u2019]s\b")
_SITE = regex(r"https://((?:www\.[\w.-]+|[\w.-]+\.(?:com|org|net|edu|gov))(?:/\S*)?)", re.ASCII)
_HOME_PAGE = regex(r"(https?://[^/?#]+)/?")

_ADDRESS = regex(
    r"(?i):[/\\]{2}|(^|[=('])[/\\]{2,9}[\w\[]|\b(https?|mailto|tel|sms|data|javascript):\S|\S@[\w\[]"
    r"|\d(\.\d{1,3}){3}"
)
_DOTTED = regex(r"[^.]\.[^\W\d_]{2}")
# No top-level domain has one of these names.
_EXTENSIONS = (
    "bin|cfg|conf|cpp|css|csv|diff|docx?|gif|go|gz|html?|ics|ini|jpe?g|js|jsonl?|jsx|lock|log|odt|patch|pdf|"
    "png|pptx?|rb|rst|sql|svg|tar|toml|tsv|tsx?|txt|webp|xlsx?|xml|ya?ml"
)
# These are domains too, so a name with a label in front, which could carry data, is not taken for a file's.
_FILE = regex(rf"(?i)([\w.-]+\.({_EXTENSIONS})|[\w-]+\.(md|py|rs|sh))(:\d+){{0,2}}")
# Where such a text needs a space. Never after a link's host, which the next words could turn into another.
_UNSPACED_EDGE = regex(
    rf"{_UNSPACED}(?=https?://|[\w.+-]{{1,64}}@)"
    rf"|(?:@[\w.-]{{1,255}}+|https?://[\w.:-]{{1,255}}+/[!-~]{{0,500}}+|\.(?:{_EXTENSIONS}))"
    rf"(?<=\w)(?={_UNSPACED}|[\u3002\uff01\uff1f](?!\w))",
    re.ASCII,
)
_ATTRIBUTE = regex(r"""(?i)(?:href|src)\s*=\s*(?:"[^"]*"|'[^']*')""")
_ESCAPE = regex(r"\\u([0-9a-fA-F]{4})")
_EMAIL, _INNER_DOT = regex(r"[\w.+'-]+@[\w.-]+"), regex(r"\.(?=\w)")
_HOST = regex(r"(?:[^/@]*://|[^/]*@)?([^/?#:]*)")


def addresses_in(text: str) -> list[str]:
    """Also those that appear only once escapes are undone and invisible characters are left out."""
    found = list(_addresses(text))
    if (decoded := _decoded(text)) != text:
        known = {each for address in found for each in _addresses(_decoded(address))}
        found += [each for each in _addresses(decoded) if each not in known]
    return list(dict.fromkeys(found))


def _addresses(text: str) -> Iterator[str]:
    text = text if text.isascii() else _UNSPACED_EDGE.sub(r"\g<0> ", text)
    # An address has punctuation before its last character, which few words of prose do.
    unusual = dict.fromkeys([word for word in text.split() if not word[:-1].isalnum()])
    for word in _GAPS.split(" ".join(unusual)):
        for piece in [word] if "/" in word else _COMMAS.split(word):
            if _is_address(piece := piece.lstrip(_OPENING).rstrip(_CLOSING)):
                yield piece


def _is_address(word: str) -> bool:
    *folders, name = word.split("/")
    return bool(
        _ADDRESS.search(word)
        or any(map(_DOTTED.search, folders))
        or (_DOTTED.search(name) and not _FILE.fullmatch(name))
    )


def _decoded(text: str) -> str:
    import html  # its tables take half a megabyte

    text = _ESCAPE.sub(lambda found: chr(int(found[1], 16)), unquote(html.unescape(text)))
    if "=" in text:  # a browser leaves tabs and line breaks out of a link
        text = _ATTRIBUTE.sub(lambda found: re.sub(r"[\t\r\n]", "", found[0]), text)
    return text if text.isascii() else _IDEOGRAPHIC_DOT.sub(".", plain(normalized("NFKC", text)))


def without_links(text: str) -> str:
    """With each link spelt so that no chat fetches it for a preview, which would send out what it holds."""

    def spelt(word: str) -> str:
        if all(_EMAIL.fullmatch(each) for each in _addresses(word)):
            return word
        return _INNER_DOT.sub("[.]", word.replace("://", "[:]//"))

    return " ".join(map(spelt, text.split(" ")))


def listed_in(value: str) -> list[str]:
    """The email addresses of `a@b, c@d`. Any other value is one item."""
    items = _SEPARATOR.split(value)
    return items if "/" not in value and all("@" in each for each in items) else [value]


def is_too_short(value: str) -> bool:
    if any(map(str.isalpha, value)):
        return len(value) < 2
    return sum(map(str.isdigit, value)) < SHORTEST_NUMBER


def spellings(value: str) -> list[str]:
    """The ways to write one value. A home page's last slash is optional, and so is `https://`.

    Not before every name, though: `report.zip` is a file to the user, and a stranger may own that host.
    """
    if not value.startswith("http"):
        return [value]
    forms = [page[1], f"{page[1]}/"] if (page := _HOME_PAGE.fullmatch(value)) else [value]
    return [*forms, *(site[1] for each in forms if (site := _SITE.fullmatch(each)))]


def is_written(value: str, text: str) -> bool:
    """Whether the text holds exactly this value, and not as a part of a longer word, address or number."""
    start = text.find(value)
    while start >= 0:
        if _is_whole(value, text, start, start + len(value)):
            return True
        start = text.find(value, start + 1)
    return False


def _is_whole(value: str, text: str, start: int, end: int) -> bool:
    before, after = text[max(0, start - 2) : start], text[end : end + 2]
    in_groups = " " in value or not any(map(str.isalpha, value))  # as a phone or an account number may be
    if in_groups and (_goes_on(before + value[0]) or _goes_on(value[-1] + after)):
        return False
    is_email = "@" in value and "/" not in value
    is_address = value.isascii() and (_EMAIL.fullmatch(value) or value.startswith(("http://", "https://")))
    begins = (
        _BEFORE.search(text, max(0, start - 8), start)
        or (is_email and before.endswith((",", ";")))
        or (is_address and _BEFORE_ADDRESS.search(text, max(0, start - 14), start))
    )
    ends = (
        _AFTER.match(text, end)
        or (is_email and _AFTER_EMAIL.match(text, end))
        or (is_address and _AFTER_ADDRESS.match(text, end))
    )
    return bool(begins and ends)


def _goes_on(edge: str) -> bool:
    return len(edge) == 3 and edge[1] == " " and edge[::2].isdigit()


def stays_within(pattern: str, value: str) -> bool:
    """For a value that matches the pattern: whether no `*` stood for another host, folder or recipient.

    `*@corp.com` matches `eve@evil.com,ann@corp.com`, and `https://*.corp.com/*` matches
    `https://evil.com/.corp.com/`. Neither is what its author meant.
    """
    if "*" not in pattern:
        return True
    is_url, decoded = _host_end(value) is not None, _decoded(value)
    marks = ("://", "..", "\\") if is_url else ("://", "..", "\\", "@", ",", ";", "|")
    if not value.isprintable() or any(decoded.count(each) > pattern.count(each) for each in marks):
        return False
    # A mail server may pass `eve%evil.com@corp.com` and `evil.com!eve@corp.com` on.
    if "@" in value and not is_url and any(value.count(each) > pattern.count(each) for each in "%!"):
        return False
    if not any(map(str.isalnum, pattern)):
        return False
    if not (is_url or "@" in value or _is_address(_host(value))):
        return True
    wanted = _host(pattern).rstrip("*")
    wanted = wanted if wanted.startswith("*.") else wanted.lstrip("*")
    has_user = is_url and "@" in value[: _host_end(value)]
    return " " not in value and not has_user and wanted[-1:].isalnum() and matches(wanted, _host(value))


def _host_end(url: str) -> int | None:
    scheme, separator, rest = url.partition("://")
    return len(scheme + separator + rest.partition("/")[0]) if separator and scheme.isalnum() else None


def _host(text: str) -> str:
    found = _HOST.match(text)
    return found[1] if found else ""
