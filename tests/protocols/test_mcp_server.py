"""Through the official client: in this process for the calls, and over stdio for the command."""

import asyncio
import sys

import mcp_types as types
import pytest
from mcp import Client, StdioServerParameters
from mcp.shared.exceptions import MCPError

from treadle import Agent, Runs
from treadle.server.protocols.mcp.server import server_for
from treadle.server.protocols.run_client import LocalRunClient

PAY = {"prompt": 'pay {"to": "ada"}'}

both_eras = pytest.mark.parametrize("mode", ["legacy", "auto"])


def connect(project, mode, *replies, files=(), shown=None):
    left = list(replies)

    async def person(context, params):
        if shown is not None:
            shown.append(params)
        reply = left.pop(0)
        return types.ElicitResult(
            **({"action": reply} if isinstance(reply, str) else {"action": "accept", "content": reply})
        )

    run_client = LocalRunClient([Agent.load(file) for file in files or [project.file]], project.store, "mcp")
    return Client(server_for(run_client), mode=mode, elicitation_callback=person if replies else None)


def text(result):
    return "".join(part.text for part in result.content)


@both_eras
async def test_the_command_serves_on_stdio_whatever_tools_print_and_a_cancel_stops_the_run(
    project, mode, caplog
):
    words = ["-m", "treadle", "mcp", project.file, project.agent("second clerk")]
    command = StdioServerParameters(command=sys.executable, args=words, env=project.env, cwd="/")
    progress, lingering = [], asyncio.Event()

    async def heard(done, total, message):
        progress.append((done, message))
        if "lingering" in message:
            lingering.set()

    async def approve(context, params):
        return types.ElicitResult(action="accept", content={"approved": True})

    async with Client(command, mode=mode, elicitation_callback=approve) as client:
        assert (client.protocol_version == "2026-07-28") == (mode == "auto")
        tools = (await client.list_tools()).tools
        assert [(tool.name, tool.description) for tool in tools] == [
            ("clerk", "Pays people."),
            ("second_clerk", "Pays people."),
        ]
        result = await client.call_tool("clerk", {"prompt": "shout {}"}, progress_callback=heard)
        assert (text(result), result.is_error) == ("Result: Read ''.", False)
        assert progress == [(1, "clerk: turn 1"), (2, "clerk: calling shout"), (3, "clerk: turn 2")]
        assert "tools.py" in text(await client.call_tool("clerk", {"prompt": "list_files {}"}))
        assert text(await client.call_tool("second_clerk", PAY)) == "Result: Paid ada."

        calling = asyncio.create_task(
            client.call_tool("clerk", {"prompt": "linger {}"}, progress_callback=heard)
        )
        await lingering.wait()
        calling.cancel()
        while not await Runs(project.store).list(outcome="cancelled"):
            await asyncio.sleep(0.02)
    assert "noise" not in caplog.text


@both_eras
@pytest.mark.parametrize(
    ("reply", "paid", "said"),
    [
        ({"approved": True}, ["ada"], "Paid ada"),
        ({"approved": False, "reason": "Too dear"}, [], "Too dear"),
        ("decline", [], "Result:"),
        ("cancel", [], "outcome is waiting"),
        ({}, [], "outcome is waiting"),
        ({"approved": "no"}, [], "outcome is waiting"),
    ],
)
async def test_an_approval_is_an_elicitation_and_only_a_yes_runs_the_call(project, mode, reply, paid, said):
    shown = []
    async with connect(project, mode, reply, shown=shown) as client:
        result = await client.call_tool("clerk", PAY)
    assert said in text(result)
    assert project.paid == paid
    assert [each.message.split()[:5] for each in shown] == [["clerk", "wants", "to", "run", "pay:"]]
    assert 'to: "ada"' in shown[0].message


@both_eras
async def test_questions_reviews_and_a_sub_agents_requests_are_elicitations(project, mode):
    boss = project.write("boss.md", "---\nagents: [./clerk.md]\nreview: always\n---\nDelegate.")
    task = r'dispatch_agent {"agent": "clerk", "task": "ask_human {\"question\": \"Who?\"}"}'
    shown = []
    replies = {"answer": "Grace"}, {"decision": "approve"}
    async with connect(project, mode, *replies, files=[boss], shown=shown) as client:
        result = await client.call_tool("boss", {"prompt": task})
    assert (result.is_error, "Grace" in text(result)) == (False, True)
    assert [each.message.split("\n")[0] for each in shown] == ["Who?", "boss has an answer ready for review:"]


@pytest.mark.parametrize(("mode", "heard"), [("legacy", "yes"), ("auto", "None")])
async def test_a_question_inside_a_call_reaches_only_a_client_that_can_be_asked_then(project, mode, heard):
    async with connect(project, mode, {"answer": "yes"}) as client:
        assert text(await client.call_tool("clerk", {"prompt": "confirm {}"})) == f"Result: Heard {heard}."


@both_eras
async def test_a_client_that_cannot_be_asked_is_told_how_to_go_on(project, mode):
    async with connect(project, mode) as client:
        parked = await client.call_tool("clerk", PAY)
        run, [request] = parked.structured_content["run"], parked.structured_content["requests"]
        assert parked.is_error
        assert f"treadle approve {request['id']}" in text(parked)
        assert f'{{"run": "{run}"}}' in text(parked)
        await client.call_tool("clerk", {"run": run})
        assert project.paid == []

        await Runs(project.store).approve(request["id"])
        for _ in range(2):
            assert text(await client.call_tool("clerk", {"run": run})) == "Result: Paid ada."
        more = await client.call_tool("clerk", {"run": run, "prompt": "thanks"})
    assert (project.paid, more.structured_content["run"], text(more)) == (["ada"], run, "You said: thanks")


async def test_anything_but_done_is_an_error_that_names_outcome_and_reason(project):
    async with connect(project, "auto") as client:
        result = await client.call_tool("clerk", {"prompt": "refuse"})
    assert result.is_error
    assert "Its outcome is refused (model)." in text(result)
    assert [result.structured_content[key] for key in ("outcome", "reason", "output")] == [
        "refused",
        "model",
        None,
    ]


async def test_a_typed_answer_is_json(project):
    project.wire._script = ['{"total": 3}']
    schema = {"type": "object", "properties": {"total": {"type": "integer"}}}
    async with Client(server_for(LocalRunClient([Agent(output=schema)], project.store, "mcp"))) as client:
        assert (await client.call_tool("agent", {"prompt": "Sum."})).structured_content["output"] == {
            "total": 3
        }


async def test_bad_calls_say_what_is_wrong_and_start_nothing(project):
    other = (await Agent(name="other").run("hello", store=project.store)).run
    async with connect(project, "auto") as client:
        for arguments, said in [
            ({}, "The prompt is empty"),
            ({"prompt": 3}, "both text"),
            ({"task": "x"}, "`prompt`"),
            ({"run": "nowhere", "prompt": "x"}, "nowhere"),
            ({"run": other}, "has no run"),
        ]:
            result = await client.call_tool("clerk", arguments)
            assert result.is_error
            assert said in text(result)
        with pytest.raises(MCPError, match="Did you mean 'clerk'"):
            await client.call_tool("clerc", PAY)
    assert len(await Runs(project.store).list()) == 1


async def test_agents_whose_names_collide_once_cleaned_are_both_callable(project):
    async with Client(
        server_for(LocalRunClient([Agent(name="a.b"), Agent(name="a_b")], project.store, "mcp"))
    ) as client:
        results = [
            await client.call_tool(t.name, {"prompt": "hi"}) for t in (await client.list_tools()).tools
        ]
    assert [each.structured_content["agent"] for each in results] == ["a.b", "a_b"]


@both_eras
async def test_a_form_changes_an_argument(project, mode):
    async with connect(project, mode, {"approved": True, "set_to": "bob"}) as client:
        assert text(await client.call_tool("clerk", PAY)).startswith("Result: Paid bob.")
    assert project.paid == ["bob"]
