"""Events of older formats, as plain JSON, in the next format's terms."""

import re
from typing import Any

from treadle.core.secrets import MARK

# How format 1 worded the errors that in truth left a call's result unknown.
_LOST = re.compile(
    r"\A\w*(Timeout|ConnectionError|ConnectionReset|BrokenPipe)\w*: |\[Exit code (124|137|143)\.[^\]\n]*\]\Z"
)


def from_format_1(event: dict[str, Any]) -> dict[str, Any]:
    """It did not say which masks were real, so each one is taken to be."""
    match event:
        case {"type": "call_finished", "content": [*parts]}:
            text = "".join(
                part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str)
            )
            if event.get("status") == "error" and _LOST.search(text):
                event["status"] = "unknown"
            if MARK in text:
                event["masked"] = True
        case {"type": "replied", "reply": {"parts": [*parts]}}:
            for part in parts:
                if isinstance(part, dict) and (count := str(part.get("arguments")).count(MARK)):
                    part["masks"] = ["?"] * count
    return event
