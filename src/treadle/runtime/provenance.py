"""Find the untrusted text that holds a value which the guard stopped, to show it to the approver."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from treadle.core import events as e
from treadle.core import origins
from treadle.core.apply import unfold
from treadle.core.messages import Content, Results, Text, User, text_of
from treadle.core.origins import UntrustedText
from treadle.core.outcomes import Origin
from treadle.core.state import DONE_WHEN, HISTORY, INCLUDE, State
from treadle.runtime.active_run import ActiveRun


async def traced(run: ActiveRun, listed: tuple[Origin, ...]) -> tuple[Origin, ...]:
    """With the earliest untrusted text of the tree that holds each. Only a call that is stopped pays this."""
    script = run.state.script
    moment = script and (script.slot.call.id, len(script.results))
    # A script may be stopped hundreds of times, and what it reads later cannot be the earliest source.
    read_at, texts = run.untrusted_texts if script else (None, [])
    found = tuple(_with_source(origin, texts) for origin in listed)
    if all(origin.source for origin in found) or (script and read_at == moment):
        return found
    await run.journal.commit()
    root, tools = run.root.state.run, {tool for each in run.lineage() for tool in each.state.origins.tools}
    journals = await run.tree.patiently(lambda: run.tree.store.journals(root))
    every = (each for events in journals.values() for each in _untrusted_texts(events, tools))
    texts = sorted(every, key=lambda each: each.at)
    run.untrusted_texts = moment, texts if script else []
    return tuple(_with_source(origin, texts) for origin in listed)


def _with_source(origin: Origin, texts: Iterable[UntrustedText]) -> Origin:
    for _, source, turn, text in texts:
        if passage := origins.passage(origin.value, text):
            return replace(origin, source=source, turn=turn, passage=passage)
    return origin


def _untrusted_texts(events: Sequence[e.Event], tools: set[str]) -> Iterator[UntrustedText]:
    """A sub-agent's task is left out, since it is only a model's words for what came from elsewhere."""
    for state, event in unfold(events):
        for source, text in _texts_in(state, event, tools):
            is_of_a_turn = isinstance(event, e.CallFinished | e.Checked)
            yield UntrustedText(event.at, source, state.turns if is_of_a_turn else 0, text)


def _texts_in(state: State, event: e.Event, tools: set[str]) -> Iterator[tuple[str, str]]:
    """Each with its source."""
    match event:
        case e.Said(content) if not state.start.ancestors:
            yield from _marked_texts(content)
        case e.CallFinished(call, content, status) if status not in ("denied", "skipped"):
            slot, tool = state.batch[call], state.batch[call].call.tool
            if source := origins.of_result(state, slot, event) or (tool if tool in tools else ""):
                yield tool if slot.children else source, text_of(content)
        case e.Imported():
            yield from _imported_texts(event)
        case e.Included(files) if INCLUDE in tools:
            yield from ((INCLUDE, text) for text in files.values())
        case e.Checked(str(failure)) if event.untrusted or DONE_WHEN in tools:
            yield DONE_WHEN, failure


def _marked_texts(content: Iterable[Content]) -> Iterator[tuple[str, str]]:
    return ((part.untrusted, part.text) for part in content if isinstance(part, Text) and part.untrusted)


def _imported_texts(event: e.Imported) -> Iterator[tuple[str, str]]:
    for message in event.messages:
        if isinstance(message, Results):
            yield from ((result.call.tool, text_of(result.content)) for result in message.results)
        elif isinstance(message, User):
            yield from _marked_texts(message.content)
        else:
            yield from ((HISTORY, part.text) for part in message.parts if isinstance(part, Text))
