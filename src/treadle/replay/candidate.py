"""Today's agent, as far as it can be had without effects: its setup, its gate and its checks."""

import dataclasses
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from msgspec.structs import replace

from treadle.config.fields import Review
from treadle.core.events import CallFinished, Checked, Gated
from treadle.core.messages import Call, Marks, Text, text_of
from treadle.core.ports.tool import Site, Tool, Toolbox, Toolset, starts_nothing
from treadle.core.setup import Setup, ToolsetSnapshot
from treadle.models import Router
from treadle.replay.redact import Redactor, is_redacted
from treadle.runtime import checks, dry_run
from treadle.runtime.active_run import ActiveRun
from treadle.runtime.live_effects import LiveEffects
from treadle.runtime.site import site_of
from treadle.tools.builtin.shell import Shell
from treadle.tools.toolbox import StaticToolbox
from treadle.util.paths import data_dir

Ruling = Gated | CallFinished

_STRICTNESS = ("allow", "ask", "deny")


async def _never(*_: object) -> NoReturn:
    raise AssertionError("a replay uses what was recorded")


def lacks_deps(*_: object) -> None:
    """Stands in for a policy that cannot be asked."""


class _Model(NamedTuple):
    """Stands in for a model, so that no key is needed."""

    name: str
    window: int | None
    reply: Any = _never


class _IdleShell(Shell):
    async def check(self, site: Site) -> None:
        """Its sandbox is not tried, as nothing will run in it."""


class Candidate:
    """`run` is the agent's place in the tree, whose rules bind it."""

    def __init__(self, run: ActiveRun, mask: Redactor, *, live: bool) -> None:
        self._run, self._mask, self._live = run, mask, live
        self.agents = run.agents
        self.agent, self._workspace = self.agents[0], Path(run.state.start.workspace)
        self._boxes: list[Toolbox | None] = []  # None for a toolset that is not opened
        self.effects: LiveEffects

    async def open(self, stack: AsyncExitStack) -> None:
        """Only the built-in toolsets are known to start nothing."""
        for toolset in self.agent.toolsets:
            if self._live or starts_nothing(toolset):
                self._boxes.append(await stack.enter_async_context(self._opening(toolset)))
            else:
                self._boxes.append(None)

    def _opening(self, toolset: Toolset) -> AbstractAsyncContextManager[Toolbox]:
        if self._live:
            return toolset.open(site_of(self._run))
        return _idle(toolset).open(Site(self._workspace, lambda _: None, (data_dir(),)))

    def assemble(self, recorded: Setup) -> Setup:
        """Today's setup, with what cannot be known today taken from this one."""
        offers, boxes = iter(recorded.offers), list[Toolbox]()
        for box in self._boxes:
            if box is None:
                box = _recorded_box(next(offers, ToolsetSnapshot("")), recorded)
            elif not self._live:  # a preview shows the workspace as it is now
                box = StaticToolbox([replace(tool, preview=None) for tool in box.tools], box.instructions)
            boxes.append(box)
        router = None if self.agent.flow else Router(self._models(recorded))
        self.effects = LiveEffects(self._run, router, boxes)
        return self.effects.setup()

    def own_lines(self) -> set[str]:
        """What Treadle adds to the instructions: the first line of each of these, and none of the rest."""
        boxes = zip(self.agent.toolsets, self._boxes, strict=True)
        texts = [box.instructions for toolset, box in boxes if box is not None and starts_nothing(toolset)]
        return {self._mask(text).split("\n")[0] for text in (*texts, checks.instructions(self.agent)) if text}

    def _models(self, recorded: Setup) -> Sequence[Any]:
        models = self.agent.models
        if models and tuple(getattr(model, "name", None) for model in models) == recorded.models:
            return models
        return [_Model("recorded", recorded.window)]

    async def gate(self, call: Call, recorded: Ruling | None) -> Ruling:
        # Which files define the agent depends on the workspace as it was, so that part is as recorded.
        today = await self.effects.gate(call, protect=self._live)
        cause = recorded.cause if isinstance(recorded, Gated) else None
        # So is what other runs had left in it, which the store of that day knew.
        is_guarded = cause == "workspace" and any(agent.guard for agent in self.agents)
        if recorded and (is_guarded or (cause == "definition" and not self._live)):
            return recorded if isinstance(today, Gated) and today.verdict != "deny" else today
        return recorded if recorded and not self._live and self._cannot_tell(call, recorded, today) else today

    def _cannot_tell(self, call: Call, recorded: Ruling, today: Ruling) -> bool:
        """Whether the recorded ruling rests on what is not at hand, and nothing speaks against it."""
        setup, spec = self._run.state.setup, self._run.state.specs.get(call.tool)
        built_in, redacted = bool(spec and spec.source == "builtin"), is_redacted(call.tool + call.arguments)
        if isinstance(recorded, Gated) and recorded.cause == "invalid":
            recorded = CallFinished(call.id, (Text(recorded.by),), "error")
        if isinstance(recorded, CallFinished):
            if built_in:  # it may have met a link or a file, but what is hidden is the agent's choice
                return isinstance(today, CallFinished) or "is hidden" not in text_of(recorded.content)
            return redacted or any(call.tool in offer.tools for offer in setup.offers)
        if isinstance(today, CallFinished):
            return redacted
        if redacted and "guard" in (recorded.cause, today.cause) and today.verdict != "deny":
            return any(agent.guard for agent in self.agents)  # a mask hides whether a value was vouched for
        unasked = recorded.cause == "policy" and any(agent.policy is lacks_deps for agent in self.agents)
        if not (unasked or redacted or (built_in and not self._workspace.is_dir())):
            return False
        stricter = _STRICTNESS.index(today.verdict) > _STRICTNESS.index(recorded.verdict)
        return self._reads_arguments(recorded) and not (stricter and today.cause == "rule")

    def _reads_arguments(self, ruling: Gated) -> bool:
        """Whether its cause is a policy, or a rule with a pattern, that the agent still has."""
        if ruling.cause == "policy":
            return any(agent.policy is not None for agent in self.agents)
        every = [agent.rules for agent in self.agents]
        listed = [
            f"{verdict}: {rule}"
            for each in every
            for verdict in _STRICTNESS
            for rule in getattr(each, verdict)
        ]
        return any("(" in rule and self._mask(rule) in self._mask(ruling.by) for rule in listed)

    async def check(self, text: str, recorded: Checked) -> Checked:
        """`done_when` and a review's command look at the world, so what they found is taken as recorded."""
        if is_redacted(text):
            return recorded
        if self._live:
            return await self.effects.check(text)
        review = self.agent.review
        if isinstance(review, Review) and review.unless is not None:
            review = recorded.review or (review.matches is not None and Review(review.matches))
        agent = replace(self.agent, done_when=None, review=review)
        today = await checks.check(agent, text, Site(self._workspace, lambda _: None))
        today = dry_run.unreviewed(self._run, today)
        return recorded if today.failure is None and recorded.cause in ("done_when", "attach") else today


def _idle(toolset: Toolset) -> Toolset:
    shell = toolset if isinstance(toolset, Shell) else getattr(toolset, "shell", None)
    if shell is None:
        return toolset
    idle = _IdleShell(**vars(shell))
    return idle if shell is toolset else dataclasses.replace(toolset, shell=idle)  # type: ignore[type-var]


def _recorded_box(offer: ToolsetSnapshot, setup: Setup) -> StaticToolbox:
    """Its tools as the toolset offered them, before any were put behind a search."""
    specs = {spec.name: spec for spec in setup.tools}
    searched = "search_tools" in specs
    offered = [specs[name] for name in offer.tools if name in specs]
    offered = [replace(spec, deferred=False) if searched else spec for spec in offered]
    tools = [Tool(spec, _never, marks=offer.marks.get(spec.name, Marks())) for spec in offered]
    return StaticToolbox(tools, offer.instructions)
