"""What our Slack messages look like.

Words that are not ours go only into the `text` elements of rich text, which Slack shows as they are: it
finds no mention, link or markup in them.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import msgspec

from treadle.config.service import ToSlack
from treadle.core.calls import derive_id
from treadle.core.closure import Closure
from treadle.core.outcomes import Request
from treadle.core.truncation import shorten
from treadle.service.delivery import formatting
from treadle.util import words

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

Block = dict[str, Any]

PART = 3000  # characters of an answer in one message
# Slack states no limit for all the blocks of a message, but refuses them from about 13,000 characters.
_ROOM = 9000  # bytes of JSON, for what a request is about
NOTE = "note"  # the id of the text field, and of its block
_WIDEST = 100  # characters of a table that is lined up

_FIELDS = {"question": "Your answer", "review": "Note, if you send it back, reject it or escalate it"}


def escaped(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def answer(text: str) -> list[Block]:
    """One part of it. Markup can take more room than the text."""
    formatted = _markdown(text)
    return [formatted if _size(formatted) <= _ROOM else plain(text)]


def notice(fields: Mapping[str, Any]) -> list[Block]:
    return [plain(shorten(formatting.headline(fields), 2000)), _footer(fields["run"], fields.get("url"))]


def plain(text: str, **style: bool) -> Block:
    return _rich(_section([_text(words.safe_lines(text), **style)]))


def is_long(request: Request) -> bool:
    """Its message then has only the start, and all of it is a file in the thread."""
    return _size(_facts(request)) > _ROOM


def reference(request: Request, target: str) -> str:
    """What a button names. Ids alone would also fit a run that was deleted and started again."""
    return f"{request.id} {target} {derive_id(request.created)}"


def request_message(
    target: ToSlack, identity: str, request: Request, closure: Closure | None, url: str | None
) -> list[Block]:
    fields = formatting.all_fields(request)
    blocks = [plain(formatting.asks(fields), bold=True)]
    if target.gets_drafts and is_long(request):
        start = _rich(_preformatted(f"{formatting.facts(fields)[:1000]}…"))
        blocks += [start, _context("*This is only the start.* All of it is in a file in the thread.")]
    elif target.gets_drafts:
        blocks.append(_facts(request))
    if closure is not None:
        blocks += _settled(closure, target.gets_drafts)
    elif target.approvers:
        blocks += _controls(target, reference(request, identity), request)
    else:
        blocks.append(_context(f"`{formatting.command_for(request.kind, request.id)}`"))
    expires = request.expires if closure is None else None
    return [*blocks, _footer(request.run, url and f"{url}/inbox/{request.id}", expires)]


def _settled(closure: Closure, gets_drafts: bool) -> Iterator[Block]:
    """With what the person wrote or changed, since the message still shows what was asked."""
    yield plain(shorten(words.closed(closure), 400), bold=True)
    if gets_drafts and (decision := closure.decision):
        said = [
            decision.text,
            decision.arguments and formatting.call("Changed to:", decision.arguments),
            decision.unset and f"Left out: {', '.join(decision.unset)}",
            decision.answer and f"Corrected to:\n{decision.answer}",
        ]
        if text := words.safe_lines("\n".join(each for each in said if isinstance(each, str) and each)):
            yield _rich(_preformatted(text[:500] + "…" * (len(text) > 500)))


def _facts(request: Request) -> Block:
    fields = formatting.all_fields(request)
    if request.kind not in ("review", "question") or len(request.text) > _ROOM:
        return _rich(_preformatted(formatting.facts(fields)))
    rest = formatting.facts(fields | {"text": ""})
    return _rich(*_markdown(request.text)["elements"], *([_preformatted(rest)] if rest else []))


def _controls(target: ToSlack, value: str, request: Request) -> Iterator[Block]:
    reviewer = (request.reviewer or "").lower()
    if users := [user for user, name in target.approvers.items() if name.lower() == reviewer]:
        yield _context(f"Escalated to {' '.join(f'<@{user}>' for user in users[:10])}.")
    elif request.reviewer:
        yield plain(f"Escalated to {shorten(request.reviewer, 100)}, who is no approver here.")
        return
    yield {
        "type": "input",
        "block_id": NOTE,
        "optional": True,
        "label": _label(_FIELDS.get(request.kind, "Reason, if you say no")),
        "element": {"type": "plain_text_input", "action_id": NOTE, "multiline": True},
    }
    elements: list[Block] = [
        {"type": "button", "action_id": verb, "text": _label(label), "value": value}
        | ({} if place else {"style": "primary"})
        for place, (verb, label) in enumerate(formatting.BUTTONS[request.kind].items())
    ]
    names = sorted({name for name in target.approvers.values() if name.lower() != reviewer})
    if request.kind == "review" and len(set(target.approvers.values())) > 1:
        options = [{"text": _label(name), "value": f"{value} {name}"} for name in names[:100]]
        menu = {"type": "static_select", "action_id": "escalate", "placeholder": _label("Escalate to…")}
        elements.append(menu | {"options": options})
    yield {"type": "actions", "elements": elements}


def _footer(run: str, page: str | None, expires: float | None = None) -> Block:
    parts = [f"<{escaped(page)}|Open in the console>" if page else f"`treadle show {escaped(run)}`"]
    if expires is not None:
        parts.append(f"Expires <!date^{int(expires)}^{{date_short_pretty}} {{time}}|{words.in_utc(expires)}>")
    return _context(" · ".join(parts))


def _markdown(text: str) -> Block:
    """Headings, bold and code. All else, a link's address included, stays as it was written."""
    text = words.safe_lines(text)
    lines, parts, tokens = text.split("\n"), list[Block](), _parser().parse(text)
    for index, token in enumerate(tokens):
        if token.level or token.map is None:
            continue
        if token.type in ("fence", "table_open"):
            written = lines[slice(*token.map)]
            bare = [line for line in written if not (token.type == "fence" and _is_fence(line, token.markup))]
            parts.append(_preformatted("\n".join(bare if token.type == "fence" else _lined_up(bare))))
            continue
        spans = [*_spans(tokens[index + 1], is_heading=token.type == "heading_open")]
        if parts and parts[-1]["type"] == "rich_text_section":
            parts[-1]["elements"] += [_text("\n\n"), *spans]
        elif spans:
            parts.append(_section(spans))
    return _rich(*parts) if parts else plain(text)


def _lined_up(table: list[str]) -> list[str]:
    """With each column's cells padded to one width, unless the lines would then wrap."""
    head, _, *body = (re.split(r"\s*(?<!\\)\|\s*", line.strip().removeprefix("|").lstrip()) for line in table)
    widths = [max(map(len, column)) for column in zip_longest(head, *body, fillvalue="")]
    rows = [head, ["-" * width for width in widths], *body]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return lines if max(map(len, lines)) <= _WIDEST else table


def _is_fence(line: str, marks: str) -> bool:
    """With no more than a language's name after it."""
    return re.fullmatch(rf"\s*{marks}(?:py|python|sh|bash|json|yaml|sql|diff|text)?\s*", line) is not None


def _spans(inline: Any, *, is_heading: bool) -> Iterator[Block]:
    if is_heading:
        yield _text(inline.content, bold=True)
        return
    # Taken from the source and not from the tokens, which drop a nested list's indentation.
    for index, piece in enumerate(re.split(r"(`[^`\n]+`|\*\*[^\s*][^*\n]*(?<!\s)\*\*)", inline.content)):
        if index % 2:
            yield _text(piece[1:-1], code=True) if piece[0] == "`" else _text(piece[2:-2], bold=True)
        elif piece:
            yield _text(piece)


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    return MarkdownIt("zero").enable(["heading", "fence", "table"])


def _text(text: str, **style: bool) -> Block:
    return {"type": "text", "text": text or " "} | ({"style": style} if style else {})


def _section(elements: list[Block]) -> Block:
    return {"type": "rich_text_section", "elements": elements}


def _preformatted(text: str) -> Block:
    return {"type": "rich_text_preformatted", "elements": [_text(text)]}


def _rich(*elements: Block) -> Block:
    return {"type": "rich_text", "elements": list(elements)}


def _context(ours: str) -> Block:
    return {"type": "context", "elements": [{"type": "mrkdwn", "text": ours, "verbatim": True}]}


def _label(text: str) -> Block:
    return {"type": "plain_text", "text": text}


def _size(block: Block) -> int:
    return len(msgspec.json.encode(block))
