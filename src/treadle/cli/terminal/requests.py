"""A request, shown whole: a person approves exactly what they read."""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.cli.terminal import words
from treadle.cli.terminal.output import command_line
from treadle.cli.terminal.styled import Line, Span, Style, block, dim
from treadle.core.origins import explain
from treadle.core.outcomes import Attachment, Request, RequestKind
from treadle.util.words import attachment

_BAR = Span("│ ", "yellow")
_HEADS: dict[RequestKind, str] = {
    "approval": "Approval needed",
    "uncertain": "Uncertain call",
    "question": "Question",
    "review": "Review needed",
}
_REPLIES: dict[RequestKind, tuple[str, ...]] = {
    "approval": ("approve {}", "approve {} --set NAME=VALUE", "deny {} --reason TEXT"),
    "uncertain": ("approve {}", "deny {} --reason TEXT"),
    "question": ("answer {} TEXT", "deny {}"),
    "review": (
        "review {} approve",
        "review {} approve --answer TEXT",
        "review {} retry --note TEXT",
        "review {} reject",
    ),
}
_EXPIRED = "expired"
_DIFF: dict[str, Style] = {"+": "green", "-": "red", "@": "cyan"}


def describe(request: Request) -> list[Line]:
    reviewer, expiry = f"for {request.reviewer}" if request.reviewer else "", _expiry(request)
    run = f"{'dry run' if request.dry_run else 'run'} {request.run[:8]}"
    facts = words.dotted(request.agent, run, f"request {request.id}", reviewer, expiry)
    if request.kind in ("question", "review"):
        body = [*block(request.text), *attached(request.run, request.attachments)]
        if request.preview:
            body += [[], *block(f"Escalated with this note: {request.preview}", "yellow")]
    else:
        body = [[Span(request.tool or "", "bold")], *_arguments(request.arguments)]
        if request.preview:
            body += [[], *diff(request.preview)]
        if request.diff:
            body += [[], [Span("Changes in the workspace", "bold")], *diff(request.diff), []]
        body += block(request.text, "dim" if request.kind == "approval" else "yellow")
        for origin in request.origins:
            body += block(explain(origin), "yellow")
            body += [[dim("    ┆ "), Span(origin.passage)]] if origin.passage else []
    if request.edit_error:
        body += block(f"The edit was not taken: {request.edit_error}", "red")
    head = [Span(f"╭ {_HEADS[request.kind]}", "yellow"), dim(f" · {facts}")]
    return [head, *([_BAR, *line] for line in body)]


def attached(run: str, files: Sequence[Attachment]) -> list[Line]:
    lines: list[Line] = [[dim("Attached: "), attachment(each)] for each in files]
    return lines and [*lines, [dim("To save: "), Span(command_line("attachments", run, "-o FOLDER"), "bold")]]


def with_commands(request: Request) -> list[Line]:
    commands = [reply.format(request.id) for reply in _REPLIES[request.kind]]
    if _expiry(request) == _EXPIRED:
        commands = [f"resume {request.run}"]
    *others, last = [Span(command_line(each), "bold") for each in commands]
    return [
        *describe(request),
        [Span("│", "yellow")],
        *([_BAR, each] for each in others),
        [Span("╰ ", "yellow"), last],
    ]


def _expiry(request: Request) -> str:
    if request.expires is None:
        return ""
    left = request.expires - time.time()
    return f"expires in {words.span_of(left)}" if left > 0 else _EXPIRED


def _arguments(arguments: Mapping[str, Any]) -> list[Line]:
    lines: list[Line] = []
    for name, value in arguments.items():
        label = Span(f"  {name}:", "cyan")
        if isinstance(value, str) and "\n" in value:
            lines += [[label], *([dim("    ┆ "), Span(line)] for line in _lines(value))]
        elif isinstance(value, str) and value == value.strip() and value:
            lines.append([label, f" {value}"])
        else:
            lines.append([label, f" {json.dumps(value, ensure_ascii=False)}"])
    return lines


def diff(text: str) -> list[Line]:
    return [[Span(line, _DIFF.get(line[:1], ""))] for line in _lines(text)]


def _lines(text: str) -> list[str]:
    """Split at newlines alone, so that a carriage return is seen."""
    return text.removesuffix("\n").split("\n")
