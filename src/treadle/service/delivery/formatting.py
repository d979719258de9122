"""What deliveries and notices say. Only a `Done` carries an answer, and a draft goes only where asked for."""

from collections.abc import Mapping
from itertools import starmap
from typing import Any

import msgspec

from treadle.core.origins import explain
from treadle.core.outcomes import Done, Origin, Outcome, Request, RequestKind, Verb, Waiting
from treadle.core.truncation import shorten
from treadle.core.vouching import without_links
from treadle.service import draft_filter
from treadle.stores.outbox import ANSWER
from treadle.util.words import count, in_utc, pretty, safe, safe_lines

BUTTONS: dict[RequestKind, dict[Verb, str]] = {  # in Slack and behind a link. The first of each leads
    "approval": {"approve": "Approve", "deny": "Deny"},
    "uncertain": {"deny": "Do not repeat", "approve": "Run it again"},
    "question": {"answer": "Answer", "deny": "Decline"},
    "review": {"approve": "Approve", "retry": "Send back", "reject": "Reject"},
}
_COMMANDS = {"question": "answer {} TEXT", "review": "review {} approve"}


def outcome_fields(outcome: Outcome[Any], labels: Mapping[str, str]) -> dict[str, Any]:
    """The body of a delivery or a notice, and the data of the event that the outcome fires."""
    outcome = draft_filter.outcome(outcome)
    fields: dict[str, Any] = {
        "type": f"run.{outcome.name}",
        "run": outcome.run,
        "agent": outcome.agent,
        "outcome": outcome.name,
        "turns": outcome.turns,
        "usage": msgspec.structs.asdict(outcome.usage),
        "labels": dict(labels),
    }
    if isinstance(outcome, Done):
        files = {"attachments": msgspec.to_builtins(outcome.attachments)} if outcome.attachments else {}
        return fields | {"output": outcome.output, **files}
    requests = outcome.requests if isinstance(outcome, Waiting) else ()
    return fields | {"reason": outcome.reason, "detail": outcome.detail, "requests": [*map(_brief, requests)]}


def with_links(fields: dict[str, Any], console: str | None) -> dict[str, Any]:
    """With the console's pages for the run and for each request, if its address is known."""
    if console is None:
        return fields
    for request in fields.get("requests", ()):
        request["url"] = f"{console}/inbox/{request['id']}"
    return fields | {"url": f"{console}/runs/{fields['run']}"}


def text(fields: Mapping[str, Any]) -> str:
    """The same, for a file, a command or a chat: the answer alone, or a notice in words."""
    if fields["type"] == ANSWER:
        return pretty(fields["output"])
    lines, requests = [headline(fields)], fields.get("requests", ())
    for request in requests:
        subject = request["question"] or request["tool"] or request["reviewer"]
        command = command_for(request["kind"], request["id"])
        ways = [command, *([request["url"]] if "url" in request else [])]
        if "link" in request:
            ways[:1] = [
                f"decide with no sign-in, until {in_utc(request['link_expires'])}",
                request["link"],
                f"Or: {command}",
            ]
        lines.append(f"- {request['kind']}{f' ({subject})' if subject else ''}: " + "\n  ".join(ways))
    lines.append(f"More: {fields.get('url') or 'treadle show ' + fields['run']}")
    for request in requests:  # last, so that a model's words cannot pass for ours
        if "text" in request:
            lines += ["", f"--- {request['kind']} {request['id']}, as the agent wrote it ---", facts(request)]
        elif origins := msgspec.convert(request.get("origins", ()), list[Origin]):
            lines += ["", f"--- why the guard raised {request['id']} ---"]
            lines += (without_links(_origin(each)) for each in origins)
    return "\n".join([*lines, ""])


def headline(fields: Mapping[str, Any]) -> str:
    state = fields["type"].replace("run.", "").replace(".", " ")
    reason = f" ({fields['reason']})" if fields.get("reason") else ""
    return f"Run {fields['run']} of {fields['agent']}: {state}{reason}. {fields['detail']}".strip()


def title(fields: Mapping[str, Any]) -> str:
    """An email's subject. One that asks for a decision says which."""
    requests = [each for each in fields.get("requests", ()) if "link" in each or "text" in each]
    if len(requests) == 1:
        return asks({"agent": fields["agent"]} | requests[0])
    state = f"{len(requests)} requests wait" if requests else fields["type"].replace(".", " ")
    return f"{fields['agent']}: {state}"


def asks(request: Mapping[str, Any]) -> str:
    tool = safe(shorten(request["tool"] or "", 100))
    does = {
        "approval": f"wants to run {tool}",
        "uncertain": f"may have run {tool} already",
        "question": "has a question",
        "review": "has an answer ready for review",
    }
    return f"{request['agent']} {does[request['kind']]}"


def draft_fields(request: Request) -> dict[str, Any]:
    """What a notice has only if its target gets drafts."""
    names = ("agent", "text", "arguments", "preview", "diff", "edit_error", "origins", "attachments")
    return {name: msgspec.to_builtins(getattr(request, name)) for name in names}


def all_fields(request: Request) -> dict[str, Any]:
    return _brief(request) | draft_fields(request)


def facts(request: Mapping[str, Any]) -> str:
    """All that a person needs to decide a request, with nothing cut or hidden."""
    preview, files = request["preview"], request["attachments"]
    if request["kind"] in ("question", "review"):
        parts = [request["text"], preview and f"Escalated with this note: {preview}"]
    else:
        parts = [call(request["tool"], request["arguments"]), preview, request["text"]]
        parts += map(_origin, msgspec.convert(request["origins"], list[Origin]))
    parts.append(request["diff"] and f"Changes in the workspace:\n{request['diff']}")
    parts.append(request["edit_error"] and f"The edit was not taken: {request['edit_error']}")
    parts.append("\n".join(f"Attached: {each['name']} ({count(each['size'], 'byte')})" for each in files))
    return safe_lines("\n\n".join(filter(None, parts)))


def _origin(origin: Origin) -> str:
    return safe(explain(origin)) + f"\n    | {safe(origin.passage)}" * bool(origin.passage)


def call(head: str, arguments: Mapping[str, Any]) -> str:
    return "\n".join([head, *starmap(_argument, arguments.items())])


def _argument(name: str, value: object) -> str:
    """Each line of a text is marked, so that none can pass for another argument."""
    if isinstance(value, str) and "\n" in value:
        return "\n    | ".join([f"  {safe(name)}:", *map(safe, value.split("\n"))])
    return f"  {safe(name)}: {msgspec.json.encode(value).decode()}"


def command_for(kind: str, request: str) -> str:
    return "treadle " + _COMMANDS.get(kind, "approve {0} (or: treadle deny {0})").format(request)


def _brief(request: Request) -> dict[str, Any]:
    question = shorten(request.text, 300) if request.kind == "question" else None
    fields = {name: getattr(request, name) for name in ("id", "kind", "tool", "reviewer")}
    origins = {"origins": msgspec.to_builtins(request.origins)} if request.origins else {}
    return fields | {"question": question, **origins}
