"""HTML as plain text that keeps its headings, lists, tables, code and links.

A converter that builds a tree, such as markdownify, overflows the stack on unclosed tags and takes
quadratic time on a long numbered list. This one reads the page in a single pass.
"""

import re
from contextlib import suppress
from html.parser import HTMLParser
from urllib.parse import urljoin

_UNREAD = {"script", "style", "template", "svg", "iframe", "nav", "select"}
_PARAGRAPHS = {
    "p", "title", "table", "ul", "ol", "dl", "blockquote", "section", "article", "main", "hr", "pre",
}  # fmt: skip
_LINES = {"div", "br", "tr", "li", "dt", "dd", "header", "footer", "aside", "form", "figure", "summary"}
_HEADINGS = {f"h{level}": "#" * level + " " for level in range(1, 7)}


def readable(html: str, url: str) -> str:
    page = _Page(url)
    # The parser raises at a `<![` that it does not know, and at a character's number that is too long.
    html = re.sub(r"&#\d{100,};?", "\ufffd", re.sub(r"<!\[+", "<!", html))
    # No `close()`: on a page of unfinished tags it takes quadratic time. The last tag flushes the text.
    page.feed(html + "<p>")
    return "".join(page.pieces).strip()


class _Page(HTMLParser):
    def __init__(self, url: str) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._url = url
        self._unread: list[str] = []  # one kind of tag, once for each level
        self._code = False
        self._gap = ""  # owed before the next text
        self._marker = ""
        self._link: tuple[str, int] | None = None

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if self._unread or tag in _UNREAD:
            self._unread += [tag] if self._unread[:1] in ([], [tag]) else []
            return
        self._break(tag)
        values = dict(attrs)
        if tag in _HEADINGS or tag == "li":
            self._marker = _HEADINGS.get(tag, "- ")
        elif tag in ("td", "th") and "\n" not in self._gap:
            self._gap = " | "
        elif tag == "pre":
            self._write("```\n")
            self._code = True
        elif tag == "img" and values.get("alt"):
            self._write(f"[image: {values['alt']}]")
        elif (
            tag == "a"
            and not self._code
            and not (href := values.get("href") or "#").startswith(("#", "javascript:", "data:"))
        ):
            with suppress(ValueError):
                self._link = urljoin(self._url, href), len(self.pieces) + 1

    def handle_endtag(self, tag: str) -> None:
        if self._unread:
            if self._unread[-1] == tag:
                self._unread.pop()
            return
        if tag == "a" and self._link:
            (href, first), self._link = self._link, None
            if first < len(self.pieces):
                self.pieces[first] = f"[{self.pieces[first]}"
                self.pieces.append(f"]({href})")
        elif tag == "pre" and self._code:
            self._code, self._gap = False, ""
            self._write("```" if self.pieces[-1].endswith("\n") else "\n```")
        self._break(tag)

    def handle_data(self, data: str) -> None:
        if self._unread:
            return
        if self._code:
            self._write(data)
            return
        text = re.sub(r"\s+", " ", data)
        if text[:1] == " ":
            self._gap = self._gap or " "
        if text.strip():
            self._write(text.strip())
            self._gap = " " if text[-1] == " " else ""

    def _break(self, tag: str) -> None:
        if tag in _PARAGRAPHS or tag in _HEADINGS:
            self._gap = "\n\n"
        elif tag in _LINES and self._gap != "\n\n":
            self._gap = "\n"

    def _write(self, text: str) -> None:
        self.pieces += [self._gap + self._marker, text]
        self._gap = self._marker = ""
