"""Waiting for a model or a source of tools that is away, for as long as `limits.outage` allows.

The wait is recorded in the root's journal. In a service the whole tree then leaves its drivers, with no
outcome, and is taken again when it is due. Elsewhere the run that met the outage waits in place.
"""

import random

from msgspec.structs import replace

from treadle.core.calls import derive_id
from treadle.core.events import Deferred
from treadle.runtime.active_run import ActiveRun
from treadle.runtime.routing import base_url_of

IN_A_SERVICE = 6 * 3600.0
LONGEST_PAUSE = 30.0  # so that work goes on within a minute of the source's return


def model_of(run: ActiveRun) -> str:
    """The same for all runs that ask the same servers. An address may hold a password, so it is digested."""
    address = base_url_of(run.agents)
    where = f" ({derive_id(address, length=6)})" if address else ""
    prepared = run.tree.prepared
    own = f" for {prepared.tenant}" if prepared and prepared.has_own_model else ""
    return f"model {', '.join(run.state.setup.models)}{where}{own}"


def tools_of(run: ActiveRun) -> str:
    prepared = run.tree.prepared
    own = f" for {prepared.tenant}" if prepared and prepared.has_own_tools else ""
    return f"tools of {run.state.start.agent}{own}"


def pause(failures: int) -> float:
    """Growing, and uneven so that runs and processes try apart."""
    return min(2.0 ** min(failures, 10), LONGEST_PAUSE) * random.uniform(0.75, 1)


def model_is_away(run: ActiveRun) -> bool:
    """Whether a failed request would only join an outage that is known, so that a retry is of no use."""
    source, breaker = model_of(run), run.tree.breaker
    return breaker is not None and breaker.knows(source) and _time_left(run, source) > 0


async def is_known(run: ActiveRun, source: str) -> bool:
    """Whether the source is known to be away. If so, the run is deferred and must not try."""
    if run.tree.breaker is None or _time_left(run, source) <= 0:
        return False
    return _defer(run, await run.tree.breaker.blocked(source, run.root.state))


async def wait_out(run: ActiveRun, source: str, fault: str, detail: str) -> bool:
    """An attempt has failed. True if the run is deferred, and False if that failure stands."""
    tree, state = run.tree, run.root.state
    if fault not in ("unavailable", "auth", "quota") or _time_left(run, source) <= 0:
        return False
    if tree.breaker is not None:
        return _defer(run, await tree.breaker.failed(source, state, fault, tree.scrub(detail)))
    until = tree.clock() + pause(state.outage.failures if state.outage else 0)
    return fault == "unavailable" and _defer(run, Deferred(source, until, detail))


async def is_over(run: ActiveRun, source: str) -> None:
    if run.tree.breaker is not None:
        await run.tree.breaker.succeeded(source)


def _time_left(run: ActiveRun, source: str) -> float:
    default = 0.0 if run.tree.breaker is None or run.agent is None else IN_A_SERVICE
    limit = next((each.limits.outage for each in run.agents if each.limits.outage is not None), default)
    outage = run.root.state.outage
    return limit - (outage.length(run.tree.clock()) if outage and outage.latest.source == source else 0.0)


def _defer(run: ActiveRun, deferred: Deferred | None) -> bool:
    if deferred is None:
        return False
    root, now = run.root, run.tree.clock()
    until = min(deferred.until, now + _time_left(run, deferred.source))
    root.journal.record(replace(deferred, until=until))
    if run.tree.breaker is None:
        run.retry_at = until
    else:
        root.leaving = True
    root.supervisor.woken.set()
    return True
