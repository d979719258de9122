"""What every protocol exchanges with a person: requests as forms, outcomes as text, and attachments."""

import base64
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from treadle.core import edits
from treadle.core.errors import ConfigError
from treadle.core.events import Vetoed
from treadle.core.messages import Content
from treadle.core.outcomes import Decision, NotDone, Outcome, Request, Waiting
from treadle.runtime.decisions import answer_text
from treadle.runtime.prompts import attachment
from treadle.service.delivery import formatting
from treadle.transcript.delays import wait_of
from treadle.transcript.notices import describe_veto
from treadle.util import words

_MAX_RESULT = 20_000  # characters of a call's result that a client is sent; the journal has it all

_YES_OR_NO = {
    "approved": {"type": "boolean", "title": "Approve", "description": "Let this call run."},
    "reason": {"type": "string", "title": "Reason", "description": "If not, what to tell the agent."},
}
_ANSWER = {"answer": {"type": "string", "title": "Answer"}}
_VERDICTS = ("approve", "retry", "reject")
_REVIEW = {
    "decision": {"type": "string", "title": "Decision", "enum": list(_VERDICTS)},
    "note": {"type": "string", "title": "Note", "description": "What to do better, for a retry."},
    "answer": {"type": "string", "title": "Corrected answer", "description": "To approve in its place."},
}
_EDITED = {"editedArgs": {"type": "object", "description": "All the arguments, in place of the model's."}}
_SET = "set_"  # before a parameter's name, in a form that takes no objects
_JOINERS = {0x200C: r"\u200c", 0x200D: r"\u200d"}  # prose needs them, and in a call they could hide


def message_of(request: Request) -> str:
    """Never shortened: a person approves exactly what they read."""
    fields = formatting.all_fields(request)
    facts = formatting.facts(fields)
    if request.kind == "question":
        return facts
    if request.attachments:
        facts += f"\nTo save: treadle attachments {request.run} -o FOLDER"
    return f"{formatting.asks(fields)}:\n\n{facts if request.kind == 'review' else facts.translate(_JOINERS)}"


def schema_of(request: Request, *, flat: bool = False) -> dict[str, Any]:
    """No field has a default, so a form that is sent back untouched approves nothing.

    A `flat` one, as MCP demands, has a text field for each parameter in the place of AG-UI's `editedArgs`.
    """
    forms: dict[str, Mapping[str, Any]] = {"question": _ANSWER, "review": _REVIEW}
    fields = forms.get(request.kind) or {**_YES_OR_NO, **(edit_fields(request) if flat else _EDITED)}
    return {"type": "object", "properties": dict(fields), "required": [next(iter(fields))]}


def edit_fields(request: Request) -> dict[str, Any]:
    """The flat fields with which a person corrects an answer or a call."""
    if request.kind == "review":
        return {"answer": _REVIEW["answer"]}
    return {
        _SET + name: {"type": "string", "title": f"Change {name}", "description": "Blank leaves it as it is."}
        for name in (request.schema or {}).get("properties", ())
    }


def decision_from(request: Request, form: object, by: str = "") -> Decision | None:
    """None if the form does not fit its schema."""
    match request.kind, form:
        case "question", {"answer": str(answer)}:
            return Decision("answer", answer, by)
        case "review", {"decision": verdict, **rest} if verdict in _VERDICTS:
            corrected = answer_text(rest.get("answer") or None) if verdict == "approve" else None
            return Decision(verdict, str(rest.get("note") or ""), by, answer=corrected)
        case "approval" | "uncertain", {"approved": False, **rest}:
            return Decision("deny", str(rest.get("reason") or ""), by)
        case "approval" | "uncertain", {"approved": True, **rest}:
            if isinstance(arguments := _arguments_in(request, rest), dict):
                approval = edits.between(request.arguments, arguments)
                return replace(approval, text=str(rest.get("reason") or ""), by=by)
    return None


def _arguments_in(request: Request, form: Mapping[Any, Any]) -> object:
    if form.get("editedArgs") is not None:
        return form["editedArgs"]
    typed = {key.removeprefix(_SET): each for key, each in form.items() if key.startswith(_SET)}
    return request.arguments | {
        name: edits.value_of(request, name, each) if isinstance(each, str) else each
        for name, each in typed.items()
        if each not in ("", None)
    }


def declined(request: Request, by: str = "") -> Decision:
    return Decision("reject" if request.kind == "review" else "deny", by=by)


def dry_run_note(outcome: Outcome[Any]) -> str:
    """The model answers as if its calls had worked, so its reader has to be told."""
    return f"This was a dry run: {words.count(len(outcome.withheld), 'call')} withheld."


def describe_outcome(outcome: NotDone) -> str:
    reason = f" ({outcome.reason})" if outcome.reason else ""
    if isinstance(outcome, Waiting) and not outcome.requests and (delay := wait_of(outcome)):
        return f"Run {outcome.run} has no answer yet. Its outcome is waiting{reason}. {delay}"
    return f"Run {outcome.run} has no answer. Its outcome is {outcome.name}{reason}. {outcome.detail}".strip()


def veto_text(veto: Vetoed) -> str:
    return f"{describe_veto(veto)}. {veto.outcome.detail}"


def result_text(content: tuple[Content, ...]) -> str:
    text = words.content(content)
    rest = len(text) - _MAX_RESULT
    return text if rest <= 0 else f"{text[:_MAX_RESULT]}\n[{rest:,} more characters are in the journal]"


def attached(name: str, encoded: str) -> Content:
    """The bytes say what kind of file it is, whatever the client claims."""
    try:
        return attachment(name, base64.b64decode(encoded))
    except ValueError:
        raise ConfigError(f"Cannot attach {name}: its data is not base64.") from None
