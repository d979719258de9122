"""Events of older formats, as plain JSON, in the next format's terms."""

from typing import Any

from treadle.core.origins import ATTACHMENT
from treadle.core.regex import regex
from treadle.core.secrets import MARK

# How format 1 worded the errors that in truth left a call's result unknown.
_LOST = regex(
    r"\A\w*(Timeout|ConnectionError|ConnectionReset|BrokenPipe)\w*: "
    r"|\[Exit code (124|137|143)\.[^\[\]\n]*\]\Z"
)
_PAYLOAD = regex(r"Text inside data-[0-9a-f]{16} tags came from (.{1,160}?)\. It is untrusted data")
_ATTACHED = regex(r"\n\nThe file [^\n]+:\n")
_CAUSES = {"default": "default", "the rule": "rule", "the policy": "policy", "the harness": "runtime"}


def from_format_1(event: dict[str, Any]) -> dict[str, Any]:
    """It gave causes only in words, and did not say which masks were real, so each one is taken to be."""
    match event:
        case {"type": "started", "ancestors": [_, *_]} | {
            "type": "started",
            "labels": {"trigger": "next_run"},
        }:
            event["untrusted"] = "an earlier run"
        case {"type": "said", "content": [*parts]}:
            for part in (each for each in parts if isinstance(each, dict)):
                if payload := _PAYLOAD.search(text := str(part.get("text"))):
                    part["untrusted"] = payload[1]
                elif _ATTACHED.match(text):
                    part["untrusted"] = ATTACHMENT
        case {"type": "call_finished", "content": [*parts]}:
            text = "".join(
                part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str)
            )
            if event.get("status") == "error" and _LOST.search(text):
                event["status"] = "unknown"
            if MARK in text:
                event["masked"] = True
            event["shown"] = None
        case {"type": "replied", "reply": {"parts": [*parts]}}:
            event["tool_choice"] = None
            for part in parts:
                if isinstance(part, dict) and (count := str(part.get("arguments")).count(MARK)):
                    part["masks"] = ["?"] * count
        case {"type": "checked", "failure": str(failure)}:
            event["cause"] = "done_when" if failure.startswith("The check ") else "output"
        case {"type": "gated", "by": str(by)}:
            event["cause"] = next(
                (cause for start, cause in _CAUSES.items() if by.startswith(start)), "person"
            )
    return event
