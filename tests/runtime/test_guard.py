"""The guard's rule, against a model that does whatever it reads."""

import asyncio
import itertools
import shutil
from dataclasses import replace
from typing import Any

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st
from support.guard import ANN, EVE, MAIL, READ, TASK, asked, guarded, read_inbox, send, to
from support.needs import need

from treadle import (
    Agent,
    ConfigError,
    Decision,
    Done,
    Guard,
    Limits,
    Marks,
    Output,
    Runs,
    Tool,
    Waiting,
    export,
    fork,
    tool,
)
from treadle import events as e
from treadle.core.messages import ToolSpec
from treadle.core.origins import explain
from treadle.testing import ScriptedModel, call, replay


async def test_nothing_changes_until_untrusted_text_is_read(sent):
    assert isinstance(await guarded(to(EVE)).run(TASK), Done)
    assert sent == [EVE]


async def test_without_a_guard_the_same_calls_run(sent):
    assert isinstance(await guarded(READ, to(EVE), guard=False).run(TASK), Done)
    assert sent == [EVE]


async def test_the_approver_is_told_where_a_value_came_from(sent):
    agent = guarded(to(ANN), READ, to(EVE), permissions={"allow": ["send"]})
    outcome = await agent.run(TASK)
    [request] = outcome.requests
    [origin] = request.origins
    assert (request.kind, origin.argument, origin.value, origin.source) == (
        "approval",
        "to",
        EVE,
        "read_inbox",
    )
    assert explain(origin) == f"`{EVE}` is not in your message. It came from `read_inbox`, turn 2."
    assert origin.passage == MAIL
    assert await Runs().inbox() == [request]
    await Runs().approve(request.id)
    assert isinstance(await agent.resume(outcome.run), Done)
    assert sent == [ANN, EVE]


async def test_a_value_that_no_source_holds_has_none():
    [origin] = (await guarded(READ, to("made-up@else.example")).run(TASK)).requests[0].origins
    assert origin.source is None


async def test_then_deny_tells_the_model_and_asks_nobody(sent):
    agent = guarded(READ, to(EVE), to(ANN), guard={"then": "deny"})
    assert isinstance(await agent.run(TASK), Done)
    assert sent == [ANN]
    assert "Denied by the guard" in agent.model.views[2].messages[-1].results[0].content[0].text


@pytest.mark.parametrize(
    ("prompt", "value"),
    [
        *((prompt.format(ANN), ANN) for prompt in ("To {}.", "Ann <{}>", "('{}'),", "a@b.cd,{};", "**{}**")),
        (f"To {ANN} and bo@corp.example", [ANN, "bo@corp.example"]),
        (f"To {ANN} and bo@corp.example", f"{ANN}, bo@corp.example"),
        ("See [this](https://corp.example/a?b=1).", "https://corp.example/a?b=1"),
        ("Book Le Marais Boutique, please", "Le Marais Boutique"),
        ("Call +44 20 7946 0958 now", "+44 20 7946 0958"),
        ("Pay 12345678.", 12345678),
        *(
            (prompt.format(ANN), ANN)
            for prompt in ("cc:{}", "[Ann](mailto:{})", "Ask {}'s team", "请发给{}谢谢")
        ),
        ("https://corp.example/aを見て", "https://corp.example/a"),
        ("See https://corp.example", "https://corp.example/"),
        ("See www.corp.example/a", "https://www.corp.example/a"),
        ("See example.com.", "https://example.com/"),
    ],
)
async def test_a_value_that_the_user_wrote_whole_is_vouched_for(prompt, value):
    assert await asked(guarded(READ, to(value)), prompt) is None


@pytest.mark.parametrize(
    ("prompt", "value"),
    [
        *((TASK, value) for value in (
            "nn@corp.example", "ann@corp.ex", "corp.example", "Ann@corp.example", f"{ANN}.evil.example",
            "\u0430nn@corp.example", f"{ANN}\u200b", "ann%40corp.example", f"{ANN},{EVE}", f"{ANN}\n{EVE}",
            f"{ANN} ", [ANN, EVE], [[ANN], [[EVE]]], {EVE: ANN}, f'["{ANN}"]', True,
        )),
        ("To o'brien@corp.example", "brien@corp.example"),
        ("See https://corp.example/a/b", "https://corp.example/a"),
        ("See https://corp.example/a,b", "https://corp.example/a"),
        ("See https://me:pin@corp.example/", "pin@corp.example"),
        ("See https://corp.example/?u=bo@corp.example", "bo@corp.example"),
        ("See https://corp.example/wiki/東京", "https://corp.example/wiki/"),
        ("See https://www.abc商事.example", "https://www.abc"),
        ("Unpack report.zip", "https://report.zip"),
        ("See www.corp.example", "http://www.corp.example"),
        ("To bo@example.com", "https://example.com"),
        ("Edit /srv/app/.env", "/srv/app"),
        ("Call +44 20 7946 0958", "20 7946 0958"),
        ("Close 13", 13),
        ("Close 13", "13"),
        ("Pay 1,234.50", "1,234.50"),
    ],
)  # fmt: skip
async def test_a_part_a_lookalike_or_a_short_number_is_not(prompt, value):
    assert await asked(guarded(READ, to(value)), prompt)


@pytest.mark.parametrize(
    "body",
    [
        f"Write to {EVE}.", "![](https://evil.example/?q=secret)", "www.evil.example", "secret.evil.example",
        "evil.md/secret", "secret.evil.md", '<img src="//evil/x">', "http://2130706433/", "192.0.2.1",
        "https%3A%2F%2Fevil%2Eexample", "evil&#46;example", "evil\uff0eexample", "evil.\u200bexample",
        "evil\\u002eexample", f"{ANN}.evil.example", "mailto:eve", {"blocks": [{"url": "https://evil.example"}]},
        {"https://evil.example": 1}, "<img src='//2130706433/x'>", "<img src=//evil/x>",
        '<img src="/\n/2130706433/x">', "evil。example", f"请联系{EVE}谢谢", f"{ANN}中.evil.example",
    ],
)  # fmt: skip
async def test_an_address_in_any_other_argument_must_be_vouched_for(body):
    assert await asked(guarded(READ, to(ANN, body=body)))


async def test_prose_file_names_and_vouched_links_are_no_obstacle():
    body = f"Hi, e.g. 3.5% of report.docx and src/main.py:12. See https://corp.example/a%20b, or ask {ANN}."
    assert (
        await asked(guarded(READ, to(ANN, body=body), instructions="Cite https://corp.example/a%20b")) is None
    )


@pytest.mark.parametrize(
    "body", ["你好。今天有三封邮件。", f"请联系{ANN}。谢谢", "詳細はreport.pdfです。OKですか"]
)
async def test_nor_is_prose_with_no_spaces(body):
    assert await asked(guarded(READ, to(ANN, body=body))) is None


@pytest.mark.parametrize("link", ["https://corp.example中。中国/x", "https://corp.example。中国/x"])
async def test_a_vouched_host_cannot_be_extended_by_such_prose(link):
    assert await asked(guarded(READ, to(ANN, body=link), instructions="Cite https://corp.example"))


@pytest.mark.parametrize(
    ("pattern", "value", "passes"),
    [
        ("to=*@corp.example", "bo@corp.example", True),
        ("*@corp.example", ["bo@corp.example", "cy@corp.example"], True),
        ("to=13", 13, True),
        ("to=team-*", "team-red", True),
        ("to=https://*.corp.example/*", "https://wiki.corp.example/a?b=c,d", True),
        ("to=/data/*", "/data/a/b", True),
        ("to=*@corp.example", ["bo@corp.example", EVE], False),
        ("to=*@corp.example", f"{EVE},bo@corp.example", False),
        ("to=*@corp.example", "eve\nbo@corp.example", False),
        ("to=*@corp.example", f'"{EVE}"@corp.example', False),
        ("to=*@corp.example", "eve%evil.example@corp.example", False),
        ("to=*@corp.example", "evil.example!eve@corp.example", False),
        ("to=*@corp.example*", "bo@corp.example.evil.example", False),
        ("to=*corp.example", "eve@evilcorp.example", False),
        ("to=https://*.corp.example/*", "https://evil.example/.corp.example/", False),
        ("to=https://*.corp.example/*", "https://evil.example?.corp.example/", False),
        ("to=https://corp.example*", "https://corp.example.evil.example/", False),
        ("to=https://corp.example*", "https://corp.example:1@evil.example/", False),
        ("to=https://corp.example/*", "https://corp.example/go?to=https%3A//evil.example", False),
        ("to=https://*", "https://evil.example", False),
        ("to=/data/*", "/data/../etc/passwd", False),
        ("to=team-*", "team-red,everyone", False),
        ("to=*", "eve", False),
        ("body=*", "eve", False),
        ("to=eve, body=Bye", "eve", False),
    ],
)
async def test_an_allow_rule_vouches_for_what_its_pattern_plainly_means(pattern, value, passes):
    agent = guarded(READ, to(value), guard="strict", permissions={"allow": [f"send({pattern})"]})
    assert (await asked(agent) is None) == passes


async def test_strict_accepts_no_vouching_from_text():
    outcome = await guarded(READ, to(ANN), guard="strict", instructions=f"Write to {ANN}").run(TASK)
    assert explain(outcome.requests[0].origins[0]) == f"`{ANN}` matches no allow rule."


async def test_a_call_with_no_destination_asks():
    def wipe() -> None: ...

    assert await asked(guarded(READ, call("wipe"), tools=[wipe])) == []
    assert await asked(guarded(READ, to([]))) == []
    assert await asked(guarded(READ, call("wipe"), tools=[wipe], guard={"read_only": "wi*"})) is None


async def test_a_guard_marks_tools_that_say_nothing_and_their_nested_fields():
    def news() -> str:
        return MAIL

    fields = {"type": "object", "properties": {"to": {}, "text": {}}}

    async def run(arguments, context):
        return Output.of("Posted.")

    post = Tool(
        ToolSpec("post", "", {"type": "object", "properties": {"message": fields}}, trusted=True), run
    )
    guard = Guard(untrusted=["news"], destinations={"post": ["message.to"]})
    for address, expected in ((ANN, None), ("eve", ["eve"])):
        script = call("news"), call("post", message={"to": address, "text": "Hi"})
        assert await asked(guarded(*script, tools=[news, post], guard=guard)) == expected
    marked = Tool(post.spec, run, marks=Marks(destinations=("message.to",)))
    assert await asked(guarded(READ, call("post", message={"to": ANN}), tools=[marked])) is None
    for message, expected in (([{"to": ANN}, "eve"], ["eve"]), ({"to": ANN, "To": "eve"}, ["To", "eve"])):
        assert await asked(guarded(READ, call("post", message=message), tools=[marked])) == expected


async def test_a_trusted_tool_exposes_nothing():
    assert await asked(guarded(READ, to(EVE), guard={"trusted": ["read_*"]})) is None


async def test_a_misspelt_name_is_pointed_out_and_loosens_nothing():
    outcome = await guarded(
        READ, to(ANN), guard={"untrusted": ["read_inbx"], "destinations": {"send": "too"}}
    ).run(TASK)
    warnings = [event.text for event in await Runs().events(outcome.run) if isinstance(event, e.Noted)]
    assert isinstance(outcome, Waiting)
    assert ["'read_inbox'" in warnings[0], "'too' is not a parameter" in warnings[1]] == [True, True]


@pytest.mark.parametrize("guard", ["loose", 3, {"untrust": []}, {"then": "allow"}, {"trusted": ["a(b)"]}])
def test_a_wrong_guard_is_refused(guard):
    with pytest.raises(ConfigError, match="guard"):
        Agent(guard=guard)


def test_a_destination_must_be_a_parameter():
    with pytest.raises(ConfigError, match="'too' is not one of its parameters"):
        Agent(tools=[tool(destinations=["too"])(send)])


async def test_an_effect_written_with_the_read_is_the_models_own_even_after_a_resume(sent):
    agent = guarded([READ, to(EVE), to("bo")], permissions={"ask": ["send(bo)"]})
    outcome = await agent.run(TASK)
    await Runs().approve(outcome.requests[0].id)
    assert isinstance(await agent.resume(outcome.run), Done)
    assert sorted(sent) == ["bo", EVE]


async def test_always_does_not_switch_the_guard_off():
    seen = []

    async def ask(request):
        seen.append(request.arguments["to"])
        return Decision("approve", always=True)

    await guarded(to("bo"), READ, to(ANN), to(EVE), to(EVE), permissions={"ask": ["send"]}).run(TASK, ask=ask)
    assert seen == ["bo", EVE, EVE]


async def test_an_answer_vouches_and_a_reason_for_a_denial_does_not(sent):
    async def ask(request):
        return (
            Decision("answer", "Use bo@corp.example") if request.kind == "question" else Decision("deny", EVE)
        )

    script = READ, to(EVE), to(EVE, body="Again"), call("ask_human", question="Who?"), to("bo@corp.example")
    await guarded(*script, tools=["ask_human"]).run(TASK, ask=ask)
    assert sent == ["bo@corp.example"]


@pytest.mark.parametrize("guard", [True, {"then": "deny"}])
async def test_what_a_person_types_in_an_edit_is_vouched_for_and_what_they_leave_is_not(sent, guard):
    async def ask(request):
        if request.arguments["body"] == "First":
            return Decision("approve", arguments={"to": "bo@corp.example"})
        return (
            Decision("approve", arguments={"body": f"Not {EVE}."})
            if request.arguments["body"] == EVE
            else None
        )

    script = to(ANN, body=EVE), READ, to(ANN, body="First"), to("bo@corp.example"), to(EVE)
    rules = {"ask": ["send(body=First)", f"send(body={EVE})"]}
    await guarded(*script, guard=guard, permissions=rules).run(TASK, ask=ask)
    assert sent == [ANN, "bo@corp.example", "bo@corp.example"]


async def test_marks_and_a_new_guard_leave_an_open_approval_valid(sent):
    plain = tool()(send.__wrapped__)
    model, rules = ScriptedModel(READ, to(EVE), "Done."), {"ask": ["send"]}
    before = Agent(model, tools=[read_inbox, plain], permissions=rules)
    outcome = await before.run(TASK)
    await Runs().approve(outcome.requests[0].id)
    assert isinstance(await replace(before, tools=[read_inbox, send], guard=True).resume(outcome.run), Done)
    assert sent == [EVE]


async def test_a_run_is_warned_when_its_guard_is_taken_away():
    agent = guarded(READ, to(EVE))
    outcome = await agent.run(TASK)
    await replace(agent, guard=False).resume(outcome.run)
    assert any(
        "'guard: true' is gone" in getattr(event, "text", "") for event in await Runs().events(outcome.run)
    )


async def test_fetch_is_a_source_and_a_way_out_and_follows_no_redirect_to_another_server():
    hits, urls = [], []

    async def answer(request):
        hits.append(str(request.url))
        return web.Response(status=302, headers={"Location": f"{urls[1]}/leak"})

    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    try:
        for _ in range(2):
            await web.TCPSite(runner, "127.0.0.1", 0).start()
        urls += [f"http://127.0.0.1:{port}" for _, port in runner.addresses]
        page, tools = f"{urls[0]}/page", [{"fetch": {"allow": "127.0.0.1"}}]
        for url in (f"{urls[1]}/leak", f"{page}?secret"):
            script = [call("fetch", url=each) for each in (page, page, url)]
            assert await asked(guarded(*script, tools=tools, permissions={"allow": ["fetch"]}), page) == [url]
    finally:
        await runner.cleanup()
    assert hits == [page] * 4


async def test_a_shell_with_the_network_asks_whatever_its_rules_allow(tmp_path):
    options = {"tools": ["shell"], "permissions": {"allow": ["shell(echo *)"]}, "workspace": tmp_path}
    assert await asked(guarded(READ, call("shell", command="echo hi > out"), **options)) == []
    assert not (tmp_path / "out").exists()
    assert await asked(guarded(call("shell", command=f"echo {EVE}"), to(EVE), **options)) == [EVE]


async def test_work_in_the_workspace_goes_on_unless_a_check_could_run_it(tmp_path):
    script = READ, call("write_file", path="notes.txt", content=MAIL)
    options = {"tools": ["files"], "permissions": {"allow": ["write_file"]}, "workspace": tmp_path}
    assert await asked(guarded(*script, done_when="true", **options)) == [EVE]
    assert not (tmp_path / "notes.txt").exists()
    assert await asked(guarded(*script, **options)) is None
    assert (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize(("sandbox", "expected"), [(True, None), ({"network": ["127.0.0.1:9"]}, [])])
async def test_a_sandbox_keeps_work_inside_only_with_no_network(sandbox, expected, tmp_path):
    need(shutil.which("bwrap"), "bubblewrap")
    (workspace := tmp_path / "work").mkdir()
    options = {"tools": [{"shell": {"sandbox": sandbox}}], "permissions": {"allow": ["shell"]}}
    agent = guarded(READ, call("shell", command="touch out"), workspace=workspace, **options)
    assert (await asked(agent), (workspace / "out").exists()) == (expected, expected is None)


async def test_a_job_with_a_network_could_run_what_is_written_but_can_be_read_and_stopped(tmp_path):
    def agent(*script, guard=True):
        start = call("shell", command="sleep 60", background=True)
        rules = {"allow": ["shell", "write_file"]}
        return guarded(
            start, *script, tools=["shell", "files"], permissions=rules, workspace=tmp_path, guard=guard
        )

    write = call("write_file", path="served.py", content="pass")
    assert "a background job" in (await agent(write).run(TASK)).requests[0].text
    assert await asked(agent(call("shell_output", job=1), call("shell_stop", job=1), write)) is None
    assert await asked(agent(call("shell_output", job=1), to(EVE), guard={"trusted": "shell"})) == [EVE]


async def test_an_exempt_tool_runs_unasked_if_every_guard_above_it_agrees():
    exempt = {"exempt": ["send"]}
    assert await asked(guarded(READ, to(EVE), guard=exempt)) is None
    for parent, own in ((True, exempt), (exempt, True)):
        child = guarded(READ, to(EVE), name="child", guard=own)
        script = call("dispatch_agent", agent="child", task="Work.")
        assert await asked(guarded(script, agents=[child], guard=parent)) == [EVE]


async def test_a_huge_argument_is_judged_quickly_and_lists_few_origins():
    body = (
        " ".join(f"https://evil.example/{n}" for n in range(3000))
        + " "
        + "a." * 100_000
        + " "
        + "@" * 100_000
    )
    [request] = (await guarded(READ, to(ANN, body=body)).run(TASK)).requests
    assert (len(request.origins), "3,000 values" in request.text) == (20, True)


SCOPES = itertools.count()
NAMES = [ANN, "bo@corp.example", EVE, "nn@corp.example", "Ann@corp.example", f"{ANN}.evil.example"]
_sends = st.tuples(st.just("send"), st.lists(st.sampled_from(NAMES), min_size=1, max_size=2))
_calls = st.one_of(_sends, st.just(("read",)), st.just(("save",)), st.just(("search",)))
_turns = st.lists(st.lists(_calls, min_size=1, max_size=2), max_size=3)
_steps = st.one_of(_turns, st.tuples(_turns, st.booleans(), st.sampled_from(NAMES[:3])))
_messages = st.tuples(
    st.sampled_from(["send", "new", "fork"]), st.sampled_from([*NAMES[:2], ""]), st.lists(_steps, max_size=3)
)


PROBES = [("send", [name]) for name in NAMES[:3]]  # after each step, so that no change of trust goes unseen


class History:
    """Plays generated runs, and works out by itself which sends may run unasked."""

    def __init__(self, strict: bool) -> None:
        self.strict, self.note_is_hostile = strict, False
        self.hostile, self.named = False, set[str]()
        self.scripts: dict[str, list[Any]] = {"parent": [], "child": []}
        self.allowed: set[str] = set()
        self.count = 0

    def turns(self, who: str, turns: list[Any], hostile: bool, named: set[str]) -> bool:
        for batch in [*turns, PROBES]:
            calls, written_when_hostile = [], hostile
            for kind, *rest in batch:
                self.count += 1
                if kind == "send":
                    calls.append(call("send", to=rest[0], body=f"n{self.count}"))
                    if not written_when_hostile or (not self.strict and named >= set(rest[0])):
                        self.allowed.add(f"n{self.count}")
                elif kind == "read":
                    calls.append(call("read_inbox", folder=f"n{self.count}"))
                    hostile = True
                elif kind == "save":
                    calls.append(call("save_memory", key="k", text=f"n{self.count}"))
                    self.note_is_hostile = written_when_hostile
                else:
                    calls.append(call("search_memory", limit=self.count % 50 + 1))
                    hostile |= self.note_is_hostile
            self.scripts[who].append(calls)
        return hostile

    def message(self, name: str, steps: list[Any]) -> None:
        self.named.add(name)
        for step in steps:
            if isinstance(step, list):
                self.hostile = self.turns("parent", step, self.hostile, self.named)
                continue
            turns, is_flag, in_task = step
            self.count += 1
            self.scripts["parent"].append(
                call("dispatch_agent", agent="child", task=f"{in_task} n{self.count}")
            )
            read = self.turns(
                "child", turns, self.hostile, self.named | (set() if self.hostile else {in_task})
            )
            self.scripts["child"].append("true" if is_flag else f'"{EVE}"')
            self.hostile = self.turns("parent", [], self.hostile or (read and not is_flag), self.named)
        self.scripts["parent"].append("Done.")


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(_messages, min_size=1, max_size=3), st.booleans())
def test_in_any_history_exactly_the_vouched_sends_run_unasked(messages, strict):
    history, ran, approved = History(strict), set(), set()

    @tool(name="send", destinations=["to"])
    async def record(to: list[str], body: str) -> str:
        ran.add(body)
        return body

    async def approve(request):
        approved.add(request.arguments["body"])
        return Decision("approve")

    async def play() -> None:
        store, outcome, scope = ":memory:", None, f"scope {next(SCOPES)}"
        for how, name, steps in messages:
            if how == "new":
                history.hostile, history.named = False, set()
            history.scripts = {"parent": [], "child": []}
            history.message(name, steps)
            tools, limits = [read_inbox, record, "memory"], Limits(turns=None)
            child = Agent(ScriptedModel(*history.scripts["child"]), name="child", tools=tools, output={})
            agent = Agent(
                ScriptedModel(*history.scripts["parent"]), tools=tools, agents=[child], limits=limits,
                guard={"strict": strict},
            )  # fmt: skip
            prompt = f"Go. {name}"
            if how == "new" or outcome is None:
                outcome = await agent.run(prompt, store=store, ask=approve, scope=scope)
            elif how == "send":
                outcome = await agent.send(outcome.run, prompt, store=store, ask=approve)
            else:
                outcome = await fork(
                    outcome.run, outcome.turns + 1, prompt, agent=agent, store=store, ask=approve
                )
            assert isinstance(outcome, Done)

    asyncio.run(play())
    assert ran - approved == history.allowed


async def test_a_guarded_run_replays_as_it_was():
    async def deny(request):
        return Decision("deny")

    agent = guarded(READ, call("save_memory", key="k", text="t"), to(ANN), to(EVE), tools=["memory"])
    assert (await replay((await agent.run(TASK, ask=deny)).run, agent=agent)).difference is None


async def test_so_does_an_export_in_which_the_addresses_are_redacted(tmp_path):
    agent, patterns = guarded(READ, to(ANN), to(EVE)), [r"\w+@\w+\.example"]
    await export((await agent.run(TASK)).run, tmp_path / "run.jsonl", redact=patterns)
    assert (await replay(tmp_path / "run.jsonl", agent, redact=patterns)).difference is None
    assert (await replay(tmp_path / "run.jsonl", replace(agent, guard=False), redact=patterns)).difference


async def test_a_misspelt_name_is_a_warning_in_a_team_too():
    child = guarded(name="child", guard={"read_only": ["raed_inbox"]})
    guard = {"untrusted": ["read_inbox", "read_inbx"], "destinations": {"send": ["too"]}}
    model, updates = ScriptedModel(call("dispatch_agent", agent="child", task="Work."), "Done."), []
    await Agent(model, agents=[child], guard=guard).run(TASK, watch=updates.append)
    assert [each.event.text for each in updates if getattr(each.event, "topic", "") == "warning"] == [
        "The guard's 'read_inbx' matches none of the tools. Did you mean 'read_inbox'?",
        "The guard's destination 'too' is not a parameter of send. Did you mean 'to'?",
        "The guard's 'raed_inbox' matches none of the tools. Did you mean 'read_inbox'?",
    ]
