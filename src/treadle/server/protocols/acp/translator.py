"""A run's events as the updates that an editor draws."""

import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from acp import schema

from treadle.core import events as e
from treadle.core.messages import Call
from treadle.core.outcomes import Decision, Request, Verb
from treadle.core.truncation import shorten
from treadle.runtime.context import Update
from treadle.server.protocols import forms
from treadle.server.protocols.deltas import Deltas, new_id
from treadle.service.delivery import formatting
from treadle.transcript.projection import CallEntry, InnerCalls, Notice, Projection, Turn
from treadle.util.words import pretty

Diff = schema.FileEditToolCallContent

# The built-in tools: what each does, and the argument that says to what.
_TOOLS: dict[str, tuple[schema.ToolKind, str]] = {
    "read_file": ("read", "path"),
    "list_files": ("read", "path"),
    "glob_files": ("search", "pattern"),
    "search_files": ("search", "pattern"),
    "write_file": ("edit", "path"),
    "edit_file": ("edit", "path"),
    "shell": ("execute", "command"),
    "fetch": ("fetch", "url"),
    "dispatch_agent": ("think", "agent"),
}
_LINES_SHOWN = 20  # the last of a command's, while it runs
_KINDS: dict[Verb, schema.PermissionOptionKind] = {
    "approve": "allow_once",
    "deny": "reject_once",
    "reject": "reject_once",
}
EDIT = schema.PermissionOption(option_id="edit", name="Edit, then approve", kind="allow_once")


def choices(request: Request) -> dict[str, tuple[schema.PermissionOption, Decision]]:
    """Those of the request's buttons that need no text, by the id of their option."""
    buttons = formatting.BUTTONS[request.kind].items()
    offered = [(_KINDS[verb], name, Decision(verb)) for verb, name in buttons if verb in _KINDS]
    if request.kind == "approval" and request.rules:
        name = f"Allow {' and '.join(request.rules)} for the session"
        offered.insert(1, ("allow_always", name, Decision("approve", rules=request.rules)))
    return {
        kind: (schema.PermissionOption(option_id=kind, name=name, kind=kind), decision)
        for kind, name, decision in offered
    }


def remark(text: str) -> schema.AgentMessageChunk:
    return schema.AgentMessageChunk(
        content=schema.TextContentBlock(text=f"\n\n{text}\n\n"), message_id=new_id()
    )


class AcpTranslator:
    """A sub-agent's calls are shown, since they act. Its text is only for its parent."""

    def __init__(self, run: str, workspace: str, in_flow: bool) -> None:
        self._run, self._workspace, self._deltas = run, workspace, Deltas(in_flow)
        self._runs: dict[str, Projection] = defaultdict(Projection)
        self._tools: dict[str, str] = {}  # of the calls that the editor has been shown
        self._output: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=_LINES_SHOWN))  # by call

    def history(self, event: e.Event) -> Iterator[Any]:
        if isinstance(event, e.Said):
            yield schema.UserMessageChunk(
                content=schema.TextContentBlock(text=forms.result_text(event.content))
            )
        yield from self.updates(Update(self._run, "", 0, event))

    def updates(self, update: Update) -> Iterator[Any]:
        if not update.depth:
            yield from self._text(update.event)
        if isinstance(update.event, e.Progress):
            yield from self._output_lines(update.run, update.event)
            return
        projection = self._runs[update.run]
        unfinished = projection.open
        match projection.add(update.event):
            case Turn(calls=calls):
                yield from self._failed(update.run, unfinished)  # as those of a reply that was cut off
                yield from (self._start(update, call) for call in calls)
            case InnerCalls(calls):
                yield from (self._start(update, call) for call in calls)
            case CallEntry() as entry if entry.call.tool:  # one with no tool was never shown to the editor
                yield from self._progress(update, entry)
            case Notice(event=e.Vetoed() as veto):
                yield remark(forms.veto_text(veto))
        if isinstance(update.event, e.Noted) and update.event.topic == "warning":
            yield remark(f"Warning: {update.event.text}")

    def unfinished(self) -> Iterator[schema.ToolCallProgress]:
        """Ends the calls that a stopped run left without a result."""
        while self._runs:
            run, projection = self._runs.popitem()
            yield from self._failed(run, projection.open)

    def permission_call(self, request: Request) -> schema.ToolCallUpdate:
        """Whole, since the editor may never have seen this call begin."""
        if request.call is None:
            title = f"Review the answer of {request.agent}"
            return schema.ToolCallUpdate(
                tool_call_id=request.id, title=title, content=[_code_block(forms.message_of(request))]
            )
        call = Call(request.call, request.tool or "", pretty(request.arguments))
        self._runs[request.run].open.setdefault(call.id, CallEntry(call)).call = call  # it is shown now
        id, about = self._id(request.run, call.id), self._about(call.tool, request.arguments)
        path = self._path(call.tool, request.arguments)
        self._tools[id] = call.tool
        diffs = list(_diffs_of_preview(path, request.preview)) if path else []
        has_warning = request.kind == "uncertain" or request.origins or request.edit_error
        plain = not has_warning and request.preview.startswith("--- ")
        content: Any = diffs if diffs and plain else [_code_block(forms.message_of(request))]
        return schema.ToolCallUpdate(tool_call_id=id, status="pending", content=content, **about)

    def reviewed(self, request: Request, decision: Decision) -> schema.ToolCallProgress:
        status: Any = "completed" if decision.verb == "approve" else "failed"
        return schema.ToolCallProgress(tool_call_id=request.id, status=status)

    def _text(self, event: e.Event | e.Live) -> Iterator[Any]:
        if isinstance(event, e.Retrying) and self._deltas.voided_by(event):
            yield remark("That reply broke off, and does not count. Trying again.")
        for chunk in self._deltas.chunks(event):
            kind = schema.AgentThoughtChunk if chunk.thought else schema.AgentMessageChunk
            yield kind(content=schema.TextContentBlock(text=chunk.text), message_id=chunk.message)

    def _start(self, update: Update, entry: CallEntry) -> schema.ToolCallStart:
        about = self._about(entry.call.tool, entry.arguments or {})
        if update.depth:
            about["title"] = f"{update.agent}: {about['title']}"
        id = self._id(update.run, entry.call.id)
        self._tools[id] = entry.call.tool
        return schema.ToolCallStart(tool_call_id=id, status="pending", **about)

    def _progress(self, update: Update, entry: CallEntry) -> Iterator[schema.ToolCallProgress]:
        id = self._id(update.run, entry.call.id)
        match update.event:
            case e.CallStarted():  # whoever approved it may have edited it
                about = self._about(entry.call.tool, entry.arguments or {}) if entry.proposed else {}
                yield schema.ToolCallProgress(tool_call_id=id, status="in_progress", **about)
            case e.CallFinished(_, content, instead="withheld"):  # a diff alone would look like an edit made
                title = f"Withheld: {self._about(entry.call.tool, entry.arguments or {})['title']}"
                planned: Any = [_code_block(forms.result_text(content)), *self._diffs(entry)]
                yield schema.ToolCallProgress(
                    tool_call_id=id, title=title, status="completed", content=planned
                )
            case e.CallFinished(_, content, status):
                self._output.pop(id, None)
                diffs = self._diffs(entry) if status == "ok" else []
                shown: Any = diffs or [_code_block(forms.result_text(content))]
                yield schema.ToolCallProgress(
                    tool_call_id=id, status="completed" if status == "ok" else "failed", content=shown
                )

    def _output_lines(self, run: str, progress: e.Progress) -> Iterator[schema.ToolCallProgress]:
        """An update replaces a call's content. A job's lines go to the call that started it."""
        if progress.call is None or (id := self._id(run, progress.call)) not in self._tools:
            return
        lines = self._output[id]
        if self._tools[id] != "shell":
            lines.clear()
        lines.append(progress.message)
        yield schema.ToolCallProgress(tool_call_id=id, content=[_code_block("\n".join(lines))])

    def _failed(self, run: str, calls: dict[str, CallEntry]) -> Iterator[schema.ToolCallProgress]:
        for id, entry in calls.items():
            if entry.call.tool:
                yield schema.ToolCallProgress(tool_call_id=self._id(run, id), status="failed")

    def _diffs(self, entry: CallEntry) -> list[Diff]:
        tool, arguments = entry.call.tool, entry.arguments or {}
        if (path := self._path(tool, arguments)) is None:
            return []
        if entry.ruling and entry.ruling.preview:
            return list(_diffs_of_preview(path, entry.ruling.preview))
        return list(_diffs_of_arguments(path, tool, arguments))

    def _about(self, tool: str, arguments: dict[str, Any]) -> dict[str, Any]:
        kind, name = _TOOLS.get(tool, ("other", ""))
        subject = given if isinstance(given := arguments.get(name), str) else ""
        path = self._path(tool, arguments)
        return {
            "title": shorten(f"{tool} {subject}".strip(), 200),
            "kind": kind,
            "raw_input": arguments,
            "locations": [schema.ToolCallLocation(path=path)] if path else [],
        }

    def _path(self, tool: str, arguments: dict[str, Any]) -> str | None:
        """The absolute path that a built-in file tool acts on."""
        match _TOOLS.get(tool), arguments:
            case (_, "path"), {"path": str(path)} if path:
                return os.path.normpath(os.path.join(self._workspace, path))
        return None

    def _id(self, run: str, call: str) -> str:
        return call if run == self._run else f"{run}:{call}"


def _code_block(text: str) -> schema.ContentToolCallContent:
    """Editors read text as Markdown. In a fence that it cannot close, it loads no image and hides nothing."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 3)
    return schema.ContentToolCallContent(content=schema.TextContentBlock(text=f"{fence}\n{text}\n{fence}"))


def _diffs_of_arguments(path: str, tool: str, arguments: dict[str, Any]) -> Iterator[Diff]:
    """For an edit that needs no approval, and so has no preview."""
    match tool, arguments:
        case "write_file", {"content": str(new)}:
            yield Diff(path=path, new_text=new)
        case "edit_file", {"old": str(old), "new": str(new)}:
            yield Diff(path=path, old_text=old, new_text=new)


def _diffs_of_preview(path: str, preview: str) -> Iterator[Diff]:
    """Each hunk of a unified diff, as the text before and after."""
    head, *hunks = re.split(r"^@@ .*\n", preview, flags=re.MULTILINE)
    for hunk in hunks:
        lines = re.findall(r"^([-+ ])(.*)(?:\n\\ No newline.*|(\n))", hunk, re.MULTILINE)
        old, new = ("".join(text + end for sign, text, end in lines if sign != other) for other in "+-")
        yield Diff(path=path, old_text=None if "--- /dev/null\n" in head else old, new_text=new)
