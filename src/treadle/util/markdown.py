"""A model's Markdown as HTML that runs nothing, loads nothing and hides none of its words."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import zip_longest

from markdown_it import MarkdownIt
from markdown_it.common.normalize_url import normalizeLink
from markdown_it.token import Token
from markupsafe import Markup, escape

from treadle.util.characters import exact

LONGEST = 50_000  # characters; parsing is slow, so a longer text is shown as it is
_SHORT_CELL = 24  # characters; a narrow screen would set a longer cell one word to a line

# With a name before "@", an address would seem to go to one host and go to another.
_LINK = re.compile(r"https?://[^/?#@\\\s]+(?:[/?#]|\Z)|mailto:", re.IGNORECASE)
_PLAIN = {"paragraph_open", "paragraph_close", "text", "softbreak"}
_JSON = re.compile(r'\s*(?:\{\s*"|\[\s*[{"])')


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return _LINK.match(url) is not None

    def normalizeLink(self, url: str) -> str:
        return url  # `_html` does it, after the words of the source have been counted

    def normalizeLinkText(self, link: str) -> str:
        return link


# A reference's definition and an entity would each show something other than what is written.
# Each open bracket costs time for every level that may be nested.
_PARSER = _Parser("js-default", {"maxNesting": 20}).disable(["reference", "entity"])


@lru_cache(maxsize=64)
def markdown(text: str) -> Markup | None:
    """None if the text is better shown as it is: it has no formatting, or rendering would lose some of it."""
    if len(text) > LONGEST or _JSON.match(text):
        return None
    tokens = list(_flat(_PARSER.parse(text)))
    if all(token.type in _PLAIN for token in tokens):
        return None
    shown = "".join(f"{each.content}{each.info}{''.join(map(str, each.attrs.values()))}" for each in tokens)
    if any(map(str.isalnum, Counter(text) - Counter(shown))):  # such as cells beyond a table's header
        return None
    return Markup("".join(_html(tokens)))


def _flat(tokens: Sequence[Token]) -> Iterator[Token]:
    for token, after in zip_longest(tokens, tokens[1:]):
        if token.type == "td_open":
            token.meta["is_long"] = len(after.content) > _SHORT_CELL
        yield from _flat(token.children or ()) if token.type == "inline" else [token]


def _html(tokens: Sequence[Token]) -> Iterator[str]:
    """No attribute is copied from a token, so each that a page gets is written here."""
    link = Token("", "", 0)
    for token in tokens:
        match token.type:
            case "text":
                yield exact(token.content)
            case "softbreak" | "hardbreak":
                yield "<br>\n"
            case "code_inline":
                yield f"<code>{exact(token.content)}</code>"
            case "fence" | "code_block":
                language = f"<small>{exact(token.info)}</small>" * bool(token.info)
                yield f"<pre>{language}<code>{exact(token.content)}</code></pre>"
            case "link_open":
                link, address = token, escape(_address(token))
                yield f'<a href="{address}" rel="noopener noreferrer nofollow" target="_blank">'
            case "link_close":
                is_bare = link.markup == "autolink" and link.attrs["href"] == _address(link)
                yield "</a>" if is_bare else f"</a>{_destination(link)}"
            case "image":
                yield f"[Image, not loaded: {exact(token.content)}]{_destination(token)}"
            case "heading_open" | "heading_close":  # below the page's own headings
                tag = f"h{min(int(token.tag[1]) + 2, 6)}"
                yield f"<{tag}>" if token.nesting > 0 else f"</{tag}>\n"
            case "list_item_open" if token.info:  # a browser would number it anew
                yield f'<li value="{int(token.info)}">'
            case "table_open":
                yield '<div class="table" tabindex="0"><table>'
            case "table_close":
                yield "</table></div>\n"
            case "th_open" | "td_open" if classes := _cell_classes(token):
                yield f'<{token.tag} class="{classes}">'
            case _ if not token.hidden:
                yield f"<{token.tag}>" if token.nesting >= 0 else f"</{token.tag}>" + "\n" * token.block


def _cell_classes(token: Token) -> str:
    side = str(token.attrs.get("style", "")).partition(":")[2]
    return f"{side} long".strip() if token.meta.get("is_long") else side


def _address(token: Token) -> str:
    """In ASCII, so that a host cannot pass for another."""
    return normalizeLink(str(token.attrs.get("href") or token.attrs.get("src", "")))


def _destination(token: Token) -> str:
    where = f"{_address(token)} {token.attrs.get('title', '')}".strip()
    return f' <span class="destination">({exact(where)})</span>'
