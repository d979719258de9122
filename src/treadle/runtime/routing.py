"""Which models an agent is given: its own, its parent's, or those that its run began with."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.config.spec import AgentSpec
from treadle.core.errors import ConfigError
from treadle.core.headers import combined
from treadle.core.ports.model import Model
from treadle.models import Price, Router, connect


class Route(NamedTuple):
    models: Sequence[str | Model]
    base_url: str | None
    headers: dict[str, str]
    price: Price | None
    profiles: dict[str, dict[str, Any]]


def route_of(agents: Sequence[AgentSpec], recorded: Sequence[str] = ()) -> Route:
    """The first agent's models. One that names none has its parent's, or those that its run began with."""
    named = next((agent for agent in agents if agent.models), None)
    models: Sequence[str | Model] = named.models if named else recorded or [default_model()]
    headers = combined(*(agent.settings.headers for agent in reversed(_of_one_host(agents))))
    price = next((agent.price for agent in _up_to_named(agents) if agent.price), None)
    return Route(models, base_url_of(agents), headers, price, profiles_for(agents))


def base_url_of(agents: Sequence[AgentSpec]) -> str | None:
    return _of_one_host(agents)[-1].base_url if agents else None


def router_for(agents: Sequence[AgentSpec], recorded: Sequence[str] = ()) -> Router:
    route = route_of(agents, recorded)
    router = connect(
        route.models,
        base_url=route.base_url,
        price=route.price,
        headers=route.headers,
        profiles=route.profiles,
    )
    if any(agent.limits.cost is not None for agent in agents) and router.unpriced:
        raise ConfigError(
            f"Agent {agents[0].name} is under a cost limit, but the price of {', '.join(router.unpriced)} "
            "is unknown. Limit tokens instead, or state it in dollars per million tokens: "
            "price: {input: 3, output: 15}."
        )
    return router


def _up_to_named(agents: Sequence[AgentSpec]) -> Sequence[AgentSpec]:
    """What describes a model is inherited with it."""
    return agents[: next((at + 1 for at, agent in enumerate(agents) if agent.models), None)]


def _of_one_host(agents: Sequence[AgentSpec]) -> Sequence[AgentSpec]:
    """Those above the first that names a model or an address meant their headers for another host."""
    return agents[: next((at + 1 for at, agent in enumerate(agents) if agent.models or agent.base_url), None)]


def profiles_for(agents: Sequence[AgentSpec]) -> dict[str, dict[str, Any]]:
    """Later rows win, so a sub-agent's own come after those that it inherits."""
    merged: dict[str, dict[str, Any]] = {}
    for agent in reversed(_up_to_named(agents)):
        for pattern, row in agent.profiles.items():
            merged[pattern] = merged.pop(pattern, {}) | row
    return merged


def default_model() -> str:
    return os.environ.get("TREADLE_MODEL", "").strip() or "local"


def check_models(agents: Sequence[AgentSpec], recorded: Sequence[str]) -> None:
    """A missing key or price, the first agent's or its team's, is an error now and not halfway through."""
    if agents[0].flow is None:
        router_for(agents, recorded)
    for member in agents[0].team:
        check_models([member, *agents], recorded)
