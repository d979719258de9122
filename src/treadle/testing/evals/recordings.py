"""A past run as a case: its last task's prompt, the conversation before that, and its tools' results."""

import json
import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from treadle.config.document import read_text
from treadle.core import events as e
from treadle.core.apply import begin, fold, unfold
from treadle.core.errors import ConfigError
from treadle.core.labels import given
from treadle.core.messages import Assistant, Call, Content, Message, ToolSpec
from treadle.core.state import LOAD_SKILL, RECALL, RUN_CODE, SEARCH_TOOLS
from treadle.core.truncation import shorten
from treadle.core.view import unbound
from treadle.replay import export
from treadle.replay.compare import describe_outcome
from treadle.replay.export import Journals
from treadle.replay.live import normal_call
from treadle.replay.redact import Patterns
from treadle.testing.evals import case_file
from treadle.testing.traces import calls_of
from treadle.transcript.projection import CallEntry
from treadle.util.files import save

_OF_TODAYS_AGENT = (RUN_CODE, RECALL, LOAD_SKILL, SEARCH_TOOLS)
_MOST_NOTED = 10  # calls, in the comment on a new case

Recorded = dict[str, list[tuple[Call, e.Canned]]]  # by tool, in order


class Recording(NamedTuple):
    prompt: tuple[Content, ...]
    history: tuple[Message, ...]
    results: Recorded


def recording_of(journals: Journals) -> Recording:
    events = export.root(journals)
    starts = [
        state.seq
        for state, event in unfold(events)
        if isinstance(event, e.Said) and (state.task_is_over or not state.task.prompt)
    ]
    if not starts or not isinstance(said := events[starts[-1]], e.Said):
        raise ConfigError(f"Run {begin(events[0]).run} holds no message, so it cannot be a case.")
    history = unbound(fold(events[: starts[-1]]).conversation.messages)
    if history and isinstance(last := history[-1], Assistant) and Call in map(type, last.parts):
        history.pop()  # its calls never ended
    results: Recorded = defaultdict(list)
    for entry, _ in calls_of(journals, said.at):
        if (result := entry.result) is not None and _came_from_a_tool(entry, result):
            canned = e.Canned(result.content, result.status, result.is_json)
            results[entry.call.tool].append((entry.call, canned))
    return Recording(said.content, tuple(history), dict(results))


def _came_from_a_tool(entry: CallEntry, result: e.CallFinished) -> bool:
    """What the agent's own gate, sub-agents, scripts and skills said is under test, and is made anew."""
    if entry.children or result.signal or result.loads or entry.call.tool in _OF_TODAYS_AGENT:
        return False
    return entry.status == "ok" or (entry.status == "error" and entry.ran)


class Results:
    """One attempt's canned results. A call that is made more often than recorded gets the last result."""

    def __init__(self, by_tool: dict[str, e.Canned], recorded: Recorded) -> None:
        self._by_tool, self._recorded = by_tool, recorded
        self._by_call: dict[str, dict[str, list[e.Canned]]] = {}
        self._made: defaultdict[str, dict[str, int]] = defaultdict(dict)  # a call may be gated twice

    def __call__(self, call: Call, spec: ToolSpec) -> e.Canned | None:
        if call.tool in self._by_tool:
            return self._by_tool[call.tool]
        if call.tool not in self._by_call:
            self._by_call[call.tool] = defaultdict(list)
            for earlier, result in self._recorded.get(call.tool, ()):
                self._by_call[call.tool][normal_call(earlier, spec)].append(result)
        if not (results := self._by_call[call.tool].get(key := normal_call(call, spec))):
            return None
        made = self._made[key]
        return results[min(made.setdefault(call.id, len(made)), len(results) - 1)]


def add_case(path: Path, journals: Journals, redact: Patterns) -> int:
    """Save the run beside the case file, and add a case for it there. Returns the case's line."""
    run = next(iter(journals))
    name = f"recordings/{run}.jsonl"
    old = read_text(path, "the case file") if path.exists() else ""
    cases = case_file.parse(old, path).values or []
    if any(isinstance(case, dict) and case.get("recording") == name for case in cases):
        raise ConfigError(f"{path} has a case for run {run} already.")
    data = export.dumps(journals, redact)
    old = old.rstrip() + "\n\n" if old.strip() else ""
    new = old + _case_for(export.loads(data, name), name)
    try:
        case_file.parse(new, path)
    except ConfigError:
        raise ConfigError(
            f"A case can be added only to a file whose cases start with '- ': {path}."
        ) from None
    if old and b"\r\n" in path.read_bytes():  # or git would show every line as changed
        new = new.replace("\n", "\r\n")
    os.makedirs(path.parent / "recordings", exist_ok=True)
    save(path.parent / name, data)
    save(Path(os.path.realpath(path)), new.encode())
    return old.count("\n") + 1


def _case_for(journals: Journals, name: str) -> str:
    """What the run did is only a comment, since it may be just what went wrong."""
    recording_of(journals)
    state = fold(export.root(journals))
    did = [f"{each.call.tool} {each.call.arguments}" for each, _ in calls_of(journals)[-_MOST_NOTED:]]
    did += [describe_outcome(state.outcome)] if state.outcome else []
    labels = {key: value for key, value in given(state.start.labels).items() if key not in ("batch", "row")}
    title = f"{_printable(state.title, 50)} ({state.run[:8]})"
    lines = [
        f"- name: {json.dumps(title, ensure_ascii=False)}",
        f"  recording: {name}",
        *([f"  labels: {json.dumps(labels)}"] if labels else []),
        "  # What the run did:",
        *(f"  #   {_printable(each, 200)}" for each in did),
        "  expect:",
        "    outcome: done",
    ]
    return "\n".join(lines) + "\n"


def _printable(text: str, most: int) -> str:
    """One line that YAML takes."""
    return "".join(filter(str.isprintable, shorten(text, most)))
