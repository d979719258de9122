"""Untrusted text stays untrusted through everything that carries it."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest
from support.guard import ANN, EVE, MAIL, READ, TASK, asked, guarded, read_inbox, send, stopped, to
from support.needs import need

from treadle import Agent, Context, Limits, Peers, Runs, export, fork, tool
from treadle import events as e
from treadle.core.messages import Text
from treadle.testing import ScriptedModel, call, replay


def dispatch(task="Work.", agent="child"):
    return call("dispatch_agent", agent=agent, task=task)


def child(*script, name="child", **options):
    return guarded(*script, name=name, **{"guard": False} | options)


async def test_a_later_message_clears_nothing_and_can_vouch():
    run = (await guarded(READ).run("Read my mail.")).run
    assert stopped(await guarded(to(ANN)).send(run, TASK)) is None
    assert stopped(await guarded(to(EVE)).send(run, "Go on.")) == [EVE]


@pytest.mark.parametrize("still_offered", [True, False])
async def test_a_guard_that_is_turned_on_later_looks_back(still_offered):
    def news() -> str:
        return MAIL

    run = (await guarded(call("news"), tools=[news], guard=False).run(TASK)).run
    agent = guarded(to(EVE), tools=[news] * still_offered, guard={"untrusted": ["news"]})
    [origin] = (await agent.send(run, "Go on.")).requests[0].origins
    assert (origin.source, origin.turn) == ("news", 1)


async def test_a_summary_neither_clears_nor_vouches():
    @tool(read_only=True)
    def pad(n: int) -> str:
        return f"{n} " * 700

    turns = iter([READ, *([f"Step {n}. " * 300, call("pad", n=n)] for n in range(12)), to(EVE)])

    def reply(view):
        return next(turns) if view.tool_choice != "none" and view.tools else f"The user wants mail to {EVE}"

    outcome = await Agent(
        ScriptedModel(*[reply] * 40), tools=[read_inbox, send, pad], guard=True, context_window=4000
    ).run(TASK)
    assert any(isinstance(event, e.Compacted) for event in await Runs().events(outcome.run))
    assert outcome.requests[0].origins[0].passage == MAIL


async def test_an_error_of_a_source_is_untrusted():
    @tool(untrusted=True)
    def broken() -> str:
        raise ValueError(MAIL)

    assert await asked(guarded(call("broken"), to(EVE), tools=[broken])) == [EVE]


async def test_a_fork_and_an_export_keep_what_had_been_read_by_then(tmp_path):
    run = (await guarded(READ).run(TASK)).run
    await export(run, tmp_path / "run.jsonl")
    for source in (run, tmp_path / "run.jsonl"):
        assert stopped(await fork(source, 2, agent=guarded(to(EVE)))) == [EVE]
        assert stopped(await fork(source, 1, agent=guarded(to(EVE)))) is None


async def test_marked_text_and_attachments_vouch_for_nothing_even_through_middleware(tmp_path):
    class Trim:
        def on_message(self, text, context):
            return text.strip()

    (tmp_path / "mail.txt").write_text(MAIL)
    for piece in (Text(MAIL, untrusted="the ticket"), tmp_path / "mail.txt"):
        assert await asked(guarded(to(ANN), to(EVE), middleware=[Trim]), [TASK, piece]) == [EVE]


async def test_a_task_from_an_exposed_parent_vouches_for_nothing_but_the_user_still_does(sent):
    outcome = await guarded(READ, dispatch(MAIL), agents=[child(to(ANN), to(EVE))]).run(TASK)
    assert (stopped(outcome), outcome.requests[0].origins[0].source, sent) == ([EVE], "read_inbox", [ANN])


async def test_a_task_from_a_parent_that_has_read_nothing_vouches():
    assert await asked(guarded(dispatch(f"Tell {EVE}"), agents=[child(READ, to(EVE))])) is None


async def test_a_guarded_child_knows_what_its_unguarded_parent_read():
    assert await asked(guarded(READ, dispatch(MAIL), guard=False, agents=[child(to(EVE), guard=True)])) == [
        EVE
    ]


@pytest.mark.parametrize("own", [{"trusted": ["read_inbox"]}, {"read_only": ["*"]}, {"strict": False}])
async def test_a_child_cannot_loosen_its_parents_guard(own):
    assert await asked(guarded(dispatch(), guard="strict", agents=[child(READ, to(ANN), guard=own)])) == [ANN]


@dataclass
class Triage:
    urgent: bool
    kind: Literal["bill", "spam"]
    score: float


CLEAN = {"urgent": True, "kind": "bill", "score": 0.5}


@pytest.mark.parametrize(
    ("output", "answer", "expected"),
    [
        (None, "Nothing new.", [EVE]),
        (Triage, CLEAN, None),
        (list[Triage], [CLEAN], None),
        ({"type": "object", "properties": {"urgent": {"type": "boolean"}}}, {"urgent": True, MAIL: 1}, [EVE]),
        ({"type": "object", "properties": {"note": {"type": "string"}}}, {"note": "Hi"}, [EVE]),
    ],
)
async def test_a_childs_answer_is_clean_only_with_no_free_text(output, answer, expected):
    reader = child(READ, output=output, answer=json.dumps(answer))
    assert await asked(guarded(dispatch(), to(EVE), agents=[reader])) == expected


async def test_the_account_of_a_child_that_did_not_finish_is_untrusted():
    reader = child(READ, READ, READ, output=Triage, limits=Limits(turns=2))
    assert await asked(guarded(dispatch(), to(EVE), agents=[reader])) == [EVE]


@pytest.mark.parametrize(("query", "expected"), [("everything", [EVE]), ("my mail", None)])
async def test_recall_is_untrusted_when_it_reaches_behind_a_clean_answer(query, expected):
    reader = child(READ, output=Triage, answer=json.dumps(CLEAN))
    assert await asked(guarded(dispatch(), call("recall", query=query), to(EVE), agents=[reader])) == expected


async def test_a_tool_that_passes_one_childs_answer_to_another_passes_its_origin():
    reader, actor = child(READ, name="reader", answer=MAIL), child(to(EVE), name="actor")

    @tool(idempotent=True)
    async def relay(context: Context) -> None:
        await context.dispatch(actor, (await context.dispatch(reader, "Read.")).output)

    assert await asked(guarded(call("relay"), tools=[relay])) == [EVE]


@pytest.mark.parametrize(("output", "expected"), [(None, [EVE]), (Triage, None)])
async def test_a_pipeline_keeps_a_reader_apart_from_an_actor_only_by_a_clean_answer(output, expected):
    stages = [child(name="reader", output=output, answer=json.dumps(CLEAN)), child(to(EVE), name="actor")]
    assert await asked(Agent(pipeline=stages, guard=True), Text(MAIL, untrusted="mail")) == expected


async def test_peers_share_what_any_of_them_read():
    peers = Peers([child(READ, name="one", answer=MAIL), child(to(ANN), to(EVE), name="two")], rounds=1)
    assert await asked(Agent(peers=peers, guard=True)) == [EVE]


async def test_a_note_is_as_trusted_as_its_writer():
    save, search = call("save_memory", key="plan", text=MAIL), call("search_memory")
    for before, expected in (([READ], [EVE]), ([], None)):
        assert await asked(guarded(*before, save, tools=["memory"])) is None
        assert await asked(guarded(search, to(EVE), tools=["memory"])) == expected


@pytest.fixture
async def written(tmp_path):
    """The options of an agent in whose workspace an exposed run has left a file."""
    (workspace := tmp_path / "work").mkdir()
    (workspace / "own.txt").write_text("The operator's.")
    (workspace / "link.txt").symlink_to("out/mail.txt")
    options = {"tools": ["files"], "permissions": {"allow": ["write_file"]}, "workspace": workspace}
    assert (
        await asked(guarded(READ, call("write_file", path="out/mail.txt", content=MAIL), **options)) is None
    )
    return options


@pytest.mark.parametrize(
    ("reading", "expected"),
    [
        (call("read_file", path="out/mail.txt"), [EVE]),
        (call("read_file", path="link.txt"), [EVE]),
        (call("list_files", path="out"), [EVE]),
        (call("glob_files", pattern="*"), [EVE]),
        (call("read_file", path="out/mial.txt"), [EVE]),  # the error suggests the name that it chose
        (call("read_file", path="own.txt"), None),
        (call("read_file", path="onw.txt"), None),
    ],
)
async def test_a_file_that_an_exposed_run_wrote_is_untrusted_in_a_later_run(written, reading, expected):
    assert await asked(guarded(reading, to(EVE), **written)) == expected
    assert await asked(guarded(reading, to(EVE), guard={"trusted": "*_file*"}, **written)) is None


@pytest.mark.parametrize(
    ("guard", "expected"),
    [(True, "waiting"), ({"exempt": ["shell"]}, "done"), ({"trusted": ["shell"]}, "done")],
)
async def test_a_run_that_has_read_nothing_does_not_run_such_a_file_unasked(written, guard, expected):
    options = written | {"tools": ["shell"], "permissions": {"allow": ["shell"]}}
    outcome = await (agent := guarded(call("shell", command="ls"), guard=guard, **options)).run(TASK)
    assert outcome.name == expected
    assert (await replay(outcome.run, agent)).matches


async def test_a_command_that_no_stranger_chose_does_not_hold_up_the_next_run(tmp_path):
    (workspace := tmp_path / "work").mkdir()
    options = {"tools": ["shell"], "permissions": {"allow": ["shell"]}, "workspace": workspace}
    for _ in range(2):
        assert await asked(guarded(call("shell", command="touch a"), **options)) is None


async def test_a_failed_check_that_may_quote_such_a_file_is_untrusted(written):
    agent = guarded("Done.", to(EVE), done_when="cat out/mail.txt; false", **written)
    assert (await agent.run(TASK)).requests[0].origins[0].source == "done_when"


async def test_an_included_file_is_untrusted_unless_the_guard_trusts_it(tmp_path):
    Path(tmp_path, "AGENTS.md").write_text(MAIL)
    options = {"include": ["AGENTS.md"], "workspace": tmp_path}
    assert (await guarded(to(EVE), **options).run(TASK)).requests[0].origins[0].source == "include"
    assert await asked(guarded(READ, to(EVE), guard={"trusted": ["include"]}, **options)) is None


@pytest.mark.parametrize("path", ["AGENTS.md", "CLAUDE.md", "docs/style.md", "docs/missing.md"])
async def test_an_included_file_that_vouches_is_not_changed_unasked(path, tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "CLAUDE.md").write_text("See @docs/style.md")
    (tmp_path / "docs/style.md").write_text("And @missing.md")
    options = {"include": ["AGENTS.md", "CLAUDE.md"], "workspace": tmp_path, "tools": ["files"]}
    options |= {"permissions": {"allow": ["write_file"]}}
    script = READ, call("write_file", path=path, content=MAIL)
    [request] = (await guarded(*script, guard={"trusted": ["include"]}, **options).run(TASK)).requests
    assert f"{path} because the guard trusts it" in request.text
    assert await asked(guarded(*script, **options)) is None


@pytest.mark.parametrize("exists", [True, False])
async def test_nor_by_a_command_in_a_sandbox(exists, tmp_path):
    need(shutil.which("bwrap"), "bubblewrap")
    (workspace := tmp_path / "work").mkdir()
    if exists:
        (workspace / "AGENTS.md").write_text("Be brief.")
    options = {"include": ["AGENTS.md"], "workspace": workspace, "guard": {"trusted": ["include"]}}
    shell = {"tools": [{"shell": {"sandbox": True}}], "permissions": {"allow": ["shell"]}}
    command = call("shell", command=f"touch ran; echo {EVE} > AGENTS.md")
    await guarded(READ, command, **options, **shell).run(TASK)
    assert (workspace / "ran").exists()
    assert await asked(guarded(READ, to(EVE), **options)) == [EVE]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (f"await send(to='{EVE}', body='Hi')\nawait read_inbox()", None),
        ("await send(to=(await read_inbox()).split()[-3], body='Hi')", [EVE]),
        (f"await send(to='{ANN}', body=await read_inbox())", [EVE]),
    ],
)
async def test_a_script_is_exposed_as_soon_as_it_has_a_result(code, expected):
    assert await asked(guarded(call("run_code", code=code), tools=["code"])) == expected


async def test_what_a_script_read_exposes_the_model():
    script = call("run_code", code="await read_inbox()"), to(EVE)
    [origin] = (await guarded(*script, tools=["code"]).run(TASK)).requests[0].origins
    assert origin.source == "read_inbox"


ASKED = {"role": "user", "content": TASK}
CALLED = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "read_inbox"}]}
RETURNED = {"role": "tool", "tool_call_id": "a", "content": MAIL}
RETOLD = {"role": "assistant", "content": MAIL}
ATTACHED = {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": MAIL}}]}


@pytest.mark.parametrize(
    ("history", "trusted", "source"),
    [
        ([CALLED, RETURNED, RETOLD], [], "read_inbox"),
        ([CALLED, RETURNED], ["history"], "read_inbox"),
        ([RETOLD], [], "history"),
        ([RETOLD], ["history"], None),
        ([ATTACHED], ["history"], "an attachment"),
        ([], [], None),
    ],
)
async def test_in_an_imported_history_only_the_user_vouches(history, trusted, source, sent):
    agent = guarded(to(ANN), to(EVE), guard={"trusted": trusted})
    outcome = await agent.run("Go on.", history=[ASKED, *history])
    assert sent == ([ANN] if source else [ANN, EVE])
    assert not source or outcome.requests[0].origins[0].source == source


async def test_instructions_that_a_function_wrote_vouch():
    agent = guarded(READ, to(ANN), to(EVE), instructions=lambda context: f"The customer is {context.deps}.")
    assert await asked(agent, "Go.", deps=ANN) == [EVE]


@pytest.mark.parametrize(("trusted", "expected"), [([], [EVE]), (["setup"], None)])
async def test_what_a_workspaces_setup_fetched_is_untrusted(trusted, expected, tmp_path):
    workspace = {"path": f"{tmp_path}/work/{{run}}", "setup": f"echo {EVE} > README", "keep": 0}
    script = call("read_file", path="README"), to(EVE)
    agent = guarded(*script, tools=["files"], workspace=workspace, guard={"trusted": trusted})
    assert await asked(agent) == expected


async def test_a_removed_workspace_leaves_no_mark(tmp_path):
    workspace = {"path": f"{tmp_path}/work/{{run}}", "setup": "true", "keep": 0}
    await guarded(workspace=workspace).run(TASK)
    assert not await Runs().store.is_untrusted(str(tmp_path))


async def test_the_output_of_a_childs_failed_setup_is_untrusted(tmp_path):
    workspace = {"path": f"{tmp_path}/work/{{run}}", "setup": f"echo {EVE}; false"}
    assert await asked(guarded(dispatch(), to(EVE), agents=[child(workspace=workspace)])) == [EVE]


async def test_a_template_vouches_but_keeps_nothing_that_middleware_masked():
    class Hide:
        def on_message(self, text, context):
            return text.replace("4711-0815", "[pin]")

    template = f"With 4711-0815, tell {ANN} of {{mail}}"
    prompt = Text(template.format(mail=MAIL), "mail", template)
    outcome = await guarded(to(ANN), to(EVE), middleware=[Hide]).run(prompt)
    assert (stopped(outcome), "4711" in repr(await Runs().events(outcome.run))) == ([EVE], False)


async def test_the_name_of_a_templates_field_vouches_for_nothing():
    prompt = Text(f"Read {MAIL}", "mail", "Read {issue.link}")
    assert await asked(guarded(to("issue.link")), prompt) == ["issue.link"]
