"""Where a run's text came from: what is untrusted, and what its user wrote.

A source is named by its tool or trigger, and "" is no source. Once a run has read from one it stays exposed,
so nothing that rewrites its view, such as a summary, can make the text trusted.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from treadle.core import effects
from treadle.core import events as e
from treadle.core.calls import arguments_of
from treadle.core.messages import Call, Content, Media, Status, Text
from treadle.core.outcomes import Done, Failed, Origin
from treadle.core.state import DONE_WHEN, HISTORY, INCLUDE, CallState, State
from treadle.core.truncation import shorten
from treadle.core.vouching import addresses_in

ATTACHMENT = "an attachment"  # whoever attached it did not write it
SETUP, ROWS = "setup", "rows"  # what a workspace's setup fetched or printed; the cells of a batch
NAMED_SOURCES = (DONE_WHEN, INCLUDE, HISTORY, SETUP, ROWS)  # a guard may name these, though they are no tools
MOST_TYPED = 1000  # new words of one edited text that vouch, since each is looked for in all of the old
AROUND = 100  # characters of a passage, on each side of the value

# Format 1 recorded no origins. These tools may since have left the agent, or have carried another run's text.
_OLD_SOURCES = ("fetch", "shell", "run_skill_script", "search_memory")


class UntrustedText(NamedTuple):
    at: float
    source: str
    turn: int  # whose call read it, or 0
    text: str


def marked(content: Iterable[Content], source: str) -> tuple[Content, ...]:
    """Media has no mark, as it is untrusted in any message."""
    return tuple([Text(part.text, source) if source and isinstance(part, Text) else part for part in content])


def rewritten(part: Text, text: str) -> Text:
    """As middleware left it. A word that was masked in the text must not be recorded in its template."""
    template = re.sub(r"\S+", lambda word: word[0] if word[0] in text else "{}", part.template)
    return Text(text, part.untrusted, template)


def of_message(content: Iterable[Content]) -> str:
    sources = (part.untrusted if isinstance(part, Text) else ATTACHMENT for part in content)
    return next(filter(None, sources), "")


def of_result(state: State, slot: CallState, event: e.CallFinished) -> str:
    tool = slot.call.tool
    if event.status in ("denied", "skipped") and slot.phase == "new":
        return ""
    if slot.received is not None and slot.received.id and slot.awaited is not None:
        return f"event {slot.awaited.event}"
    if tool in state.origins.tools or (event.shown is None and _was_a_source(state, slot)):
        return tool
    source = event.untrusted or of_message(part for part in event.content if isinstance(part, Text))
    return source or (slot.children and of_children(slot, "unknown" if event.blocked else event.status)) or ""


def _was_a_source(state: State, slot: CallState) -> bool:
    has_children = any(":" not in source for source in state.charged)
    is_mcp = slot.spec is not None and slot.spec.source.startswith("mcp:")
    return has_children or is_mcp or slot.call.tool in _OLD_SOURCES


def of_children(slot: CallState, status: Status = "ok") -> str:
    """A clean answer passes nothing on. The account of unfinished work does, since it quotes calls."""
    unheard = effects.unheard(slot, status)
    exposed = (child.untrusted for child in slot.children.values() if not child.clean or child in unheard)
    return next(filter(None, exposed), "")


def of_call(state: State, slot: CallState) -> str:
    """What the call's author had read. The model writes a whole batch before it has any of its results."""
    origins, flow, thread = state.origins, state.setup.flow, state.task.thread
    if slot.inner:  # a script has each result at once
        return origins.source
    if flow is None:
        return origins.source if origins.turn < state.turns else ""
    if flow.peers or not 0 < len(thread) < len(flow.agents):
        return origins.source
    # A stage is given only the answer of the one before it, and what was attached to the prompt.
    attached = (part for message in state.task.prompt for part in message.content if isinstance(part, Media))
    return thread[-1].untrusted or of_message(attached)


def of_run(state: State) -> str:
    """The source of what a run has read, or of what its failure quotes."""
    failed_in_setup = isinstance(state.outcome, Failed) and state.outcome.reason == "workspace"
    return state.origins.source or (SETUP if failed_in_setup else "")


def has_clean_answer(state: State) -> bool:
    """Whether the run's answer holds no text that a stranger could have chosen."""
    if not isinstance(state.outcome, Done):
        return False
    schema, flow = state.setup.output, state.setup.flow
    if schema is not None and {"", *words_of(schema)}.issuperset(_strings(state.outcome.output)):
        return True
    return flow is not None and not flow.peers and not state.task.thread[-1].untrusted


def typed_in(before: Call, after: Call) -> Iterator[str]:
    """What a person added in an edit. What they left in, such as a link in a body, is still the model's."""
    old = "\n".join(_strings(arguments_of(before)))
    old_words = set(old.split())
    for text in _strings(arguments_of(after)):
        words = text.split()
        changed = [word for word in words if word not in old_words][:MOST_TYPED]
        new = [word for word in changed if not any(each in old for each in (word, *addresses_in(word)))]
        yield from [text] if new == words else new


def words_of(schema: Any) -> Iterator[str]:
    """The names of a schema's properties, and its enums and constants. Its author wrote these."""
    if isinstance(schema, dict):
        if isinstance(properties := schema.get("properties"), dict):
            yield from properties
        yield from _strings([schema.get("enum"), schema.get("const")])
    if isinstance(schema, dict | list):
        for each in schema.values() if isinstance(schema, dict) else schema:
            yield from words_of(each)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(each)


def explain(origin: Origin) -> str:
    """Why a person is asked about this value. The terminal, the console and notices all say it so."""
    why = {
        "unwritten": "is not in your message",
        "short": "is too short for a message to vouch for it",
        "strict": "matches no allow rule",
    }[origin.cause]
    value = shorten(origin.value, 200).replace("`", "'")  # so that none of it can pass for our words
    said = f"`{value}` {why}."
    if origin.source is None:
        return said
    return f"{said} It came from `{origin.source}`{f', turn {origin.turn}' if origin.turn else ''}."


def passage(value: str, text: str) -> str:
    """The value with what stands around it, on one line. Blank if the text does not hold it."""
    if (at := text.find(value)) < 0:
        return ""
    start, end = max(0, at - AROUND), at + min(len(value), 2 * AROUND) + AROUND
    return "…" * (start > 0) + " ".join(text[start:end].split()) + "…" * (end < len(text))
