"""One model as one run asks it: with requests that fit its profile, which changes when one is rejected."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from treadle.core.errors import ModelError, TreadleError, describe_error
from treadle.core.events import Adaptation, Retrying
from treadle.core.messages import Assistant, Reply, Usage, View
from treadle.core.ports.model import Emit, Model
from treadle.core.truncation import shorten
from treadle.models import errors, remedies
from treadle.models.fitting import fit
from treadle.models.profiles import ON_RESPONSES, TEXT_ONLY, Overrides, Profile, changed
from treadle.models.remedies import Remedy
from treadle.models.remote import RemoteModel
from treadle.models.wires.wire import dumps

_MOST_REMEDIES = 8  # for one request
_MOST_REMEMBERED = 256
_ANYTHING = Profile(task_budget=True)  # a model of the user's own is given the view as it is

# What rejections have taught this process, by model and settings, so that the next run is spared them.
_remembered: dict[Hashable, list[tuple[str, Adaptation]]] = {}


class Adaptations(NamedTuple):
    """A run's own, which its journal keeps."""

    known: Sequence[Adaptation]
    add: Callable[[str, Adaptation], None]  # warns, and appends to `known`
    stuck: bool = False  # a rejection or a refusal has already ended the run once
    charge: Callable[[Usage], None] = lambda usage: None  # for a reply that is not used
    known_away: Callable[[], bool] = lambda: False  # the run will wait out an outage, so it needs no retry

    @classmethod
    def unrecorded(cls) -> "Adaptations":
        known: list[Adaptation] = []
        return cls(known, lambda text, adaptation: known.append(adaptation))

    def has(self, model: str, about: str) -> bool:
        return any((each.model, each.about) == (model, about) for each in self.known)

    def warn_once(self, model: str, about: str, text: str) -> None:
        if not self.has(model, about):
            self.add(text, Adaptation(model, about))


class AdaptiveModel:
    def __init__(self, model: Model, overrides: Overrides) -> None:
        self._overrides = overrides
        self._start_from(model)

    def _start_from(self, model: Model) -> None:
        self.model = model
        own = TEXT_ONLY if is_local(model.name) else _ANYTHING
        self._base = self._profile = model.target.profile if isinstance(model, RemoteModel) else own
        self._applied: list[Adaptation] | None = None

    @property
    def key(self) -> Hashable:
        """What a rate limit, or a rejection, applies to."""
        model = self.model
        return (model.endpoint.base, model.name) if isinstance(model, RemoteModel) else model.name

    async def reply(self, view: View, emit: Emit, run: Adaptations) -> Reply:
        """One attempt, and one more for each thing that a rejection names."""
        self._catch_up(view, run)
        learnt: list[tuple[Hashable, str, Adaptation]] = []
        while True:
            try:
                reply = await self._ask(self._profile, view, emit, run)
                break
            except ModelError as error:
                tried = {adaptation.about for *_, adaptation in learnt}
                remedy = self._remedy(error, view, tried) if len(learnt) < _MOST_REMEDIES else None
                if remedy is None:
                    raise
                if isinstance(error, errors.BadRequest) and error.streamed:
                    emit(Retrying(str(error)))
                learnt.append((self._memory_key(view), *self._adopt(remedy, str(error), run)))
                self._catch_up(view, run)
        for key, text, adaptation in learnt:
            if isinstance(self.model, RemoteModel) and _holds_for_other_runs(adaptation, view):
                _remember(key, text, adaptation)
        return reply

    async def guess(self, why: str, view: View, emit: Emit, run: Adaptations) -> Reply | None:
        """The last resort when nothing was named. A guess that fails changes no later request."""
        for remedy in self._effective(remedies.guesses(self._profile, view, stuck=run.stuck), view):
            emit(Retrying(f"{self.model.name} is asked again {remedy.how}"))
            try:
                reply = await self._ask(changed(self._profile, [remedy.changes]), view, emit, run)
            except ModelError as error:
                if error.fault != "rejected":
                    raise
                continue
            if reply.stop != "refused":
                self._adopt(remedy, why, run)
                return reply
            run.charge(reply.usage)
        return None

    def _catch_up(self, view: View, run: Adaptations) -> None:
        if self._applied is None and _remembered:
            for text, adaptation in _remembered.get(self._memory_key(view), ()):
                if adaptation not in run.known:
                    run.add(text, adaptation)
        if self._applied != run.known:
            self._applied = list(run.known)
            own = [each.changes for each in run.known if each.model == self.model.name]
            self._profile = changed(self._base, own)
            if any("wire" in changes for changes in own) and isinstance(self.model, RemoteModel):
                self._start_from(self.model.on_responses(self._overrides))
                self._catch_up(view, run)

    def _memory_key(self, view: View) -> Hashable:
        """Another agent's settings or schema may be taken where this one's were not."""
        return self.key, self._base, dumps((view.settings, view.output))

    def _adopt(self, remedy: Remedy, why: str, run: Adaptations) -> tuple[str, Adaptation]:
        text = f"{shorten(why, 400)} It is asked {remedy.how} from now on."
        adaptation = Adaptation(self.model.name, remedy.about, dict(remedy.changes))
        run.add(text, adaptation)
        return text, adaptation

    def _remedy(self, error: ModelError, view: View, tried: set[str]) -> Remedy | None:
        if isinstance(error, errors.BadRequest):
            name = re.escape(self.model.name.partition(":")[2].lower())  # it may hold a word such as "vision"
            said = re.sub(rf"(?<!\w){name}(?!\w)", "the model", error.said)
            named = remedies.named(said, self._profile, view)
        elif error.fault == "overflow" and error.window:
            named = remedies.of_overflow(str(error), error.window, self._profile, view)
        elif type(error) is ModelError and error.fault == "rejected" and self._base is _ANYTHING:
            named = remedies.named(str(error).lower(), self._profile, view)
        else:
            return None
        untried = (each for each in named if each.about not in tried or each.about == "effort")
        return next(self._effective(untried, view), None)

    def _effective(self, candidates: Iterator[Remedy], view: View) -> Iterator[Remedy]:
        """Those that make a request that has not been tried."""
        tried: list[object] = []
        for remedy in candidates:
            if "wire" in remedy.changes:
                if self.model.name.partition(":")[0] in ON_RESPONSES:
                    yield remedy
                continue
            tried = tried or [self._request(self._profile, view)]
            if (request := self._request(changed(self._profile, [remedy.changes]), view)) not in tried:
                tried.append(request)
                yield remedy

    def _request(self, profile: Profile, view: View) -> object:
        fitted = fit(self.model.name, profile, replace(view, memo={}))
        if isinstance(self.model, RemoteModel):
            return self.model.encode(profile, fitted)
        return replace(fitted, settings=replace(fitted.settings, extra=view.settings.extra))

    async def _ask(self, profile: Profile, view: View, emit: Emit, run: Adaptations) -> Reply:
        model, name = self.model, self.model.name
        if profile is not _ANYTHING:
            view = fit(name, profile, view, lambda about, text: self._warn(about, text, run))
        if isinstance(model, RemoteModel) and profile is not model.target.profile:
            model.target = replace(model.target, profile=profile)
        try:
            reply = await model.reply(view, emit)
        except TreadleError:
            raise
        except Exception as error:  # a model of the user's own; the run still gets an outcome
            raise errors.NotServed(f"{name}: `reply` raised {describe_error(error)}") from error
        if not isinstance(reply, Reply):
            raise errors.NotServed(f"{name}: `reply` returned a {type(reply).__name__}. Return a Reply.")
        return reply

    def _warn(self, about: str, text: str, run: Adaptations) -> None:
        name = self.model.name
        # Each attachment is covered by a warning that the model takes none.
        if not run.has(name, about.partition(" ")[0]):
            run.warn_once(name, about, f"{name} {text}")


def is_local(name: str) -> bool:
    return name.partition(":")[0] == "local"


def _holds_for_other_runs(adaptation: Adaptation, view: View) -> bool:
    """Not if this run's history or attachments may have been the cause."""
    return Assistant not in map(type, view.messages) and adaptation.changes.keys().isdisjoint(
        ("withheld", "media")
    )


def _remember(key: Hashable, text: str, adaptation: Adaptation) -> None:
    if len(_remembered) >= _MOST_REMEMBERED:
        _remembered.clear()
    known = _remembered.setdefault(key, [])
    if all(adaptation != each for _, each in known):
        known.append((text, adaptation))
