"""The headings that only the console has: of a run's status, and of a message or an outcome."""

from typing import Literal, NamedTuple

from treadle.core.closure import PAST
from treadle.core.outcomes import Decision, Done, Waiting
from treadle.core.summary import Summary
from treadle.core.truncation import shorten
from treadle.service.idle import Idle
from treadle.transcript.delays import delay_of
from treadle.transcript.notices import Heading, heading_of
from treadle.transcript.projection import Ending, Message, Notice
from treadle.util.markdown import markdown

_REASONS = {
    ("failed", "model_error"): "The model could not be used",
    ("failed", "auth"): "The provider did not accept the key",
    ("failed", "tool_source"): "A source of tools could not start",
    ("failed", "workspace"): "The workspace could not be set up",
    ("incomplete", "truncated"): "The reply was cut off",
    ("incomplete", "context_full"): "The context window is full",
    ("incomplete", "empty"): "The model kept replying with nothing",
    ("incomplete", "stuck"): "The model was going in circles",
    ("incomplete", "check_failed"): "The answer did not pass its check",
    ("incomplete", "gave_up"): "The model gave up",
    ("limit", "turns"): "It ran out of turns",
    ("limit", "tokens"): "It ran out of tokens",
    ("limit", "cost"): "It reached its cost limit",
    ("limit", "time"): "It ran out of time",
    ("refused", "model"): "The model refused",
    ("refused", "admission"): "It was not allowed to start",
    ("refused", "middleware"): "Middleware blocked a message or a reply",
    ("failed", "middleware"): "Middleware failed",
    ("refused", "review"): "The answer did not pass review",
}
_OUTCOMES = {
    "failed": "The run failed",
    "incomplete": "The model stopped without an answer",
    "limit": "It reached a limit",
    "refused": "The run was refused",
    "cancelled": "The run was cancelled",
}


class RunStatus(NamedTuple):
    name: str
    headline: str
    detail: str
    word: str = ""  # for its pill, in place of the name


def status(summary: Summary, idle: Idle = None, root_agent: str = "") -> RunStatus:
    delay = delay_of(summary, idle, root_agent or summary.agent)
    if delay is not None and not getattr(summary.outcome, "requests", ()):
        word = idle or ("" if summary.outcome else "deferred")
        return RunStatus(
            "running" if idle in ("queued", "no driver") else "waiting", *delay, word.capitalize()
        )
    match summary.outcome:
        case None:
            return RunStatus("running", "Working", "")
        case Done(output):
            start = output[:1000] if isinstance(output, str) else ""
            plain = rendered.striptags() if (rendered := markdown(start)) else start
            return RunStatus("done", "Finished with an answer", shorten(plain, 160))
        case Waiting(requests=requests):
            detail = f"It goes on once its {'requests are' if len(requests) > 1 else 'request is'} decided."
            return RunStatus(
                "waiting", "It needs a person", f"{detail} {delay.headline}." if delay else detail
            )
        case outcome:
            headline = _REASONS.get((outcome.name, outcome.reason or ""), _OUTCOMES[outcome.name])
            return RunStatus(
                outcome.name, headline, "" if outcome.detail == f"{headline}." else outcome.detail
            )


def verb(decision: Decision | None) -> str:
    return ("Edited" if decision.is_edit else PAST[decision.verb]) if decision else "Expired"


def label(entry: Message | Notice | Ending) -> Heading | None:
    """None if the page leaves this entry out."""
    match entry:
        case Message():
            return Heading("Message")
        case Ending(outcome=Done()):
            return None if entry.repeats_turn else Heading("Answer")
        case Ending(outcome=outcome):
            return None if isinstance(outcome, Waiting) else Heading(f"Stopped as {outcome.name}")
    return heading_of(entry.event)


def kind(entry: Message | Notice | Ending) -> Literal["message", "answer", "note"]:
    if isinstance(entry, Message):
        return "message"
    return "answer" if isinstance(entry, Ending) and isinstance(entry.outcome, Done) else "note"
