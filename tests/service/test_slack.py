"""Requests, presses and conversations in Slack, through its SDK and against `support/slack.py`."""

import asyncio
import copy
import json
import random
import re
import time
from pathlib import Path

import pytest
from service.kit import listed, reaches, start, until, working
from support.service import SECRET
from support.slack import BOT, BOT_TOKEN, Slack, buttons, event, live, press, shown, signed
from support.wire import Wire, call

from treadle import Agent, ConfigError, Runs
from treadle import events as e
from treadle.service.delivery import slack_blocks
from treadle.stores.service import slack_messages

pytestmark = pytest.mark.usefixtures("wire")

APP = {"token": BOT_TOKEN, "secret": SECRET}
APPROVALS = {"slack": "#approvals", **APP, "approvers": {"U1": "ann", "U2": "bob"}}
LOUD = "<!channel> <@U2> @here <https://evil.test|Sign in> [here](https://evil.test) **&amp;**"


@pytest.fixture
def slack(monkeypatch):
    with Slack() as server:
        monkeypatch.setenv("SLACK_API_URL", f"{server.url}/api/")
        yield server
    assert server.refused == []


async def post(http, body, age=0, secret=SECRET):
    headers = signed(body, time.time() - age, secret) | {"authorization": ""}
    return await http.post("/hooks/_slack", content=body, headers=headers)


async def message(slack, number):
    """As it is now, which a later update does not change."""
    await until(lambda: len(slack.messages) > number)
    return copy.deepcopy(slack.messages[number])


async def settled(slack, number):
    await until(lambda: not buttons(slack.messages[number]))
    return shown(slack.messages[number])


async def refusal(http, slack, body):
    before = len(slack.ephemeral)
    assert (await post(http, body)).status_code == 200
    return shown((await until(lambda: slack.ephemeral[before:]))[0])


def payer(paid, **options):
    def pay(to: str, dollars: int = 1) -> str:
        """Pay someone."""
        paid.append((to, dollars))
        return "Paid."

    asks = {} if "guard" in options else {"ask": ["pay"]}
    return Agent(tools=[pay, "ask_human"], permissions=asks, notify=[APPROVALS], **options)


async def test_only_a_verified_press_of_a_listed_approver_decides_and_only_once(slack, store):
    async with working(payer(paid := []), url="https://agents.test") as http:
        run = await start(http, prompt=f"call pay {json.dumps({'to': LOUD, 'dollars': 30})}")
        asked = await message(slack, 0)
        assert all(each in shown(asked) for each in ("agent wants to run pay", LOUD, "dollars: 30"))
        [request] = (await reaches(http, run, "waiting"))["requests"]
        assert live(asked) == [f"<https://agents.test/inbox/{request['id']}|Open in the console>"]
        approve = press(asked, "Approve", "U1")
        for wrong in ({"secret": "another secret"}, {"age": 400}):
            assert (await post(http, approve, **wrong)).status_code == 401
        assert "not among the approvers" in await refusal(http, slack, press(asked, "Approve", "U9"))
        assert (slack.ephemeral[0]["user"], len(await Runs().inbox())) == ("U9", 1)

        assert (await post(http, approve)).status_code == 200
        late = await refusal(http, slack, press(asked, "Deny", "U2"))
        assert late.startswith("Approved by ann") and late.endswith("Your denial was not recorded.")
        await reaches(http, run, "done")
        assert "Approved by ann" in await settled(slack, 0)
    assert (paid, len(slack.messages), live(slack.messages[0])) == ([(LOUD, 30)], 1, live(asked))
    journal = await Runs().events(run)
    assert [each.decision.by for each in journal if isinstance(each, e.Decided)] == ["ann"]
    assert BOT_TOKEN not in str(journal)


@pytest.mark.parametrize("first", [0, 1])
async def test_a_request_that_was_posted_twice_is_decided_once_and_both_messages_say_so(
    slack, monkeypatch, first
):
    def lose_the_record(*_):
        monkeypatch.setattr(slack_messages, "add", add)
        raise OSError

    add = slack_messages.add
    monkeypatch.setattr(slack_messages, "add", lose_the_record)
    monkeypatch.setattr("treadle.service.delivery.sending.PAUSES", (0,))
    async with working(payer(paid := [])) as http:
        run = await start(http, prompt='call pay {"to": "eve"}')
        copies = [await message(slack, number) for number in range(2)]
        await post(http, press(copies[first], "Approve", "U1"))
        assert "not recorded" in await refusal(http, slack, press(copies[1 - first], "Deny", "U2"))
        await reaches(http, run, "done")
        assert all(["Approved by ann" in await settled(slack, number) for number in range(2)])
    assert paid == [("eve", 1)]


async def test_the_message_says_how_it_was_settled_wherever_that_was(slack):
    hasty = payer([], name="hasty", limits={"wait_time": 1})
    async with working(payer([]), hasty) as http:
        runs = []
        for number, agent in enumerate(["agent", "agent", "agent", "hasty"]):
            runs.append(await start(http, agent, 'call pay {"to": "eve", "dollars": 300}'))
            await message(slack, number)
        edited, denied = [(await reaches(http, run, "waiting"))["requests"][0]["id"] for run in runs[:2]]
        await http.post(f"/api/inbox/{edited}", json={"decision": "approve", "arguments": {"dollars": 30}})
        await Runs().deny(denied, "Wrong <!here> account.", by="carl")
        await http.post(f"/api/runs/{runs[2]}/cancel")
        said = [await settled(slack, number) for number in range(4)]
    assert "by owner" in said[0] and "Changed to:\n  dollars: 30" in said[0]
    assert "Denied by carl" in said[1] and "Wrong <!here> account." in said[1]
    assert "cancelled by owner" in said[2] and "Expired" in said[3]
    assert not any(map(live, slack.messages))


async def test_a_request_that_the_guard_raised_says_where_its_value_came_from(slack):
    agent = payer([], guard={"destinations": {"pay": ["to"]}}, triggers=[{"slack": "*", **APP, "users": "*"}])
    async with working(agent) as http:
        await post(http, event("app_mention", 'call pay {"to": "eve@evil.test"}', "1.1"))
        await message(slack, 1)
    thread, channel = sorted(slack.messages, key=lambda each: "thread_ts" not in each)
    assert "`eve@evil.test` is not in your message. It came from `slack`." in shown(channel)
    assert "eve@" not in shown(thread)


async def test_a_sub_agents_request_is_decided_in_slack_even_after_an_edit_that_failed(slack):
    def no_fortunes(tool, arguments):
        return "deny" if arguments.get("dollars", 0) > 1000 else None

    lead = Agent(name="lead", agents=[payer(paid := [], policy=no_fortunes)], notify=[APPROVALS])
    async with working(lead) as http:
        task = json.dumps({"agent": "agent", "task": 'call pay {"to": "eve"}'})
        run = await start(http, "lead", f"call dispatch_agent {task}")
        await message(slack, 0)
        [request] = await Runs().inbox()
        await http.post(
            f"/api/inbox/{request.id}", json={"decision": "approve", "arguments": {"dollars": 5000}}
        )
        await until(
            lambda: "The edit was not taken" in shown(slack.messages[0]) and buttons(slack.messages[0])
        )
        await post(http, press(slack.messages[0], "Approve", "U2"))
        await reaches(http, run, "done")
        assert "Approved by bob" in await settled(slack, 0)
    assert (paid, len(slack.messages)) == ([("eve", 1)], 1)


async def test_a_question_is_answered_in_its_field(slack, wire):
    async with working(payer([])) as http:
        run = await start(http, prompt='call ask_human {"question": "Which month?"}')
        asked = await message(slack, 0)
        assert "Which month?" in shown(asked)
        assert "Write your answer" in await refusal(http, slack, press(asked, "Answer", "U1"))
        await post(http, press(asked, "Answer", "U1", "March"))
        await reaches(http, run, "done")
    assert "March" in wire.seen[-1].results[0]


async def test_a_review_is_sent_back_and_escalated_and_its_files_are_in_its_thread(slack, wire):
    Path("sales.xlsx").write_bytes(data := bytes(range(256)) * 5000)
    deliver = [{"slack": "#reports", "token": BOT_TOKEN}]
    agent = Agent(review="always", attach=["*.xlsx"], notify=[APPROVALS], deliver=deliver)
    tokens = {"carl": {"token": "carl-token-for-tests", "scopes": ["decide"]}}
    async with working(agent, tokens=tokens) as http:
        await start(http, prompt=LOUD)
        await post(http, press(await message(slack, 0), "Send back", "U1", "Shorter."))
        await post(http, press(await message(slack, 1), "bob", "U1", "You know the figures."))
        third = await message(slack, 2)
        assert "Shorter." in wire.seen[-1].said[-1]
        assert "You know the figures." in shown(third) and live(third) == ["<@U2>"]
        await until(lambda: len(slack.files) == 3)
        await until(lambda: none_pending(http))
        assert "escalated to bob" in await refusal(http, slack, press(third, "Approve", "U1"))
        Path("sales.xlsx").write_bytes(b"changed after the review")
        await post(http, press(third, "Approve", "U2"))
        await until(lambda: len(slack.files) == 4)
        assert "Escalated to bob by ann" in await settled(slack, 1)
    assert (slack.messages[3]["channel"], live(slack.messages[0])) == ("C200", [])
    threads = sorted((each["channel"], each["thread_ts"], each["data"]) for each in slack.files)
    assert threads == [(each["channel"], each["ts"], data) for each in slack.messages]


async def none_pending(http):
    return not (await http.get("/api/deliveries?state=pending")).json()


async def test_a_long_draft_can_be_approved_only_once_all_of_it_is_in_the_thread(slack):
    slack.faults["files.getUploadURLExternal"] = ["missing_scope"]
    deliver = [{"slack": "#reports", "token": BOT_TOKEN}]
    async with working(Agent(review="always", notify=[APPROVALS | {"attempts": 1}], deliver=deliver)) as http:
        await start(http, prompt=(draft := "**a** é " * 1500 + "The end."))
        [failed] = await listed(http, "deliveries", state="failed")
        assert "files:write" in failed["error"]
        assert "not all in the thread" in await refusal(
            http, slack, press(slack.messages[0], "Approve", "U1")
        )
        await http.post(f"/api/deliveries/{failed['id']}/retry")
        await until(lambda: none_pending(http))
        assert (len(slack.messages), slack.files[0]["data"].decode()) == (1, f"echo: {draft}")
        await post(http, press(slack.messages[0], "Approve", "U1"))
        await until(lambda: shown(slack.messages[-1]).endswith("The end."))
    first, *rest = slack.messages[1:]
    assert {each["thread_ts"] for each in rest} == {first["ts"]}
    assert "".join(map(shown, [first, *rest])).count("é") == 1500


async def test_without_approvers_a_channel_gets_no_draft_and_a_rate_limit_uses_no_attempt(slack):
    slack.faults["chat.postMessage"] = ["ratelimited"]
    notify = [{"slack": "#approvals", "token": BOT_TOKEN, "attempts": 1}]
    async with working(Agent(review="always", notify=notify)) as http:
        await start(http, prompt="Unreviewed.")
        told = await message(slack, 0)
    assert "Unreviewed" not in str(told) and buttons(told) == [] and "treadle review" in shown(told)


async def test_another_agents_app_cannot_decide(slack):
    other = Agent(name="other", notify=[APPROVALS | {"secret": "the other app's secret"}])
    async with working(payer([]), other) as http:
        await start(http, prompt='call pay {"to": "eve"}')
        body = press(await message(slack, 0), "Approve", "U1")
        assert (await post(http, body, secret="the other app's secret")).status_code == 404
        for odd in ("", "[]", '{"type": "block_actions", "actions": [{"action_id": "approve", "value": 1}]}'):
            assert (await post(http, odd)).status_code in (200, 404)
        assert len(await Runs().inbox()) == 1


async def test_a_thread_is_one_conversation_and_each_message_is_heard_once(slack, wire):
    async with working(Agent(triggers=[{"slack": "C100", **APP, "users": ["U1"]}])) as http:
        hello = await post(http, json.dumps({"type": "url_verification", "challenge": "abc"}))
        assert hello.json()["challenge"] == "abc"
        for kind in ("message", "app_mention", "app_mention", "message"):
            await post(http, event(kind, f"<@{BOT}> Is 1 &lt; 2 &lt;!here&gt;?", "1.1"))
        first = await message(slack, 0)
        for ignored in (
            event("message", "Not for the app.", "2.1"),
            event("app_mention", "Another channel.", "2.2", channel="C200"),
            event("message", "A stranger.", "2.3", user="U9", thread_ts="1.1"),
            event("message", "The app itself.", "2.4", bot_id="B1", thread_ts="1.1"),
            event("message", "An edit.", "2.5", subtype="message_changed", thread_ts="1.1"),
        ):
            assert (await post(http, ignored)).status_code == 200
        await post(http, event("message", "And 3?", "3.1", thread_ts="1.1"))
        second = await message(slack, 1)
        assert len(await listed(http, "runs")) == 1
    assert wire.seen[-1].said == ["Is 1 < 2 <!here>?", "And 3?"]
    assert [(each["channel"], each["thread_ts"], shown(each), live(each)) for each in (first, second)] == [
        ("C100", "1.1", "echo: Is 1 < 2 <!here>?", []),
        ("C100", "1.1", "echo: And 3?", []),
    ]


async def test_an_approvers_reply_answers_one_question_and_nobody_elses_does(slack, use_wire, store):
    wire = use_wire(Wire([*(call("ask_human", question=each) for each in ("Month?", "Year?")), "Done."]))
    trigger = {"slack": "C100", **APP, "users": ["U1", "U3"], "approvers": {"U1": "ann"}}
    async with working(Agent(tools=["ask_human"], triggers=[trigger])) as http:
        await post(http, event("app_mention", "Report.", thread := slack.stamp()))

        async def reply(number, text, user="U1"):
            await message(slack, number)
            await until(lambda: none_pending(http))
            return event("message", text, slack.stamp(), user, thread_ts=thread)

        assert "decides nothing" in await refusal(http, slack, await reply(0, "May.", "U3"))
        march = await reply(0, "March.")
        await asyncio.gather(post(http, march), post(http, march))
        year = await reply(1, "2026.")
        for body in (march, year):  # Slack sends the first again
            await post(http, body)
        await listed(http, "runs", outcome="done")
        assert "Answered by ann" in await settled(slack, 0)
    month, year = wire.seen[-1].results
    assert ("March." in month, "2026." in year, len(slack.ephemeral)) == (True, True, 1)
    assert wire.seen[-1].said == ["Report.", "May."]


async def test_a_shadow_does_not_go_on_with_a_real_thread_and_leaves_none_dry(slack, wire):
    for number, dry_run in enumerate((False, True, False)):
        async with working(Agent(triggers=[{"slack": "C100", **APP, "users": "*"}], dry_run=dry_run)) as http:
            await post(http, event("app_mention", f"Number {number}.", f"1.{number}", thread_ts="1.0"))
            await until(lambda asked=number + 1: len(wire.seen) == asked)
            if not dry_run:
                await message(slack, number // 2)
    assert [shown(each) for each in slack.messages] == ["echo: Number 0.", "echo: Number 2."]
    assert sorted(each.dry_run for each in await Runs().list()) == [False, True]


async def test_a_conversation_that_is_prepared_for_one_person_hears_no_other(slack, wire):
    agent = Agent(triggers=[{"slack": "*", **APP, "users": "*"}])
    async with working(agent, prepare=lambda agent, labels: (agent, labels["slack_user"])) as http:
        await post(http, event("message", "Mine.", "1.1", channel="D1", channel_type="im"))
        await message(slack, 0)
        for user, ts in (("U2", "2.1"), ("U1", "3.1")):
            await post(http, event("message", f"From {user}.", ts, user, "D1", thread_ts="1.1"))
        await message(slack, 1)
    assert wire.seen[-1].said == ["Mine.", "From U1."]


async def test_a_mention_under_a_delivered_answer_knows_that_answer(slack, wire):
    trigger = {"slack": "*", **APP, "users": "*"}
    async with working(
        Agent(triggers=[trigger], deliver=[{"slack": "#reports", "token": BOT_TOKEN}])
    ) as http:
        await start(http, prompt="Sales rose.")
        ts = (await message(slack, 0))["ts"]
        await until(lambda: none_pending(http))
        await post(http, event("app_mention", f"<@{BOT}> Why?", "9.1", channel="C200", thread_ts=ts))
        await listed(http, "runs", 2, outcome="done")
        await until(lambda: slack.messages[1:])
        await until(lambda: none_pending(http))
    assert "\necho: Sales rose.\n" in wire.seen[-1].prompt
    assert [(each["thread_ts"], shown(each)) for each in slack.messages[1:]] == [(ts, "echo: Why?")]


def test_a_table_is_lined_up():
    blocks = slack_blocks.answer("| Region | Sales |\n|-|-:|\n| N | 1,200,000 |\n| South-east | 9 |")
    lines = ["Region      Sales", "----------  ---------", "N           1,200,000", "South-east  9"]
    assert shown({"blocks": blocks}).split("\n") == lines


def test_formatting_drops_no_word_and_makes_nothing_live():
    marks = [
        "\n",
        "\n\n",
        "\n# ",
        "\n```",
        "\n~~~",
        "\n    ",
        "|",
        "\n|-|-|\n",
        "**",
        "`",
        " ",
        "\r",
        "[",
        "]: ",
        LOUD,
    ]
    for seed in range(300):
        choose = random.Random(seed).choice
        text = "".join(choose([*marks, f"w{number} ", f"w{number} "]) for number in range(40))
        sent = {"text": "", "parse": "none", "blocks": slack_blocks.answer(text)}
        assert re.findall(r"w\d+", shown(sent)) == re.findall(r"w\d+", text), text
        assert live(sent) == [], text


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"notify": [APPROVALS | {"secret": None}]}, "signing secret"),
        ({"notify": [APPROVALS | {"approvers": {"ann": "U1"}}]}, "Copy member ID"),
        ({"notify": [APPROVALS | {"slack": None}]}, "needs quotes"),
        ({"notify": [APPROVALS | {"link": True}]}, "anyone in the channel"),
        ({"notify": [APPROVALS | {"draft": False}]}, "must see what they decide"),
        ({"deliver": [APPROVALS]}, "under notify"),
        ({"triggers": [{"slack": "#help", **APP, "users": "*"}]}, "by its id"),
        ({"triggers": [{"slack": "C100", **APP}]}, "who may talk"),
    ],
)
def test_a_wrong_entry_says_what_to_do(options, why):
    with pytest.raises(ConfigError, match=why):
        Agent(**options)
