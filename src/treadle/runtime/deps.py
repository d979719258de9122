"""A run's `deps` say whom it works for. They are never stored, so the journal keeps a fingerprint."""

import os
import weakref
from contextlib import suppress

import msgspec

from treadle.core.calls import derive_id
from treadle.core.errors import ConfigError
from treadle.core.events import DepsGiven, Event, Noted
from treadle.core.state import State

_tokens: dict[int, str] = {}  # by id, for as long as the object lives


def fingerprint(deps: object) -> DepsGiven | None:
    """Plain data is known by its value, and any other object only as itself, in this process."""
    if deps is None:
        return None
    kind = type(deps).__qualname__
    with suppress(TypeError, ValueError, OverflowError, RecursionError):
        return DepsGiven(kind, derive_id(msgspec.json.encode(deps, order="deterministic")), by_value=True)
    token = _tokens.get(id(deps)) or os.urandom(6).hex()
    if id(deps) not in _tokens:
        with suppress(TypeError):  # without a weak reference, its id could pass to another object unseen
            weakref.finalize(deps, _tokens.pop, id(deps), None)
            _tokens[id(deps)] = token
    return DepsGiven(kind, token)


def same(had: DepsGiven | None, given: DepsGiven | None) -> bool:
    return (had and (had.kind, had.digest)) == (given and (given.kind, given.digest))


def require(run: str, had: DepsGiven | None, given: DepsGiven | None) -> None:
    if had is not None and given is None:
        raise ConfigError(
            f"Run {run} was started with deps ({had.kind}), and none were given now. "
            f"Go on from its program: await agent.resume({run!r}, deps=...)."
        )


def changes(state: State, given: DepsGiven | None) -> list[Event]:
    """What to record before a driver with these deps goes on. Raises `ConfigError` if it may not."""
    require(state.run, had := state.deps, given)
    if given is None or same(had, given):
        return []
    if had is None:
        differs = bool(state.turns or state.call_ids)
    else:  # a connection or a client is a new object in each process, and that is no news
        differs = had.kind != given.kind or (had.by_value and given.by_value)
    before = f"other deps ({had.kind})" if had else "no deps"
    warning = Noted(
        "warning", f"Run {state.run} goes on with deps ({given.kind}), but it had {before} before."
    )
    return [given, warning] if differs else [given]
