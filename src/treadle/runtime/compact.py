"""Compact a run that has stopped, because a person asks for it."""

from treadle.config.spec import AgentSpec
from treadle.core import tokens
from treadle.core.errors import ConfigError
from treadle.core.events import ModelFailed, Vetoed
from treadle.core.messages import Assistant
from treadle.core.steps import Compact
from treadle.runtime import launch, turns
from treadle.runtime.active_run import ActiveRun
from treadle.runtime.context import TreeContext
from treadle.runtime.journal import Journal
from treadle.runtime.live_effects import open_live


async def compact(tree: TreeContext, agent: AgentSpec, run: str) -> tuple[float, float]:
    """The tokens in its view before and after. Its outcome stays, so nothing is delivered again."""
    if agent.flow is not None:
        raise ConfigError(f"Agent {agent.name} has no model of its own, so it has no context to compact.")
    journal = await Journal.claim(tree, (await launch.root_of(tree, agent, run)).run)
    try:
        state, before = journal.state, tokens.estimate(journal.state)
        if state.outcome is None or state.batch or state.requests:
            raise ConfigError(
                "The last turn is unfinished. Go on with it, or send a message, and then compact."
            )
        if Assistant not in map(type, state.conversation.messages):
            raise ConfigError("There is nothing to compact.")
        async with open_live(ActiveRun(journal, agent)) as effects:
            event = await turns.ask(Compact(len(state.conversation.messages)), journal, effects)
        if isinstance(event, ModelFailed | Vetoed):
            why = event.message if isinstance(event, ModelFailed) else event.outcome.detail
            raise ConfigError(f"Nothing was compacted. {why}")
        journal.record(event)
        await journal.commit(sync=True, release=True)
        after = tokens.estimate(state)
        if journal.held:  # a message came meanwhile
            await launch.drive(journal, agent)
        return before, after
    finally:
        await journal.release()
