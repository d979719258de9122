"""What Slack sends to /hooks/_slack: a press of one of our buttons, or a message for an agent."""

import asyncio
import html
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, cast, get_args

from treadle.config.service import OnSlack, ToSlack
from treadle.config.spec import AgentSpec
from treadle.core import untrusted
from treadle.core.calls import derive_id
from treadle.core.closure import not_recorded
from treadle.core.errors import AlreadyDecided, ConfigError, Expired, NotFound
from treadle.core.messages import Text
from treadle.core.outcomes import Decision, Request, Verb
from treadle.service import admission, logs, signatures
from treadle.service.access import Caller
from treadle.service.context import ServiceContext
from treadle.service.delivery import formatting, sending, slack_blocks, targets
from treadle.service.delivery.slack import CHANNEL, REPLY, THREAD
from treadle.service.errors import Conflict, Forbidden, Rejected, Unauthenticated
from treadle.service.operations import Operations
from treadle.service.triggers import payloads
from treadle.stores import codec, outbox
from treadle.stores.database import Connection
from treadle.stores.service import slack_messages
from treadle.util import words
from treadle.util.text import listed

HOOK = "_slack"
_ACK_TIME = 2.0  # seconds; after 3, Slack tells the person that the app is broken
USER = "slack_user"  # the label for who began a conversation
_WRITTEN = ("", "thread_broadcast", "file_share")  # the subtypes of messages that a person wrote

Place = tuple[AgentSpec, ToSlack]

_presses: set[asyncio.Task[None]] = set()


async def receive(service: ServiceContext, headers: Mapping[str, str], body: bytes) -> str | None:
    """Returns the challenge, if this is Slack's check of the address."""
    service.check_open()
    places = [
        (agent, each)
        for agent in service.registry.specs.values()
        for each in agent.service.slack
        if each.secret and signatures.is_from_slack(each.secret, headers, body)
    ]
    if not places:
        service.metrics.unsigned.labels(HOOK).inc()
        logs.warning("webhook.bad_signature", webhook=HOOK)
        raise Unauthenticated("X-Slack-Signature fits no Slack entry. Check its secret, and this clock.")
    payload = payloads.parse(body, headers.get("content-type", ""))
    match _text(payload, "type"):
        case "url_verification":
            return _text(payload, "challenge")
        case "event_callback":
            await _on_message(service, places, payload)
        case "block_actions":  # Slack never sends a press again, so a slow store must not lose it
            _presses.add(
                press := asyncio.create_task(_on_press(service, places, payload, codec.digest(body)))
            )
            press.add_done_callback(_forget)
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.shield(press), _ACK_TIME)
    return None


def _forget(press: "asyncio.Task[None]") -> None:
    _presses.discard(press)
    if not press.cancelled() and (error := press.exception()):
        logs.warning("slack.press_failed", error=str(error))


def _text(payload: Any, *paths: str) -> str:
    found = (each for path in paths for each in payloads.at(path, payload, {}))
    return next((each for each in found if isinstance(each, str)), "")


async def _on_press(service: ServiceContext, places: list[Place], payload: Any, key: str) -> None:
    verb, user = _text(payload, "actions.0.action_id"), _text(payload, "user.id")
    value = _text(payload, "actions.0.value", "actions.0.selected_option.value")
    id, identity, stamp, to = [*value.split(" ", 3), "", "", ""][:4]
    if verb not in get_args(Verb):  # it is not one of ours
        return
    request = await service.store.request(id)
    root = await service.store.summary((await service.store.summary(request.run)).root)
    place = next(
        (each for each in places if (each[0].name, targets.identity(each[1])) == (root.agent, identity)), None
    )
    if place is None or slack_blocks.reference(request, identity) != f"{id} {identity} {stamp}":
        raise NotFound("This button is not for a request of an agent that has this Slack entry.")
    channel, ts = _text(payload, "container.channel_id", "channel.id"), _text(payload, "container.message_ts")
    await service.database.write(
        partial(sending.adopt_copy, target=place[1], request=id, channel=channel, ts=ts)
    )
    note = _text(payload, f"state.values.{slack_blocks.NOTE}.{slack_blocks.NOTE}.value").strip()
    decision = Decision(cast(Verb, verb), note, to=to or None)
    if (refusal := await _decide(service, place, request, user, decision)) is None:
        await sending.update_slack(service.database, service.registry.specs)
    else:
        logs.info("slack.press_refused", request=request.id, user=user)
        where = {
            "channel": channel or place[1].slack,
            "user": user,
            "thread_ts": _text(payload, "container.thread_ts") if isinstance(place[1], OnSlack) else "",
        }
        await _tell(service, place, root.run, where, key, refusal)
    service.wake_worker()


async def _tell(
    service: ServiceContext, place: Place, run: str, where: dict[str, str], key: str, text: str
) -> None:
    """Only that user sees it, and once for each `key`."""
    fields = {
        "type": REPLY,
        "run": run,
        "agent": place[0].name,
        "detail": service.tree.scrub(text),
        "to": {name: each for name, each in where.items() if each},
    }
    await service.database.write(lambda connection: sending.add(connection, *place, key, fields))


async def _decide(
    service: ServiceContext, place: Place, request: Request, user: str, decision: Decision
) -> str | None:
    """What to tell the person, if their decision was not recorded."""
    agent, target = place
    if (name := target.approvers.get(user)) is None:
        return f"You are not among the approvers, so nothing was decided. Your Slack id is {user}."
    if late := await _too_late(service, request, decision.verb):
        return late
    has_files = request.attachments or slack_blocks.is_long(request)
    if (
        decision.verb in ("approve", "answer")
        and has_files
        and not await service.sender.has_asked(target, request)
    ):
        return "Its files are not all in the thread yet. Press again when they are."
    if decision.verb == "answer" and not decision.text:
        return "Write your answer in the field first."
    operations = Operations(service, Caller(name, ("decide",), (agent.name,), has_token=False))
    if not operations.is_reviewer(request):
        return f"This review was escalated to {request.reviewer}, so nothing was decided."
    try:
        await operations.decide(request.id, decision)
    except (AlreadyDecided, Expired) as error:
        return await _too_late(service, request, decision.verb) or str(error)
    except (ConfigError, Conflict, Forbidden) as error:
        return str(error)
    return None


async def _too_late(service: ServiceContext, request: Request, verb: Verb) -> str | None:
    closure = await service.store.closure(request)
    return f"{words.closed(closure)} {not_recorded(verb)}" if closure else None


async def _on_message(service: ServiceContext, places: list[Place], payload: Any) -> None:
    """A mention or a direct message starts a conversation, and any message in its thread continues it."""
    kind, user, channel, ts = (_text(payload, f"event.{name}") for name in ("type", "user", "channel", "ts"))
    by_a_person = not _text(payload, "event.bot_id") and _text(payload, "event.subtype") in _WRITTEN
    text = _plain(_text(payload, "event.text"), _text(payload, "authorizations.0.user_id"))
    if kind not in ("app_mention", "message") or not (by_a_person and user and channel and ts and text):
        return
    thread = _text(payload, "event.thread_ts") or ts
    starts = kind == "app_mention" or _text(payload, "event.channel_type") == "im"
    for agent, trigger in places:
        if not isinstance(trigger, OnSlack) or trigger is not agent.service.slack_trigger(channel):
            continue
        dry = ["dry run"] * agent.dry_run  # a real thread must not go on, nor a dry one once it is live
        run = derive_id(agent.name, "slack", channel, thread, *dry, length=16)
        began = await _began_by(service, run)
        # A run that is prepared for one person's labels must not act for another.
        if not trigger.lets_in(user) or (service.prepare and began not in (None, user)):
            logs.info("slack.user_refused", agent=agent.name, user=user)
        elif began or starts:
            where = {"channel": channel, "user": user, "thread_ts": thread}
            if began and await _answers_question(service, (agent, trigger), run, where, ts, text):
                continue
            # The words of a user whom only "*" lets in are untrusted.
            prompt = [Text(text, "" if user in listed(trigger.users) else trigger.source)]
            if not began and (above := await _answer_above(service, agent, channel, thread)):
                prompt.append(Text(above, trigger.source))
            labels = {"trigger": "slack", USER: began or user, CHANNEL: channel, THREAD: thread}
            # One message comes both as a mention and as a message, and again at each of Slack's retries.
            with suppress(Rejected):  # the thread is told, as of any outcome
                await admission.admit(
                    service, admission.Message(agent, prompt, labels, f"{channel} {ts}", run)
                )


async def _answers_question(
    service: ServiceContext, place: Place, run: str, where: dict[str, str], ts: str, text: str
) -> bool:
    """An approver's reply answers a question. Any other under an open request is told why it must wait."""
    identity, name = targets.identity(place[1]), place[1].approvers.get(where["user"])
    ids = await service.database.read(lambda each: slack_messages.requests_above(each, run, identity, ts))
    above = [await service.store.request(id) for id in ids]
    waiting = await service.store.still_open(above)
    if name and above and (request := above[0]).kind == "question":
        if [each for each in waiting if each.kind == "question"] == [request]:
            await _decide(service, place, request, where["user"], Decision("answer", text))
        # Slack sends a message more than once, so an earlier copy may have given the answer.
        closure = await service.store.closure(request)
        given = closure and closure.decision
        if given and (given.by, given.text) == (name, service.tree.scrub(text)):
            return True
    if waiting:
        note = "Your message decides nothing. The agent reads it once the open request is settled."
        await _tell(service, place, run, where, f"{where['channel']} {ts}", note)
    return False


async def _answer_above(service: ServiceContext, agent: AgentSpec, channel: str, thread: str) -> str:
    """The answer that heads the thread, if this agent delivered one there. Its run stays out of reach."""

    def find(connection: Connection) -> tuple[outbox.Delivery, bytes] | None:
        id = slack_messages.delivery_at(connection, agent.name, channel, thread)
        return None if id is None else outbox.get(connection, id)

    if (found := await service.database.read(find)) is None or found[0].type != outbox.ANSWER:
        return ""
    answer = formatting.text(codec.decode(found[1], dict[str, Any]))
    tag = untrusted.tag_for(answer)
    warning = untrusted.warning(tag, "your earlier answer, which heads this thread")
    return f"{warning}\n<{tag}>\n{answer}\n</{tag}>"


async def _began_by(service: ServiceContext, run: str) -> str | None:
    with suppress(NotFound):
        return (await service.store.summary(run)).labels.get(USER)
    return None


def _plain(text: str, own_user: str) -> str:
    """As the person saw it, without the mention of the app."""
    text = re.sub(r"<((?:https?|mailto):[^|<>]*)(?:\|[^<>]*)?>", r"\1", text.replace(f"<@{own_user}>", ""))
    return re.sub("&(?:amp|lt|gt);", lambda entity: html.unescape(entity[0]), text).strip()
