"""What holds a run up when that is not a person, in the words that every interface uses."""

import shlex
from collections.abc import Callable
from typing import NamedTuple

from treadle.core.outcomes import Waiting
from treadle.core.summary import Summary
from treadle.service.idle import Idle
from treadle.util.words import in_utc

Moment = Callable[[float], str]  # writes a time

_UNDRIVEN = "Nothing is driving this run now"


class Delay(NamedTuple):
    headline: str
    advice: str

    def __str__(self) -> str:
        return f"{self.headline}. {self.advice}"


def delay_of(summary: Summary, idle: Idle, root_agent: str, moment: Moment = in_utc) -> Delay | None:
    wait = wait_of(summary.outcome, moment) if isinstance(summary.outcome, Waiting) else None
    if summary.outcome is None and summary.retry_at is not None:
        wait = Delay(
            "It is waiting for a model or a source of tools that is away",
            f"It tries again by {moment(summary.retry_at)}, unless its service or program has stopped.",
        )
    match idle:
        case "paused":
            pause = pause_of(root_agent)
            return Delay(pause.headline, f"{wait.headline}. {pause.advice}") if wait else pause
        case "queued":
            return Delay(_UNDRIVEN, "It goes on when its service has room for it.")
        case "stranded" if wait:
            advice = f"Nothing will wake it until a service has agent {root_agent}, or it is resumed."
            return wait._replace(advice=advice)
        case "no driver":
            return Delay(_UNDRIVEN, "It goes on when it is resumed, or when a service has its agent.")
    return wait


def wait_of(outcome: Waiting, moment: Moment = in_utc) -> Delay | None:
    """None if it waits for people alone."""
    if outcome.events:
        until = f", until {moment(outcome.until)} at the latest" if outcome.until else ""
        return Delay(
            f"It is waiting for the event {' or '.join(outcome.events)}{until}",
            "A service wakes it when the event comes, as from POST /api/events.",
        )
    if outcome.until is not None:
        return Delay(
            f"It is sleeping until {moment(outcome.until)}",
            "A service wakes it then. Without one, resume it after that time.",
        )
    return None


def pause_of(agent: str) -> Delay:
    return Delay(f"Agent {agent} is paused", f"The run goes on after `treadle unpause {shlex.quote(agent)}`.")
