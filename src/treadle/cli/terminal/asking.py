"""Requests, settled in place by the person at the terminal."""

import asyncio
import json
import signal
import sys
from contextlib import suppress

from msgspec.structs import replace
from prompt_toolkit import PromptSession
from prompt_toolkit.formatted_text import AnyFormattedText
from prompt_toolkit.input import Input
from prompt_toolkit.input.typeahead import get_typeahead
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import Output, create_output

from treadle.cli.terminal import keyboard, output, requests
from treadle.cli.terminal.styled import Line, Span, dim
from treadle.core import edits
from treadle.core.outcomes import Decision, Request, RequestKind, Verb

_QUIET = 1.0  # seconds without a key, between a request and its prompt

_YES, _NO = ("y", "yes", "approve"), ("n", "no", "deny", "reject")
_CHANGE = {"c": "change it first"}
_KEYS: dict[RequestKind, dict[str, str]] = {
    "approval": {
        "y": "run it",
        **_CHANGE,
        "a": "allow {rules} for the rest of this run",
        "n [REASON]": "deny",
    },
    "uncertain": {"y": "run it again", **_CHANGE, "n [REASON]": "do not"},
    "question": {},
    "review": {"y": "approve", **_CHANGE, "r NOTE": "retry", "n [NOTE]": "reject", "e NAME": "escalate"},
}


class Interrupt(Exception):
    """Ctrl-C at a prompt, where the terminal sends it as a key and not as a signal."""


async def ask(request: Request) -> Decision | None:
    """None leaves the request open."""
    if not keyboard.is_reviewer(request):
        return None
    output.tell_lines([[], *requests.describe(request), [Span("│", "yellow")], *_choices(request)])
    try:
        return await _decision_on(request)
    except EOFError:
        return None
    except Interrupt:
        signal.raise_signal(signal.SIGINT)
        await asyncio.Event().wait()  # until the signal cancels the run
        return None


async def _decision_on(request: Request) -> Decision:
    kind = request.kind
    session: PromptSession[str] = PromptSession(output=screen(), interrupt_exception=Interrupt)
    await _discard_early_keys(session.input)
    prompt: AnyFormattedText = [
        ("ansiyellow", "╰ "),
        ("bold", "Answer: " if kind == "question" else "Decision: "),
    ]
    while True:
        typed = await session.prompt_async(prompt, handle_sigint=False)
        if kind != "question" and typed.strip().lower() in ("c", "change"):
            decision = await _edit(session, request)
        elif (decision := decision_in(typed, kind, request.rules)) is None:
            output.tell(f"  Type {' or '.join(_keys(request)) or 'an answer'}.", "dim")
        if decision is not None:
            output.tell_lines([[]])
            return decision


async def _edit(session: PromptSession[str], request: Request) -> Decision | None:
    """Each argument, or the answer, is there to be typed over. None if nothing was changed."""

    async def retyped(label: str, old: str) -> str:
        return await session.prompt_async([("ansicyan", f"  {label}: ")], default=old, handle_sigint=False)

    edit = Decision("approve", by=keyboard.user())
    if request.kind == "review":
        if (answer := await retyped("answer", request.text)) != request.text:
            return replace(edit, answer=answer)
    else:
        arguments = {}
        for name, value in request.arguments.items():
            old = json.dumps(value, ensure_ascii=False)
            if (new := await retyped(name, old)) != old:
                arguments[name] = edits.value_of(request, name, new)
        if arguments:
            return replace(edit, arguments=arguments)
    output.tell("  Nothing was changed.", "dim")
    return None


def decision_in(typed: str, kind: RequestKind, rules: tuple[str, ...] = ()) -> Decision | None:
    """A yes stands alone: "yes, but only the first" approves nothing."""
    by = keyboard.user()
    if kind == "question":
        return Decision("answer", typed.strip(), by) if typed.strip() else None
    first, _, rest = typed.strip().partition(" ")
    key, text = first.lower().rstrip(",:"), rest.strip()
    if key in _YES and not text:
        return Decision("approve", by=by)
    if key in _NO:
        verb: Verb = "reject" if kind == "review" else "deny"
        return Decision(verb, text, by)
    if kind == "approval" and rules and typed.strip().lower() in ("a", "always"):
        return Decision("approve", by=by, rules=rules)
    if kind == "review" and text and key in ("r", "retry"):
        return Decision("retry", text, by)
    if kind == "review" and text and key in ("e", "escalate"):
        return Decision("escalate", by=by, to=text)
    return None


def screen() -> Output:
    """Standard error, without asking where the cursor is: some terminals never reply."""
    made = create_output(sys.stderr)
    if hasattr(made, "enable_cpr"):
        made.enable_cpr = False
    return made


def _keys(request: Request) -> dict[str, str]:
    rules = " and ".join(request.rules)
    return {key: does.format(rules=rules) for key, does in _KEYS[request.kind].items() if key != "a" or rules}


def _choices(request: Request) -> list[Line]:
    keys = {**_keys(request), "Ctrl-D": "leave it for later"}
    most = max(map(len, keys))
    return [
        [Span("│ ", "yellow"), Span(key.ljust(most + 2), "bold"), dim(does)] for key, does in keys.items()
    ]


async def _discard_early_keys(source: Input) -> None:
    """Keys that were typed ahead, or are still coming, were not meant for a request that is only now shown.

    Each one starts the wait again, so no held key, long paste or unfinished sentence outlasts it.
    """
    readable, told = asyncio.Event(), False
    with source.raw_mode(), source.attach(readable.set):
        while True:
            pressed = [each.key for each in (*get_typeahead(source), *source.read_keys())]
            if Keys.ControlC in pressed:
                raise Interrupt
            if source.closed:
                raise EOFError
            if pressed and not told:
                output.tell_lines([[Span("│ Keys pressed before the prompt are ignored.", "yellow")]])
                told = True
            readable.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(readable.wait(), _QUIET)
            if not readable.is_set():
                return
