"""A model behind HTTP: one attempt, on any wire."""

from collections.abc import Callable
from copy import copy

from msgspec.structs import replace

from treadle.core import headers, tokens
from treadle.core.errors import ModelError
from treadle.core.messages import Assistant, Reply, View
from treadle.core.ports.model import Emit
from treadle.models import errors
from treadle.models.price_cache import look_up
from treadle.models.prices import Pricing
from treadle.models.profiles import ON_RESPONSES, Overrides, Profile, profile_for
from treadle.models.providers import Endpoint
from treadle.models.wires import think_tags
from treadle.models.wires.wire import Target, Wire


class RemoteModel:
    def __init__(self, target: Target, endpoint: Endpoint, wire: Wire) -> None:
        self.name = target.name
        self.target, self._wire = target, wire
        self.secrets, self._private = endpoint.secrets, endpoint.private
        self._set_endpoint(endpoint)

    def _set_endpoint(self, endpoint: Endpoint) -> None:
        from treadle.models.http.client import HttpClient  # aiohttp is slow to import

        base = endpoint.base.partition("?")[0].rstrip("/")
        self.endpoint, self.client = endpoint, HttpClient(endpoint, self._wire.url(base, self.target))

    @property
    def pricing(self) -> Pricing:
        return look_up(self.endpoint.provider.priced_as, self.target.model, self.endpoint.base)

    async def reply(self, view: View, emit: Emit) -> Reply:
        errors.secrets.set(self._private)
        try:
            reply = await self._post(view, emit)
        except errors.Malformed as error:
            reply = Reply((), "malformed", raw_stop="malformed", detail=str(error))
        except ModelError as error:
            error.args = (errors.without_secrets(f"{self.name}: {error}{self._advice(error)}"),)
            raise
        if self.target.profile.think_tags:
            reply = think_tags.separated(reply, emit)
        return _with_usage(_within_limit(reply, view), view)

    def encode(self, profile: Profile, view: View) -> bytes:
        return self._wire.encode(replace(self.target, profile=profile), view)

    def on_responses(self, overrides: Overrides) -> "RemoteModel":
        """The same model at the same address, for a server that turns it away from Chat Completions."""
        from treadle.models.wires import responses

        provider, model = ON_RESPONSES[self.target.provider], self.target.model
        target = Target(provider, model, profile_for("responses", f"{provider}:{model}", overrides))
        other = copy(self)
        RemoteModel.__init__(other, target, self.endpoint, responses.WIRE)
        return other

    async def _post(self, view: View, emit: Emit) -> Reply:
        return await self._send(view, emit)

    async def _send(
        self,
        view: View,
        emit: Emit,
        sign: Callable[[str, dict[str, str], bytes], dict[str, str]] | None = None,
    ) -> Reply:
        wire, target, added = self._wire, self.target, self.endpoint.added
        if added:
            view = replace(view, settings=replace(view.settings, headers=added))
        body, sent = wire.encode(target, view), headers.combined(wire.headers(view), added)
        if target.provider == "bedrock":
            sent.pop(headers.BETA, None)  # the body has them
        if sign:
            sent = headers.combined(sign(str(self.client.url), sent, body), sent)
        return await self.client.post(body, sent, wire.reader(target, emit))

    def _advice(self, error: ModelError) -> str:
        if error.fault == "auth":
            variable, provider = self.endpoint.variable, self.endpoint.provider
            if self.endpoint.added:
                return f" Check the headers in settings{variable and f', and {variable}'}."
            if variable or provider.key_optional:
                return f" Check {variable or provider.keys[0]}."
            return f" No key was sent: set {' and '.join((provider.keys[0], *provider.addresses[:1]))}."
        if error.fault == "quota":
            return " Add credit or raise the quota with the provider, then resume the run."
        if isinstance(error, errors.NotServed):
            host, default = self.endpoint.host, self.endpoint.provider.default_url
            lacks_version = default.endswith("/v1") and not host.endswith("/v1")
            usual = ", which usually ends in /v1" if lacks_version else ""
            hint = f" {cloud.models}" if (cloud := self.endpoint.provider.cloud) else ""
            if self.target.provider in ON_RESPONSES.values() and not self.endpoint.is_default:
                hint += " If the server has no Responses API, set profiles: {'*': {wire: chat}}."
            return f" Check the model's name, and the base URL ({host}){usual}.{hint}"
        return ""


def _within_limit(reply: Reply, view: View) -> Reply:
    """llama.cpp's Responses endpoint calls a cut reply "completed", and some servers give no reason."""
    if reply.raw_stop in ("completed", "[DONE]") and reply.usage.output_tokens == view.settings.max_tokens:
        return replace(reply, stop="truncated")
    return reply


def _with_usage(reply: Reply, view: View) -> Reply:
    """Some servers count nothing, or no prompt. An estimate keeps the limits on tokens and cost in force."""
    if (usage := reply.usage).input_tokens:
        return reply
    read, written = tokens.of_view(view), usage.output_tokens or tokens.of_message(Assistant(reply.parts))
    return replace(reply, usage=replace(usage, input_tokens=round(read), output_tokens=round(written)))
