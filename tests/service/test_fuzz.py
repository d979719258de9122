"""Seeded mutations of what a service is sent or told. FUZZ=100 tries a hundred times as many."""

import copy
import json
import os
import random
import time
import unicodedata
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, urlencode

import msgspec
import pytest
from service.kit import front
from support.service import SECRET, github
from support.slack import BOT_TOKEN, event, signed

from treadle import Agent, ConfigError, Runs, Service
from treadle.config.service import Cron, service_settings
from treadle.core import attachments
from treadle.core.outcomes import Attachment, Request
from treadle.service import signatures
from treadle.service.delivery import links, slack_blocks, targets
from treadle.service.delivery.message import media_type
from treadle.service.triggers import payloads, schedule
from treadle.stores.search_text import plain

pytestmark = pytest.mark.usefixtures("wire")

TIMES = int(os.environ.get("FUZZ", 1))
PIECES = [
    *"\0\1\n\r\t ./\\*%_'\"{}[]<>|&=?#@-:,;`$\x7f\u202e\u0301\u0130ß²٣😀\ud83d",
    "", "..", "%s", "0", "-1", "```",
    "9" * 30, "9" * 5000, "a" * 300, "{run}", "payload", "headers.", "nan", "inf", "1e999", "**", "://",
]  # fmt: skip
VALUES = [
    None,
    True,
    False,
    0,
    -1,
    2**31,
    2**70,
    10**400,
    0.5,
    1e308,
    float("nan"),
    float("inf"),
    [],
    {},
    [[]],
]
APP = {"token": BOT_TOKEN, "secret": SECRET}


def text(chance, seed=""):
    for _ in range(chance.randint(1, 3)):
        at = chance.randint(0, len(seed))
        seed = seed[:at] + chance.choice(PIECES) + seed[at + chance.choice([0, 0, 1, 99]) :]
    return seed


def mutated(chance, value):
    """With one change, at any depth."""
    if isinstance(value, dict | list) and value and chance.random() < 0.9:
        value = copy.copy(value)
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if (roll := chance.random()) < 0.9:
            value[key] = mutated(chance, value[key])
        elif isinstance(value, dict) and roll < 0.95:
            value[text(chance, key)] = value.pop(key)
        else:
            del value[key]
        return value
    if chance.random() < 0.7:
        return text(chance, value if isinstance(value, str) else "")
    return chance.choice([*VALUES, [value], {"a": value}])


def mutations(count, *seeds):
    chance = random.Random(24)
    for _ in range(count * TIMES):
        value = chance.choice(seeds)
        for _ in range(chance.randint(1, 2)):
            value = mutated(chance, value)
        yield value


def texts(count, *seeds):
    chance = random.Random(24)
    return [text(chance, chance.choice(seeds)) for _ in range(count * TIMES)]


def as_stored(words):
    return words.replace("\ud83d", "\ufffd")


async def test_whatever_slack_sends_is_taken_or_refused(store, pay):
    triggers = [{"slack": "*", **APP, "users": "*", "approvers": {"U1": "ann"}}]
    http = front(agent := Agent(tools=[pay], permissions={"ask": ["pay"]}, triggers=triggers))
    [request] = (await agent.run('call pay {"to": "ann"}')).requests
    value = slack_blocks.reference(request, targets.identity(agent.spec.service.triggers[0]))
    press = {
        "type": "block_actions",
        "user": {"id": "U9"},
        "container": {"channel_id": "C1", "message_ts": "1.1", "thread_ts": "1.0"},
        "state": {"values": {"note": {"note": {"value": "Why."}}}},
        "actions": [{"action_id": "approve", "value": value}],
    }
    mention = json.loads(event("app_mention", "<@UBOT> See <https://a.test|a> &amp;", "1.1", thread_ts="1.0"))
    for payload in mutations(100, press, mention, {"type": "url_verification", "challenge": "abc"}):
        body = json.dumps(payload)
        body = urlencode({"payload": body}) if "actions" in body else body
        response = await http.post("/hooks/_slack", content=body, headers=signed(body, time.time()))
        assert response.status_code in (200, 400, 404), (body, response.text)
    assert await Runs().inbox() == [request]


async def test_no_json_that_passes_a_webhooks_filter_is_dropped():
    hook = {"webhook": "in", "secret": SECRET, "scheme": "github", "filter": {"action": "opened"}}
    http = front(Agent(triggers=[hook | {"prompt": "See {issue.title} and {issue.labels.*.name}."}]))
    for number, issue in enumerate(mutations(100, {"title": "Hi", "id": 7, "labels": [{"name": "bug"}]})):
        body = json.dumps({"action": "opened", "issue": issue}).encode()
        response = await http.post("/hooks/in", content=body, headers=github(body, str(number)))
        assert response.status_code == 202, body
    assert len(await Runs().list(limit=10**6)) == number + 1


def test_a_changed_link_is_never_valid():
    request = Request("0123456789ab", "approval", "run", created=1.5)
    link = str(links.signed("key", request, "ba9876543210", 1_800_000_000))
    for token in {*texts(1000, link), link.replace("-1800", "-01800")} - {link}:
        parsed = links.parse(token)
        assert parsed is None or parsed.request != request.id or not parsed.is_signed("key", request), token


async def test_any_link_gets_a_page():
    http = front(Agent())
    http.base_url = "http://localhost"
    for token in texts(30, f"{'a' * 12}-{'b' * 12}-1800000000-{'c' * 32}"):
        response = await http.get(
            f"/link/x{quote(token, safe='', errors='surrogatepass')}", follow_redirects=True
        )
        assert response.status_code == 404, token


async def test_any_event_is_kept_or_refused(store):
    trigger = {"event": "ci", "filter": {"build.*.id": [7, None]}, "prompt": "See {build.0}."}
    service = Service(Agent(tools=["wait"], triggers=[trigger]))
    for name, data in zip(texts(50, "ci"), mutations(50, {"build": [{"id": 7}]}), strict=True):
        for each in (name, "ci"):
            with suppress(ConfigError):
                await service.fire(each, data)
    kept = await Runs().store.database.read(lambda each: each.run("SELECT body FROM named_events"))
    assert len([msgspec.json.decode(body) for (body,) in kept]) > 40


def test_any_filter_and_prompt_can_be_held_against_any_payload():
    for payload, path in zip(
        mutations(1000, {"build": [{"id": 7}], "payload": {"a": None}}),
        texts(1000, "build.0.id", "payload.a"),
        strict=True,
    ):
        payload = payloads.parse(json.dumps(payload).encode(), "")
        assert payloads.passes({path: 7}, payload, {}) == any(
            each in (7, "7") for each in payloads.at(path, payload, {})
        )
        assert payloads.prompt(f"See {{{path}}}.", "event ci", payload, {}).startswith("See ")


def test_settings_work_or_are_refused_when_they_are_read():
    slack = {"slack": "C1", **APP, "approvers": {"U1": "ann"}}
    link = {"name": "ann", "expires": "3d"}
    seeds = [
        {"triggers": [{"cron": "0 7 1-9/2 * MON#2", "timezone": "Europe/Berlin", "missed": "skip"}]},
        {"triggers": [{"cron": "*/5 * L * *"}]},
        {"triggers": [{"webhook": "in", "secret": SECRET, "filter": {"a.b": [1]}, "max_body": "2MB"}]},
        {"triggers": [{"event": "ci", "filter": {"a": "b"}, "prompt": "{a}"}, slack | {"users": ["U1"]}]},
        {"rate": {"runs": 5, "per": "1h", "daily_cost": 1.5}, "next_run": {"min": "1m", "times": 3}},
        {"deliver": [{"webhook": "https://u:p@a.test:1/b", "secret": SECRET, "attempts": 2}]},
        {"deliver": [{"file": "out/{run}.md"}, {"command": "cat"}]},
        {"notify": [{"apprise": "json://a.test", "link": link, "draft": True}, slack]},
    ]
    for given in mutations(600, *seeds):
        if not isinstance(given, dict):
            continue
        try:
            settings = service_settings(
                dict.fromkeys(["triggers", "rate", "deliver", "notify", "next_run"]) | given
            )
        except ConfigError:
            continue
        assert all(isinstance(each, str) for each in (*settings.secrets, *settings.deciders))
        for each in (*settings.deliver, *settings.notify):
            assert targets.identity(each) and targets.label(each).encode()
            assert signatures.sign(getattr(each, "secret", None), "id", b"")
        for each in settings.triggers:
            assert not isinstance(each, Cron) or schedule.next_slot(each, 1.8e9) > 1.8e9


async def test_a_run_is_found_by_its_labels_and_words_or_they_are_refused(store):
    service, runs = Service(Agent()), Runs()
    for number, words in enumerate(texts(40, "user", "Größe")):
        try:
            run = await service.start(
                "agent", f"Go {words}", labels=(labels := {words: words, "n": str(number)})
            )
        except ConfigError:
            continue
        assert [each.run for each in await runs.list(labels=labels)] == [run], labels
        if number % 7 == 0:
            await runs.store.update_index()
        assert [each.run for each in await runs.list(search=words, labels=labels)] == [run], words


async def test_a_run_is_found_by_as_many_labels_as_it_may_have(store):
    service, labels = Service(Agent()), {f"n{number}": "1" for number in range(990)}
    run = await service.start("agent", "Go.", labels=labels)
    assert [each.run for each in await Runs().list(labels=labels)] == [run]
    assert await Runs().list(labels=labels | {"n989": "2"}) == []
    with pytest.raises(ConfigError, match="at most 1,000 labels"):
        await Runs().list(labels={str(number): "" for number in range(1001)})


def test_an_attachments_name_is_a_new_plain_file(tmp_path):
    names = texts(600, "report.pdf", "a/b.tar.gz", "é" * 200)
    for some in (names[start : start + 20] for start in range(0, len(names), 20)):
        found = attachments.read([], [Attachment(each, 0, "", each) for each in some])
        assert len({unicodedata.normalize("NFC", name).casefold() for name in found}) == len(some)
        for name in found:
            assert Path(name).name == name == name.strip(". ") != "" and len(name.encode()) <= 120, name
            assert name.isprintable() and "/" in media_type(name)


def test_any_answer_makes_slack_blocks():
    for answer in texts(300, "# A\n\n**b** `c`\n\n| d | e |\n| - | - |\n| 1 | 2 |\n\n```py\nf\n```\n"):
        assert slack_blocks.answer(as_stored(answer))[0]["elements"]


def test_a_long_row_of_accents_is_normalised_in_pieces(monkeypatch):
    lengths, normalize = [], unicodedata.normalize
    monkeypatch.setattr(
        unicodedata, "normalize", lambda form, text: lengths.append(len(text)) or normalize(form, text)
    )
    assert plain("Cafe\u0301 a" + "\u0301\u0323\uff9e" * 5000).startswith("café ")
    assert max(lengths) < 200
