"""A script's inner calls: which tools it may call, how many at once, and what the model is told of them.

They go through `batch.py` like any others. `apply/scripts.py` moves them into the batch and out of it, and
`runtime/scripts.py` runs the script.
"""

import re
from collections import Counter
from textwrap import dedent

from treadle.core import effects
from treadle.core.events import CallFinished, Effect
from treadle.core.messages import Call, ToolSpec
from treadle.core.state import (
    GIVE_UP,
    LOAD_SKILL,
    RECALL,
    RUN_CODE,
    SEARCH_TOOLS,
    CallState,
    InnerResult,
    Script,
    State,
    is_own,
)
from treadle.core.truncation import shorten, whole_text

MOST_AT_ONCE = 16  # inner calls that run side by side

_FOR_THE_MODEL = frozenset({RUN_CODE, GIVE_UP, SEARCH_TOOLS, LOAD_SKILL, RECALL, "accept"})


def is_script(spec: ToolSpec | None) -> bool:
    return is_own(spec, RUN_CODE)


def is_callable(spec: ToolSpec) -> bool:
    """A tool that only steers the model, or ends its task, is of no use to a script."""
    return spec.name not in _FOR_THE_MODEL or spec.source not in ("treadle", "builtin")


def source_of(code: str) -> str:
    """Without the Markdown fence or the indent that a model may give it. Its lines keep their numbers."""
    fenced = re.fullmatch(r"(\s*)```\w*(\r?\n.*)```\s*", code, re.S)
    code = fenced[1] + fenced[2] if fenced else code
    return dedent(code) if re.match(r"(\r?\n)*[ \t]+\S", code) else code


def unfinished_calls(state: State) -> list[CallState]:
    """Without a script that has started, which has no effects but those of its calls."""
    script = state.script and state.script.slot
    return [slot for slot in state.batch.values() if slot.phase != "finished" and slot is not script]


def addendum(state: State, event: CallFinished) -> str:
    """What a script's output may not say: its effects if it broke off, and what it could have swallowed."""
    script = state.script
    if script is None or script.slot.call.id != event.call:
        return ""
    if event.status == "ok":
        told = [each for each in script.results if _is_news(each)]
        heading = "Of the script's calls, these did not go as it asked:"
    else:
        told = [each for each in (*script.results, *_hanging(script)) if each.acted or _is_news(each)]
        heading = "The script had made these calls. Do not repeat those that had effects:"
    return f"\n\n[{heading}\n{_listed(told, event.call)}]" if told else ""


def list_id(call: str) -> str:
    """Under which `recall` has all the calls of a script."""
    return f"{call}.calls"


def line(call: Call, result: CallFinished) -> str:
    made = Effect(call, "", result.status, shorten(whole_text(result.content), 200))
    return f"- {effects.line(made)} {shorten(result.addendum, 1000)}".rstrip()


def _is_news(result: InnerResult) -> bool:
    event = result.event
    was_kept_back = event.blocked or event.instead == "withheld"
    return event.status in ("denied", "unknown") or was_kept_back or bool(event.addendum)


def _hanging(script: Script) -> list[InnerResult]:
    calls = [slot.call for slot in script.open.values() if effects.has_acted(slot)]
    return [InnerResult(call, CallFinished(call.id, (), "unknown"), acted=True) for call in calls]


def _listed(results: list[InnerResult], call: str) -> str:
    """Where not all fit, the rarest come first, so that 500 look-ups do not hide a payment."""
    kinds = [(each.call.tool, each.event.status, _is_news(each)) for each in results]
    counts = Counter(kinds)
    rarest = sorted(range(len(results)), key=lambda n: (counts[kinds[n]], -n))
    lines = [line(results[n].call, results[n].event) for n in sorted(rarest[: effects.MOST_LISTED])]
    if left_out := Counter(kinds[n][:2] for n in rarest[effects.MOST_LISTED :]):
        rest = ", ".join(f"{count} of {tool} ({status})" for (tool, status), count in left_out.items())
        lines.append(f'- Not listed: {rest}. Call {RECALL} with id="{list_id(call)}" to read them all.')
    return "\n".join(lines)
