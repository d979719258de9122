"""What has happened in a run besides its turns and calls, in the words that every interface uses."""

from typing import Literal, NamedTuple

from treadle.core import events as e
from treadle.core.closure import past
from treadle.core.outcomes import Decision
from treadle.transcript.delays import Moment
from treadle.util.words import count, in_utc


class Heading(NamedTuple):
    """It has no full stop. `text_in` gives the text, if any, that goes with it."""

    text: str
    tone: Literal["quiet", "waiting", "failed"] = "quiet"


def heading_of(event: e.Event, moment: Moment = in_utc) -> Heading | None:
    match event:
        case e.Imported(messages):
            return Heading(f"Imported {count(len(messages), 'earlier message')}")
        case e.Included(files):
            return Heading(f"Added to the instructions: {', '.join(files) or 'no file'}")
        case e.Noticed():
            return Heading("Told the model")
        case e.Noted(topic):
            return Heading(topic.capitalize(), "waiting" if topic == "warning" else "quiet")
        case e.ModelFailed():
            return Heading("The model gave no reply", "failed")
        case e.Vetoed():
            return Heading(describe_veto(event), "failed")
        case e.WaitStarted() | e.EventReceived() | e.Deferred():
            return Heading(
                describe_wait(event, moment), "waiting" if isinstance(event, e.Deferred) else "quiet"
            )
        case e.Cleared():
            return Heading("Cleared old results from the context, to make room")
        case e.Compacted(upto):
            return Heading(f"Summarised {count(upto, 'message')}, to make room")
        case e.SummedUp():
            return Heading("The model's account of unfinished work")
        case e.Checked():
            return Heading("The answer failed its check", "failed")
        case e.Requested(request) if request.edit_error:
            return Heading("The edit was not taken", "waiting")
        case e.Requested():
            return Heading("Sent for review")
        case e.Decided(_, decision):
            return Heading(describe_decision(decision))
        case e.CancelRequested(by):
            return Heading(f"Cancelled by {by or 'a person'}")
        case e.Forked(turn=turn):
            return Heading(f"Forked at turn {turn}")
    return None


def describe_decision(decision: Decision | None) -> str:
    if decision is None:
        return "The request expired"
    return past(decision) + f": {decision.text}" * bool(decision.text)


def describe_veto(veto: e.Vetoed) -> str:
    """Its outcome's `detail` says why."""
    subject = "a message" if veto.subject == "message" else "the model's reply"
    verb = "blocked" if veto.outcome.name == "refused" else "failed on"
    return f"Middleware {verb} {subject}, which was not recorded"


def describe_wait(event: e.WaitStarted | e.EventReceived | e.Deferred, moment: Moment = in_utc) -> str:
    if isinstance(event, e.EventReceived):
        return "The event came" if event.id else "The time was up"
    if isinstance(event, e.Deferred):
        return f"Waiting for the {event.source} to be back, and trying again by {moment(event.until)}"
    awaited = event.awaited
    until = f" until {moment(awaited.until)}" if awaited.until else ""
    return f"Waiting for the event {awaited.event}{until}" if awaited.event else f"Sleeping{until}"
