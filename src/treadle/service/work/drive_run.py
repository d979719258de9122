"""Drive one run for the service. A job may come twice or late, so the run says if it needs a driver."""

from treadle.config.spec import AgentSpec
from treadle.core import waits
from treadle.core.errors import (
    NotFound,
    RunBusy,
    RunLost,
    StoreError,
    Suspended,
    TreadleError,
    describe_error,
)
from treadle.core.outcomes import Failed, NotDone, Refused
from treadle.core.setup import Setup
from treadle.core.state import State
from treadle.runtime import deps, driver
from treadle.runtime.active_run import ActiveRun
from treadle.runtime.agent import load
from treadle.runtime.journal import Journal
from treadle.service import crash_loops, daily_cost, logs
from treadle.service.context import ServiceContext
from treadle.service.errors import Rejected
from treadle.service.work import preparing
from treadle.util import clock
from treadle.util.threads import in_thread


async def drive(service: ServiceContext, agent: AgentSpec, run: str) -> None:
    if agent.name in await service.read_pauses():  # since the job was queued
        return
    try:
        journal = await Journal.claim(service.tree, run)
    except (RunBusy, NotFound):
        return
    try:
        if _needs_a_driver(journal):
            await _drive(service, agent, journal)
    except Suspended:
        logs.info("run.left", run=run, agent=agent.name)
    except RunLost:
        logs.warning("run.taken_over", run=run, agent=agent.name)
    except StoreError:
        raise  # the run stays as it is, and is taken again when the store is back
    except Exception as error:  # it would happen again at every attempt, so it becomes the outcome
        await journal.release()
        await _stop(await Journal.claim(service.tree, run), agent, _failure(error, run))
    finally:
        await journal.release()


def _needs_a_driver(journal: Journal) -> bool:
    outcome = journal.state.outcome
    return outcome is None or bool(journal.mail) or waits.is_over(outcome, clock.now())


async def _stop(journal: Journal, agent: AgentSpec, outcome: NotDone) -> None:
    await driver.end(ActiveRun(journal, agent), outcome)


async def _drive(service: ServiceContext, agent: AgentSpec, journal: Journal) -> None:
    state, rate = journal.state, agent.service.rate
    begun = state.setup != Setup()
    if not begun and state.outcome is None and rate.daily_cost is not None:
        # The cap may have been reached while it waited its turn.
        await service.database.read(lambda connection: daily_cost.check(connection, agent))
    goes_on = begun and state.outcome is None and not journal.has_cancel()
    stalls = await crash_loops.stalls(service.store, state.run) if goes_on else 0
    if stalls >= crash_loops.MOST_STALLS:
        why = await crash_loops.explain(service.store, state.run, stalls)
        await _stop(journal, agent, Failed("crash_loop", why))
        return
    if not journal.has_cancel() and (other := _other_identity(service, agent, state)):
        why = (
            f"Run {state.run} has {other} than this service, which therefore did not go on with it. "
            f"Go on from the program that started it: await agent.resume({state.run!r}, deps=...)."
        )
        logs.warning("run.not_ours", run=state.run, agent=agent.name, detail=why)
        await _stop(journal, agent, Failed("config", why))
        return
    served = service.registry.agent(agent.name) if service.prepare else None
    if (origin := state.setup.origin) and origin != agent.origin and not _started_here(state):
        served = await in_thread(load, origin)  # begun on the command line, with its own options
        agent = served.spec
    if service.prepare is not None and served is not None:
        prepared = await preparing.prepare(service.prepare, service.tree, served, state.start)
        if isinstance(prepared, Failed):
            await _stop(journal, agent, prepared)
            return
        agent, journal.tree = prepared
    async with service.isolation.turn(run := ActiveRun(journal, agent), stalls):
        with service.metrics.driving.track_inprogress(), service.metrics.seconds.labels(agent.name).time():
            await driver.drive(run)


def _started_here(state: State) -> bool:
    return "trigger" in state.start.labels


def _other_identity(service: ServiceContext, agent: AgentSpec, state: State) -> str | None:
    """A run that a program started may be for one of its users, and share only a name with our agent."""
    if _started_here(state) or (service.prepare is not None and state.start.labels):
        return None
    if state.deps is None and (state.setup.origin is not None or state.setup == Setup()):
        return None  # begun on the command line, which has no deps to give
    if not deps.same(state.deps, service.tree.fingerprint):
        return "other deps"
    if state.setup.origin is not None or (callable(agent.instructions) and state.setup.written is not None):
        return None
    if callable(agent.instructions):
        return "other instructions"
    # Toolsets and an output type add their own words after the agent's.
    ours, recorded = service.tree.scrub(agent.instructions), state.setup.instructions
    adds_more = bool(agent.toolsets or agent.output)
    alike = recorded == ours or (adds_more and recorded.startswith(ours and f"{ours}\n\n"))
    return None if alike else "other instructions"


def _failure(error: Exception, run: str) -> NotDone:
    if isinstance(error, Rejected):
        return Refused("admission", str(error))
    if isinstance(error, TreadleError):
        return Failed("config", f"{error} Then: treadle resume {run}")
    logs.error("run.crashed", error, run=run)
    return Failed("internal", describe_error(error))
