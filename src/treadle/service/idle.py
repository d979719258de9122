"""Why nobody drives an unfinished run."""

from typing import Literal

from treadle.core.decide import is_unfinished
from treadle.core.events import Started
from treadle.core.outcomes import Waiting
from treadle.core.summary import Summary
from treadle.stores.store import SqlStore

# None if somebody does drive it, or if its outcome says why not.
Idle = Literal["paused", "deferred", "queued", "stranded", "no driver"] | None


async def why_idle(summary: Summary, store: SqlStore) -> Idle:
    if not is_unfinished(summary):
        return None
    root = summary if summary.parent is None else await store.summary(summary.root)
    is_driven = await store.driven(root.run)
    if not is_driven and await is_paused(root, store):
        return "paused"
    if not is_driven and _needs_waking(root) and not await store.is_served(root.agent):
        return "stranded"
    if summary.outcome is not None:
        return None
    if root.retry_at is not None:
        return "deferred"
    if is_driven:
        return None
    return "queued" if await store.is_served(root.agent) else "no driver"


def _needs_waking(root: Summary) -> bool:
    if isinstance(outcome := root.outcome, Waiting):
        return bool(outcome.events) or outcome.until is not None
    return root.retry_at is not None


async def is_paused(root: Summary | Started, store: SqlStore) -> bool:
    """A pause holds the runs that a service started, or would now go on with."""
    if not await store.is_paused(root.agent):
        return False
    return "trigger" in root.labels or await store.is_served(root.agent)
