"""The budget is something the model can see, and the cap is a backstop (rule 4)."""

import math
from bisect import bisect_right

from treadle.core.events import Noticed
from treadle.core.outcomes import Limited
from treadle.core.setup import Limits
from treadle.core.state import State
from treadle.core.steps import Append, Step, Stop, SumUp

THRESHOLDS = (0.5, 0.8)

LAST_TURN = (
    "The budget for this task has run out. This is your last turn, and you cannot call tools. "
    "Sum up what you did, what you found, and what is left to do."
)


def briefing(limits: Limits) -> str:
    amounts = [_amount(name, limit) for name, limit in _limits(limits).items()]
    return f"Budget for this task: {', '.join(amounts)}." if amounts else ""


def left(state: State) -> dict[str, float]:
    """What remains of each limit that is set."""
    task, limits, usage = state.budget, state.setup.limits, state.usage
    rest: dict[str, float] = {}
    if limits.turns is not None:
        rest["turns"] = max(0, limits.turns - (state.turns - task.turns))
    if limits.tokens is not None:
        rest["tokens"] = max(0, limits.tokens - (usage.tokens - task.usage.tokens))
    if limits.cost is not None:
        # A cost that has become unknown cannot be shown to be under the limit.
        cost = math.inf if usage.cost is None else usage.cost - (task.usage.cost or 0.0)
        rest["cost"] = max(0, limits.cost - cost)
    if limits.time is not None:
        rest["time"] = max(0, limits.time - (state.elapsed - task.elapsed))
    return rest


def time_left(state: State) -> float | None:
    return None if state.setup.limits.time is None else left(state)["time"]


def spent(state: State) -> str | None:
    """The limit, among those that sub-agents share, of which nothing is left."""
    for name, rest in left(state).items():
        if rest == 0 and name != "turns":
            return name
    return None


def ending(state: State) -> str | None:
    """The limit that another turn like the last would break. Time also keeps enough for summing up."""
    last, latency = state.budget.last_usage, state.budget.last_latency
    need = {"turns": 1, "tokens": last.tokens, "cost": last.cost or 0.0, "time": 2 * latency}
    for name, rest in left(state).items():
        if rest < need[name]:
            return name
    return None


def level(state: State) -> int:
    used = 0.0
    for name, rest in left(state).items():
        if limit := getattr(state.setup.limits, name):
            used = max(used, 1 - rest / limit)
    return bisect_right(THRESHOLDS, used)


def stop(state: State) -> Step | None:
    if reason := state.budget.capped or spent(state):
        return limited(state, state.budget.closing or reason)
    if state.budget.closing is not None and state.budget.summed_up:
        return limited(state, state.budget.closing)
    if state.budget.closing is None and ending(state):
        return Append(Noticed("last_turn", LAST_TURN))
    return None


def notice(state: State) -> Step | None:
    if state.budget.closing is not None:
        return SumUp()
    if state.budget.told == state.setup.limits and level(state) <= state.budget.warned:
        return None
    return Append(Noticed("budget", f"Budget left: {describe(left(state)) or 'no limit'}."))


def limited(state: State, reason: str) -> Stop:
    limit = _limits(state.setup.limits).get(reason)
    if reason not in Limits.__struct_fields__:
        return Stop(Limited(reason, f"The agent's {reason} was reached. Resume the run once there is room."))
    if state.budget.capped or limit is None:
        return Stop(Limited(reason, f"The {reason} limit that it shares with other runs was reached."))
    detail = f"The limit of {_amount(reason, limit)} was reached."
    if rest := left(state)[reason]:
        used = _amount(reason, limit - rest)
        detail = (
            f"After {used}, too little was left of the limit of {_amount(reason, limit)} for another turn."
        )
    return Stop(Limited(reason, f"{detail} Resume with a higher limit to go on."))


def describe(amounts: dict[str, float]) -> str:
    return ", ".join(_amount(name, amount) for name, amount in amounts.items())


def _limits(limits: Limits) -> dict[str, float]:
    every = {"turns": limits.turns, "tokens": limits.tokens, "cost": limits.cost, "time": limits.time}
    return {name: limit for name, limit in every.items() if limit is not None}


def _amount(name: str, value: float) -> str:
    if name == "cost":
        return f"${value:.2f}" if value >= 0.1 else f"${value:.2g}"
    if name == "time":
        return f"{value:.0f} seconds" if value >= 10 else f"{value:.2g} seconds"
    return f"{value:.0f} {name.removesuffix('s') if value == 1 else name}"
