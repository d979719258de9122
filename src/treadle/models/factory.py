"""From spellings such as `anthropic:claude-sonnet-5-5` to models."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import cast

from msgspec.structs import replace

from treadle.core.errors import ConfigError
from treadle.core.events import Adaptation
from treadle.core.headers import combined
from treadle.core.messages import View
from treadle.core.ports.model import Model
from treadle.core.truncation import shorten
from treadle.models.adaptive import is_local
from treadle.models.fitting import fit
from treadle.models.prices import Price
from treadle.models.profiles import ON_RESPONSES, TEXT_ONLY, Overrides, Profile, changed, profile_for
from treadle.models.providers import (
    PROVIDERS,
    VERTEX_CLAUDE,
    Endpoint,
    Provider,
    check_cloud,
    find_endpoint,
    is_loopback,
    own_address,
)
from treadle.models.remote import RemoteModel
from treadle.models.router import Router
from treadle.models.wires.wire import Target, Wire
from treadle.util.text import suggest

_ALIASES = {"google": "gemini", "claude": "anthropic", "hf": "huggingface", "aws": "bedrock"}
_FAMILIES = {"claude": "anthropic", "gpt": "openai", "o1": "openai", "o3": "openai", "gemini": "gemini"}


def connect(
    models: Sequence[str | Model],
    *,
    base_url: str | None = None,
    price: Price | None = None,
    headers: Mapping[str, str] | None = None,
    profiles: Overrides | None = None,
) -> Router:
    """The models of one run, in fallback order. Reads the environment, and never the network."""
    if not models:
        raise ConfigError("The list of models is empty. Name one, such as 'local'.")
    connected: list[Model] = []
    for model in connect_each(models, base_url, headers or {}, profiles):
        if isinstance(model, ConfigError):
            raise model
        connected.append(model)
    return Router(connected, price, profiles)


def connect_each(
    models: Sequence[str | Model],
    base_url: str | None,
    headers: Mapping[str, str],
    profiles: Overrides | None = None,
) -> Iterator[Model | ConfigError]:
    """Each model of a list, or why it cannot be used."""
    remote = _RemoteModels(base_url, headers)
    for model in models:
        try:
            if not isinstance(model, str):
                yield _checked(model)
            elif is_local(model):
                yield import_module("treadle.models.local").connect(model.partition(":")[2] or None)
            else:
                yield remote.connect(model, profiles)
        except ConfigError as error:
            yield error


class _RemoteModels:
    """`base_url` belongs to the provider of a list's first remote model, and `headers` to its host."""

    def __init__(self, base_url: str | None, headers: Mapping[str, str]) -> None:
        self._base_url, self._headers = base_url, combined(headers)
        self._first: Provider | None = None
        self._origin: object = None

    def connect(self, spelling: str, profiles: Overrides | None) -> RemoteModel:
        prefix, name = split(spelling)
        provider, is_first = _provider(prefix, name), self._first is None
        self._first = self._first or provider
        endpoint = _endpoint(spelling, provider, self._first, self._base_url)
        if is_first:
            self._origin = endpoint.origin
        if endpoint.origin == self._origin:
            signed_in = {*map(str.lower, self._headers)} & {"authorization", provider.header.lower()}
            endpoint = replace(endpoint, added=self._headers, cloud=None if signed_in else endpoint.cloud)
        check_cloud(spelling, endpoint)
        return _remote(_target(_canonical(prefix, name, endpoint, profiles), name, profiles), endpoint)


def _canonical(prefix: str, name: str, endpoint: Endpoint, profiles: Overrides | None) -> str:
    """`openai` and `azure` leave the wire open."""
    if prefix not in ("openai", "azure"):
        return prefix
    chat = "openai-chat" if prefix == "openai" else prefix
    at_openai = prefix == "openai" and endpoint.is_default
    on_responses = at_openai or profile_for("chat", f"{chat}:{name}", profiles).wire == "responses"
    return ON_RESPONSES[chat] if on_responses else chat


def _target(prefix: str, name: str, profiles: Overrides | None) -> Target:
    return Target(prefix, name, profile_for(_provider(prefix, name).wire, f"{prefix}:{name}", profiles))


def raw_request(
    name: str,
    view: View,
    profiles: Overrides | None = None,
    adaptations: Sequence[Adaptation] = (),
    recorded: Overrides | None = None,
) -> bytes:
    """The body that the model with this canonical spelling is sent. A `recorded` profile beats today's."""
    learnt = [each.changes for each in adaptations if each.model == name]
    if is_local(name):
        view = fit(name, changed(TEXT_ONLY, learnt), view)
        return cast(bytes, import_module("treadle.models.local").raw_request(view, name.partition(":")[2]))
    prefix, _, model = name.partition(":")
    if prefix not in PROVIDERS:
        raise ConfigError(f"'{name}' is a model of your own, so Treadle does not know what it sent.")
    if any("wire" in changes for changes in learnt):
        return raw_request(f"{ON_RESPONSES[prefix]}:{model}", view, profiles, adaptations)
    target = _target(prefix, model, profiles)
    profile = changed(Profile(), [recorded[name]]) if recorded and name in recorded else target.profile
    target = replace(target, profile=changed(profile, learnt))
    return _wire(target).encode(target, fit(name, target.profile, view))


def same_provider(old: object, new: object) -> bool:
    """Whether an address that was meant for the models `old` may be sent the key of the models `new`."""
    before, after = _first_keys(old), _first_keys(new)
    return not (before and after) or before == after


def _first_keys(models: object) -> tuple[str, ...]:
    """Those of the provider that `base_url` belongs to. `models` is as a user wrote it, and unchecked."""
    for model in models if isinstance(models, list | tuple) else [models]:
        with suppress(ConfigError):
            return _provider(*split(str(model))).keys
    return ()


def _provider(prefix: str, model: str) -> Provider:
    if prefix == "vertex" and model.startswith("claude"):
        return VERTEX_CLAUDE
    return PROVIDERS["openai-chat" if prefix == "openai" else prefix]


def _endpoint(spelling: str, provider: Provider, first: Provider, base_url: str | None) -> Endpoint:
    """`base_url` belongs to the first provider of a list, so no other provider's key may go there."""
    if not base_url or provider.keys == first.keys:
        return find_endpoint(spelling, provider, base_url)
    if provider.preset or own_address(provider):
        return find_endpoint(spelling, provider, None)
    if is_loopback(base_url):
        return find_endpoint(spelling, provider, base_url, keyless=True)
    raise ConfigError(
        f"base_url is one address, but the models have several providers, so a key could reach the wrong "
        f"host. base_url goes with the first; set {provider.addresses[0]} for '{spelling}' "
        f"(its usual value is {provider.default_url})."
    )


def _remote(target: Target, endpoint: Endpoint) -> RemoteModel:
    if target.provider == "ollama":
        from treadle.models.ollama import Ollama

        return Ollama(target, endpoint, _wire(target))
    if endpoint.cloud:
        from treadle.models.clouds.model import CloudModel

        return CloudModel(target, endpoint, _wire(target), endpoint.cloud)
    return RemoteModel(target, endpoint, _wire(target))


def _wire(target: Target) -> Wire:
    name = _provider(target.provider, target.model).wire
    if target.provider in ("bedrock", "vertex"):
        from treadle.models.wires import hosted

        return hosted.WIRES[target.provider, name]
    return cast(Wire, import_module(f"treadle.models.wires.{name}").WIRE)


def split(spelling: str) -> tuple[str, str]:
    prefix, colon, name = (part.strip() for part in spelling.partition(":"))
    known = ["openai", *PROVIDERS, "local"]
    if prefix in known[:-1]:
        if not name or not name.isprintable():
            raise ConfigError(f"{spelling!r} names no model. Write '{prefix}:NAME'.")
        if prefix == "bedrock" and "." in name and not re.search("anthropic|claude|^arn:", name):
            raise ConfigError(
                f"{shorten(spelling, 100)!r} is not Claude, and Treadle speaks to no other model on Bedrock. "
                "Write an id such as bedrock:global.anthropic.claude-sonnet-5-5."
            )
        return prefix, name
    if provider := _FAMILIES.get(prefix.partition("-")[0]) if not colon else None:
        hint = f" Did you mean '{provider}:{prefix}'?"
    elif prefix.lower() in _ALIASES:
        hint = f" Did you mean '{_ALIASES[prefix.lower()]}:{name or 'NAME'}'?"
    elif re.match(r"latest$|[\d.]+b\b", name):  # a name as `ollama list` prints it, such as qwen3:8b
        hint = f" Did you mean 'ollama:{shorten(spelling, 100)}'?"
    else:
        hint = suggest(prefix, known)
    raise ConfigError(
        f"Unknown model {shorten(spelling, 100)!r}.{hint} Write 'local', or PROVIDER:NAME with one of: "
        f"{', '.join(known[:-1])}."
    )


def _checked(model: Model) -> Model:
    if not isinstance(getattr(model, "name", None), str) or not callable(getattr(model, "reply", None)):
        raise ConfigError(
            f"A {type(model).__name__} is not a model. Give a spelling such as 'local', or an object with "
            "a `name` and `async def reply(view, emit)`."
        )
    return model
