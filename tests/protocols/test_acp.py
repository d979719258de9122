"""Through the official client: in this process for the sessions, and over stdio for the command."""

import asyncio
import base64
import json
import socket
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import acp
import pytest
from acp import RequestError, schema
from hypothesis import given
from hypothesis import strategies as st
from support.wire import Wire, error, say

from treadle import Agent, Runs
from treadle.core.outcomes import Request
from treadle.server.protocols.acp.server import serve
from treadle.server.protocols.acp.translator import AcpTranslator
from treadle.testing import replay
from treadle.tools.builtin.files.editing import Change

PAY = 'pay {"to": "ada"}'
COUNTER = """
from mcp.server.mcpserver import MCPServer
import itertools, os
server, numbers = MCPServer("counter"), itertools.count(int(os.environ["FIRST"]))
@server.tool()
def count() -> str:
    return str(next(numbers))
server.run()
"""


class Editor:
    def __init__(self, *choices, forms=None):
        """`forms` are what the person fills in, or None to close one. Without them, the editor has none."""
        self.forms, self.options = forms, []
        self.updates, self.asked, self.choices = [], [], list(choices)
        self.lingering = asyncio.Event()

    async def session_update(self, session_id, update, **_):
        self.updates.append(update)
        if "lingering" in str(update):
            self.lingering.set()

    async def request_permission(self, options, session_id, tool_call, **_):
        self.asked.append(tool_call)
        self.options = [option.option_id for option in options]
        if (kind := self.choices.pop(0)) is None:
            return schema.RequestPermissionResponse(outcome=schema.DeniedOutcome())
        chosen = next(option.option_id for option in options if kind in (option.kind, option.option_id))
        return schema.RequestPermissionResponse(outcome=schema.AllowedOutcome(option_id=chosen))

    async def create_elicitation(self, message, mode, **_):
        if (filled := self.forms.pop(0)) is None:
            return schema.CancelElicitationResponse(action="cancel")
        assert filled.keys() <= mode.requested_schema.properties.keys()
        return schema.AcceptElicitationResponse(action="accept", content=filled)

    async def begin(self, connection, folder, servers=()):
        self.connection = connection
        offer = schema.ClientCapabilities(elicitation={"form": {}} if self.forms else None)
        await connection.initialize(protocol_version=acp.PROTOCOL_VERSION, client_capabilities=offer)
        self.session = (await connection.new_session(cwd=str(folder), mcp_servers=list(servers))).session_id

    async def say(self, text, *more):
        self.updates.clear()
        return (
            await self.connection.prompt(
                session_id=self.session, prompt=[schema.TextContentBlock(text=text), *more]
            )
        ).stop_reason

    def text(self, kind="agent_message_chunk"):
        return "".join(update.content.text for update in self.updates if update.session_update == kind)

    @property
    def statuses(self):
        return [update.status for update in self.updates if getattr(update, "status", None)]


@asynccontextmanager
async def opened(project, *choices, file=None, servers=(), forms=None):
    editor = Editor(*choices, forms=forms)
    (reader, writer), theirs = [await asyncio.open_connection(sock=each) for each in socket.socketpair()]
    serving = asyncio.create_task(serve(Agent.load(file or project.file), project.store, theirs))
    connection = acp.connect_to_agent(editor, writer, reader, use_unstable_protocol=bool(forms))
    try:
        await editor.begin(connection, project.folder, servers)
        yield editor
    finally:
        await connection.close()
        writer.close()
        await serving
        theirs[1].close()


async def test_the_command_streams_a_turn_whatever_tools_print_and_ends_with_its_editor(project, caplog):
    editor = Editor()
    spawned = acp.spawn_agent_process(
        editor, sys.executable, "-m", "treadle", "acp", project.file, env=project.env
    )
    async with spawned as (connection, process):
        await editor.begin(connection, project.folder)
        assert await editor.say("shout {}") == "end_turn"
        assert (editor.text(), editor.text("agent_thought_chunk")) == ("On it.Result: Read ''.", "Hmm.")
        assert editor.statuses == ["pending", "in_progress", "completed"]
        prompting = asyncio.create_task(editor.say("linger {}"))
        await editor.lingering.wait()
        process.stdin.close()
        assert await process.wait() == 0
        await asyncio.gather(prompting, return_exceptions=True)
        assert b"Traceback" not in await process.stderr.read()
    assert (await Runs(project.store).get(editor.session[:6])).outcome.name == "cancelled"
    assert "noise" not in caplog.text


@pytest.mark.parametrize(
    ("choices", "paid"),
    [(["allow_once", "reject_once"], ["ada"]), (["allow_always"], ["ada", "ada"])],
)
async def test_an_approval_is_a_permission_request(project, choices, paid):
    async with opened(project, *choices) as editor:
        assert [await editor.say(PAY), await editor.say(PAY)] == ["end_turn", "end_turn"]
    assert (project.paid, len(editor.asked)) == (paid, len(choices))
    assert editor.asked[0].raw_input == {"to": "ada"}
    assert "edit" not in editor.options
    assert editor.statuses[-1] == ("completed" if len(paid) == 2 else "failed")
    assert [run.run for run in await Runs(project.store).list()] == [editor.session]


async def test_an_editor_with_forms_can_edit_a_call_and_correct_an_answer(project):
    file, forms = project.agent("checked", "review: always"), [None, {"set_to": "bo"}, {"answer": "Paid."}]
    async with opened(project, "edit", "edit", "edit", file=file, forms=forms) as editor:
        assert await editor.say(PAY) == "end_turn"
    assert (project.paid, len(editor.asked)) == (["bo"], 3)  # closing the form decided nothing
    assert (await Runs(project.store).get(editor.session)).outcome.output == "Paid."


async def test_a_dry_run_and_its_withheld_calls_are_marked(project):
    async with opened(project, file=project.agent("shadow", "dry_run: true")) as editor:
        assert await editor.say(PAY) == "end_turn"
    assert "Withheld: pay" in [getattr(each, "title", "") for each in editor.updates]
    assert "This was a dry run: 1 call withheld." in editor.text() and project.paid == []


async def test_a_job_lasts_for_the_session_and_streams_and_always_is_narrow(project):
    job = "until [ -e go ]; do sleep 0.02; done; echo one; echo two"
    file = project.agent("dev", tools="shell")
    async with opened(project, "allow_always", "allow_once", file=file) as editor:
        await editor.say("shell " + json.dumps({"command": job, "background": True}))
        started = next(each for each in editor.updates if each.session_update == "tool_call")
        await editor.say('shell {"command": "touch go; sleep 0.7"}')
        news = [each for each in editor.updates if getattr(each, "tool_call_id", "") == started.tool_call_id]
    assert "job 1: one\njob 1: two" in news[-1].content[0].content.text
    assert len(editor.asked) == 2


async def test_a_scripts_calls_are_shown_and_asked_about_one_by_one(project):
    agent = project.agent("coder", tools="code")
    async with opened(project, "allow_once", "allow_once", file=agent) as editor:
        assert await editor.say("""run_code {"code": "[await pay(to=to) for to in 'ab']"}""") == "end_turn"
    begun = [each.raw_input for each in editor.updates if each.session_update == "tool_call"]
    assert begun[1:] == [each.raw_input for each in editor.asked] == [{"to": "a"}, {"to": "b"}]
    assert (project.paid, editor.statuses.count("completed")) == (["a", "b"], 3)


async def test_an_edit_is_a_diff_in_the_editors_folder(project):
    notes = Path(project.write("notes.txt", "one\ntwo\n"))
    async with opened(project, "allow_once") as editor:
        await editor.say('write_file {"path": "notes.txt", "content": "one\\nthree\\n"}')
    [asked] = editor.asked
    [diff] = asked.content
    assert (asked.kind, diff.path, diff.old_text, diff.new_text) == (
        "edit",
        str(notes),
        "one\ntwo\n",
        "one\nthree\n",
    )
    assert notes.read_text() == "one\nthree\n"
    assert [u.content for u in editor.updates if getattr(u, "status", "") == "completed"] == [[diff]]


LINES = st.lists(
    st.sampled_from(["a\n", "@@ b\n", "--- c\n", "\n", "\\ d\n", "+"]), min_size=1, max_size=3
).map("".join)


@given(LINES, LINES)
def test_a_diff_shows_exactly_the_text_before_and_after(before, after):
    preview = Change(Path("f"), "f", before, after).diff()
    request = Request(
        "r", "approval", "run", call="c", tool="write_file", arguments={"path": "f"}, preview=preview
    )
    if before != after:
        [diff] = AcpTranslator("run", "/work", False).permission_call(request).content
        assert (diff.old_text, diff.new_text) == (before, after)


async def test_a_cancel_stops_a_call_or_a_permission_request_and_the_session_goes_on(project):
    async with opened(project, None) as editor:
        prompting = asyncio.create_task(editor.say("linger {}"))
        await editor.lingering.wait()
        with pytest.raises(RequestError, match="still working"):
            await editor.connection.prompt(
                session_id=editor.session, prompt=[schema.TextContentBlock(text="more")]
            )
        await editor.connection.cancel(session_id=editor.session)
        assert (await prompting, editor.statuses[-1]) == ("cancelled", "failed")
        assert await editor.say(PAY) == "cancelled"
        assert await Runs(project.store).inbox() == []
        assert (await editor.say("hello"), editor.text()) == ("end_turn", "You said: hello")
    assert project.paid == []


async def test_a_session_is_listed_loaded_and_resumed_by_a_later_process(project):
    async with opened(project) as first:
        assert await first.say('ask_human {"question": "Who?"}') == "end_turn"
        assert first.text().strip().endswith("Who?")
    async with opened(project) as editor:
        where = {"cwd": str(project.folder), "session_id": first.session}
        listed = await editor.connection.list_sessions(cwd=str(project.folder))
        assert [each.session_id for each in listed.sessions] == [first.session]
        await editor.connection.resume_session(**where)
        assert editor.updates == []
        await editor.connection.load_session(**where, mcp_servers=[])
        assert (editor.text("user_message_chunk"), editor.text()) == (
            'ask_human {"question": "Who?"}',
            first.text(),
        )
        editor.session = first.session
        assert await editor.say("Grace") == "end_turn"
        assert ("Grace" in editor.text(), editor.statuses) == (True, ["completed"])


async def test_the_editors_mcp_servers_are_offered_and_last_for_the_session(project):
    env = [schema.EnvVariable(name="FIRST", value="7")]
    server = schema.McpServerStdio(name="counter", command=sys.executable, args=["-c", COUNTER], env=env)
    async with opened(project, "allow_always", servers=[server]) as editor:
        for expected in ("7", "8"):
            await editor.say("counter__count {}")
            assert editor.text() == f"On it.Result: {expected}"


async def test_a_pipeline_shows_its_agents_calls_and_only_its_own_answer(project):
    flow = project.write("flow.md", "---\npipeline: [./clerk.md]\nreview: always\n---\n")
    async with opened(project, "allow_once", "allow_once", file=flow) as editor:
        assert await editor.say(PAY) == "end_turn"
    assert (editor.text(), project.paid) == ("Result: Paid ada.", ["ada"])
    assert [asked.title for asked in editor.asked] == ["pay", "Review the answer of flow"]


@pytest.mark.parametrize(
    ("script", "more", "stop"),
    [
        (lambda seen: say("No.", stop="refused"), "", "refusal"),
        (lambda seen: say("Half", stop="truncated"), "", "max_tokens"),
        (None, "limits: {turns: 1}", "max_turn_requests"),
    ],
)
async def test_stop_reasons_are_true(project, script, more, stop):
    project.wire._script = script or project.wire._script
    async with opened(project, file=project.agent("strict", more)) as editor:
        assert await editor.say("list_files {}") == stop
    assert "has no answer" in editor.text()


async def test_an_outcome_with_no_stop_reason_is_an_error(project):
    project.wire._script = [error(401, "Bad key")]
    async with opened(project) as editor:
        with pytest.raises(RequestError, match=r"failed \(auth\)") as caught:
            await editor.say("hello")
    assert caught.value.data == {"run": editor.session, "outcome": "failed", "reason": "auth"}


async def test_files_and_images_reach_the_model_and_bad_input_is_explained(project):
    png = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(20)).decode()
    file = schema.EmbeddedResourceContentBlock(
        resource=schema.TextResourceContents(uri="file:///a.py", text="x = 1")
    )
    async with opened(project) as editor:
        await editor.say("look", file, schema.ImageContentBlock(data=png, mime_type="image/png"))
        assert b"x = 1" in project.wire.seen[0].raw
        assert png.encode() in project.wire.seen[0].raw
        for attempt, said in [
            (editor.say(" "), "The prompt is empty"),
            (editor.say("look", schema.ImageContentBlock(data="a", mime_type="image/png")), "not base64"),
            (editor.connection.new_session(cwd="relative", mcp_servers=[]), "absolute path"),
            (editor.connection.load_session(cwd="/", session_id="nowhere", mcp_servers=[]), "no session"),
        ]:
            with pytest.raises(RequestError, match=said):
                await attempt


async def test_a_refused_prompt_is_left_out_of_the_next(project, use_wire):
    wire = use_wire(Wire(["Hello.", say("No.", stop="refused"), "Fine."]))
    async with opened(project) as editor:
        stops = [await editor.say(text) for text in ("Hi", "Something bad", "Something good")]
    assert stops == ["end_turn", "refusal", "end_turn"]
    assert [each.text for each in wire.seen[-1].messages] == ["Hi", "Hello.", "Something good"]
    assert (await replay(editor.session, store=project.store)).matches
