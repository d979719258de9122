"""One reply from a list of models: retries, fallback and cost."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from msgspec.structs import replace

from treadle.core.errors import ModelError
from treadle.core.events import Retrying
from treadle.core.messages import Reply, Usage, View
from treadle.core.ports.model import Emit, Model
from treadle.models import retry
from treadle.models.adaptive import Adaptations, AdaptiveModel, is_local
from treadle.models.errors import NotServed
from treadle.models.http import session
from treadle.models.prices import Price
from treadle.models.profiles import Overrides, stated
from treadle.models.providers import env_number
from treadle.models.remote import RemoteModel

_COOLDOWN = 60.0  # seconds for which a model that failed goes to the back of the list


class Router:
    def __init__(
        self, models: Sequence[Model], price: Price | None = None, profiles: Overrides | None = None
    ) -> None:
        self._adaptive = [AdaptiveModel(model, profiles or {}) for model in models]
        self._unrecorded = Adaptations.unrecorded()
        self._models, self._price = tuple(models), price
        self._retries = int(env_number("TREADLE_RETRIES", 2))
        self._cooldowns: dict[AdaptiveModel, float] = {}
        self.names = tuple(model.name for model in models)
        remote = [model for model in models if isinstance(model, RemoteModel)]
        self.secrets = tuple(dict.fromkeys(secret for model in remote for secret in model.secrets))

    @property
    def resolved_profiles(self) -> dict[str, dict[str, Any]]:
        """Each profile, for the journal, so that a later table cannot change what a turn has sent."""
        remote = (each.model for each in self._adaptive)
        return {each.name: stated(each.target.profile) for each in remote if isinstance(each, RemoteModel)}

    @property
    def window(self) -> int | None:
        """The smallest known context window, since any of the models may have to take over."""
        return min(filter(None, map(_window, self._models)), default=None)

    @property
    def unpriced(self) -> list[str]:
        return [] if self._price else [model.name for model in self._models if not _priced(model)]

    async def __aenter__(self) -> Self:
        session.hold()
        return self

    async def __aexit__(self, *_: object) -> None:
        await session.release()

    async def reply(self, view: View, emit: Emit, run: Adaptations | None = None) -> Reply:
        """`run` holds what earlier rejections taught. Without it, that lasts as long as this router."""
        run = run or self._unrecorded
        order = sorted(self._adaptive, key=self._is_cooling_down) if len(self.names) > 1 else self._adaptive
        failures: list[tuple[AdaptiveModel, ModelError]] = []
        async with self:
            for each in order:
                if failures:
                    emit(Retrying(f"{failures[-1][1]} Falling back to {each.model.name}."))
                try:
                    reply = await self._with_retries(each, view, emit, run, last=each is order[-1])
                except ModelError as error:
                    failures.append((each, error))
                    if error.fault in ("auth", "overflow"):
                        break
                    self._cooldowns[each] = time.monotonic() + _COOLDOWN
                else:
                    for failed, why in failures:  # unlike an outage, this will not pass by itself
                        if why.fault == "rejected":
                            run.warn_once(
                                failed.model.name, "fallback", f"{why} {each.model.name} took over."
                            )
                    if reply.stop == "refused" and run.stuck:
                        reply = await self._ask_after_refusal(each, reply, view, emit, run)
                    return self._answered(each, reply)
            last = failures[-1][1]
            for each, why in failures if last.fault == "rejected" else ():
                hopeless = why.fault != "rejected" or isinstance(why, NotServed)
                if not hopeless and (
                    guessed := await each.guess(str(why), view, emit, self._charging(each, run))
                ):
                    return self._answered(each, guessed)
        raise ModelError(" Then ".join(str(why) for _, why in failures), last.fault, window=last.window)

    async def _ask_after_refusal(
        self, by: AdaptiveModel, refusal: Reply, view: View, emit: Emit, run: Adaptations
    ) -> Reply:
        """What was refused once must not have every later message refused with it."""
        run, why = self._charging(by, run), f"{by.model.name} refused again ({refusal.raw_stop})."
        with suppress(ModelError):
            if reply := await by.guess(why, view, emit, run):
                run.charge(refusal.usage)
                return reply
        return refusal

    def _charging(self, by: AdaptiveModel, run: Adaptations) -> Adaptations:
        return run._replace(charge=lambda usage: run.charge(replace(usage, cost=self._cost(by.model, usage))))

    def _answered(self, by: AdaptiveModel, reply: Reply) -> Reply:
        self._cooldowns.pop(by, None)
        usage = replace(reply.usage, cost=self._cost(by.model, reply.usage))
        return replace(reply, model=by.model.name, usage=usage)

    async def _with_retries(
        self, model: AdaptiveModel, view: View, emit: Emit, run: Adaptations, *, last: bool
    ) -> Reply:
        key, failures = model.key, 0
        await retry.wait(key, 0.0, emit)
        while True:
            try:
                return await model.reply(view, emit, run)
            except ModelError as error:
                failures += 1
                retry.share(key, error)
                delay = retry.delay(error, failures, self._retries, last=last)
                if delay is None or run.known_away():
                    raise
                emit(Retrying(str(error), delay))
                await retry.wait(key, delay, emit)
                if run.known_away():  # another run has found that out meanwhile
                    raise

    def highest_cost(self, usage: Usage) -> float | None:
        """What this would cost on the most expensive of the models, since any of them may answer."""
        costs = [self._cost(model, usage) for model in self._models]
        return None if None in costs else max(cost or 0.0 for cost in costs)

    def _is_cooling_down(self, model: AdaptiveModel) -> bool:
        return self._cooldowns.get(model, 0.0) > time.monotonic() or retry.long_paused(model.key)

    def _cost(self, model: Model, usage: Usage) -> float | None:
        if isinstance(model, RemoteModel):
            if self._price is None and usage.cost is None:
                return model.pricing.cost(usage)
        elif usage.cost is not None or is_local(model.name):
            return usage.cost or 0.0
        return self._price.cost(usage) if self._price else usage.cost


def _window(model: Model) -> int | None:
    return model.pricing.window if isinstance(model, RemoteModel) else getattr(model, "window", None)


def _priced(model: Model) -> bool:
    if isinstance(model, RemoteModel):
        return bool(model.pricing.tiers)
    return is_local(model.name) or bool(getattr(model, "priced", False))
