"""Who may do what. A token has a name, which is recorded with what it does, and scopes."""

import hashlib
import hmac
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

from msgspec import Struct

from treadle.config.fields import record
from treadle.config.service import NAME
from treadle.core.errors import ConfigError
from treadle.core.secrets import SHORTEST
from treadle.runtime import conversations
from treadle.service.errors import Forbidden, Unauthenticated
from treadle.util.text import listed, suggest

Scope = Literal["read", "start", "decide", "manage"]
SCOPES: tuple[Scope, ...] = get_args(Scope)
_PRINTABLE = re.compile(r"[!-~]+")


class Caller(Struct, frozen=True):
    """Who makes a request, and what they may do. It does not hold their token."""

    name: str
    scopes: tuple[str, ...] = SCOPES
    agents: tuple[str, ...] = ()  # none listed means all
    has_token: bool = True  # False if the name comes from Slack or a signed link

    def may(self, scope: Scope, agent: str | None = None) -> bool:
        return scope in self.scopes and (agent is None or not self.agents or agent in self.agents)

    def require(self, scope: Scope, agent: str | None = None) -> None:
        if not self.may(scope):
            raise Forbidden(f"The token '{self.name}' lacks the scope '{scope}'. Use one that has it.")
        if not self.may(scope, agent):
            raise Forbidden(f"The token '{self.name}' is only for {', '.join(self.agents)}.")


OWNER = Caller(conversations.OWNER)


class _Grant(Struct):
    token: str
    scopes: tuple[str, ...] | str
    agents: tuple[str, ...] | str = ()


class Tokens:
    def __init__(self, owner: str, others: Mapping[str, Any]) -> None:
        """`others` maps a name to its `token`, its `scopes`, and perhaps its `agents`."""
        self.secrets = [owner]
        self.callers = [OWNER]
        if not _PRINTABLE.fullmatch(owner):
            raise ConfigError("TREADLE_TOKEN must be printable ASCII, with no spaces.")
        for name, given in others.items():
            secret, caller = _checked(name, given)
            if secret in self.secrets:
                raise ConfigError(f"The token '{name}' has the same value as another. Give each its own.")
            self.secrets.append(secret)
            self.callers.append(caller)
        self._digests = [_digest(secret) for secret in self.secrets]

    def authenticate(self, token: str | None) -> Caller:
        shown = _digest(token or "")
        matches = [hmac.compare_digest(shown, digest) for digest in self._digests]
        if not any(matches):
            raise Unauthenticated("The token is missing or wrong. Send: Authorization: Bearer TOKEN")
        return self.callers[matches.index(True)]

    def named(self, name: str) -> Caller | None:
        """People type these names, so case does not matter, unless it is all that tells two tokens apart."""
        exact = [caller for caller in self.callers if caller.name == name]
        alike = exact or [caller for caller in self.callers if caller.name.lower() == name.lower()]
        return alike[0] if len(alike) == 1 else None

    def unknown_agents(self, agents: Collection[str]) -> list[str]:
        """A warning for each agent that a token names and that is not among these."""
        return [
            f"The token '{caller.name}' names agent '{name}', which is not served.{suggest(name, agents)}"
            for caller in self.callers
            for name in caller.agents
            if name not in agents
        ]


def read_tokens(path: Path) -> dict[str, Any]:
    """A YAML file of tokens, with `${VAR}` filled in."""
    from treadle.config import document

    source = document.with_values(
        document.Document(path, named=True), document.read_text(path, "the tokens file")
    )
    tokens = {}
    for name, given in source.values.items():
        try:
            tokens[name] = document.expand(given, lenient=False)
            _checked(name, tokens[name])
        except ConfigError as error:
            raise source.error((name,), error) from None
    return tokens


def _checked(name: str, given: object) -> tuple[str, Caller]:
    if name == OWNER.name or not re.fullmatch(NAME, name):
        raise ConfigError(f"A token's name is 1 to 64 letters, digits or '.@_-', and not 'owner': {name!r}.")
    if not isinstance(given, Mapping):
        raise ConfigError(f"The token '{name}' takes a mapping: {{token: …, scopes: [start]}}.")
    grant = record(_Grant, given, f"The token '{name}'")
    if len(grant.token) < SHORTEST or not _PRINTABLE.fullmatch(grant.token):
        raise ConfigError(f"The token '{name}' must be {SHORTEST} or more ASCII characters, with no spaces.")
    for scope in listed(grant.scopes):
        if scope not in SCOPES:
            raise ConfigError(
                f"There is no scope '{scope}'.{suggest(scope, SCOPES)} Use {', '.join(SCOPES)}."
            )
    if "agents" in given and not grant.agents:
        raise ConfigError(f"The token '{name}' lists no agents. Name some, or leave the key out for all.")
    return grant.token, Caller(name, listed(grant.scopes), listed(grant.agents))


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
