"""Webhooks and named events, each turned into a message for admission."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from treadle.core.errors import NotFound
from treadle.harness import admission, logs, payloads, signatures
from treadle.harness.admission import Message
from treadle.harness.errors import Rejected, Unauthenticated
from treadle.harness.station import Station
from treadle.runtime.agent import Agent
from treadle.runtime.duties import OnEvent
from treadle.stores import codec

MOST_HOPS = 10  # agents that set each other off, in a row
_PRIVATE = ("authorization", "proxy-authorization", "cookie")


class Received(Struct, frozen=True):
    run: str | None = None  # None: the filter let it pass by, or it was a greeting
    challenge: str | None = None  # what Slack wants to hear when the address is first set


class Fired(Struct, frozen=True):
    runs: list[str]
    rejections: list[Rejected]


async def receive(station: Station, name: str, given: Mapping[str, str], body: bytes) -> Received:
    if name not in station.roster.hooks:
        raise NotFound(f"There is no webhook {name[:100]!r}. Declare it under an agent's triggers.")
    agent, hook = station.roster.hooks[name]
    headers = {key.lower(): value for key, value in given.items() if key.lower() not in _PRIVATE}
    try:
        delivery = signatures.verify(hook, headers, body)
    except Unauthenticated:
        station.metrics.unsigned.labels(name).inc()
        logs.warning("webhook.bad_signature", webhook=name)
        raise
    payload = payloads.parse(body, headers.get("content-type", ""))
    if hook.scheme == "slack" and isinstance(payload, dict):
        if payload.get("type") == "url_verification":
            return Received(challenge=str(payload.get("challenge", "")))
        payload.pop("token", None)  # Slack's older proof of origin, and so a secret
        delivery = payload.get("event_id")
    greeting = hook.scheme == "github" and headers.get("x-github-event") == "ping"
    if greeting or not payloads.passes(hook.filter, payload, headers):
        logs.info("webhook.ignored", webhook=name)
        return Received()
    prompt = payloads.prompt(hook.prompt, f"webhook {name}", payload, headers)
    key = f"{name} {delivery or codec.digest(body)}"
    return Received(
        await admission.admit(station, Message(agent, prompt, {"trigger": "webhook", "webhook": name}, key))
    )


async def fire(
    station: Station, agents: Iterable[Agent[Any]], name: str, data: Any, key: str, labels: Mapping[str, str]
) -> Fired:
    """Start one run of each of these agents that listens for the event."""
    fired = Fired([], [])
    for agent in agents:
        listening = (
            each for each in agent.duties.triggers if isinstance(each, OnEvent) and each.event == name
        )
        trigger = next((each for each in listening if payloads.passes(each.filter, data, {})), None)
        if trigger is None:
            continue
        prompt = payloads.prompt(trigger.prompt, f"event {name}", data, {})
        message = Message(agent, prompt, {**labels, "trigger": "event", "event": name}, f"{name}\0{key}")
        if int(labels.get("hops", 0)) > MOST_HOPS:
            why = f"{MOST_HOPS} runs in a row were started by the one before. Look for a loop of triggers."
            await admission.refuse(station, message, why)
            continue
        try:
            fired.runs.append(await admission.admit(station, message))
        except Rejected as rejection:
            fired.rejections.append(rejection)
    return fired
