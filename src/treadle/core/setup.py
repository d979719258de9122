"""An agent as the journal knows it: enough to decide every step and rebuild every request."""

from typing import Any

from treadle.core.messages import Marks, Settings, ToolSpec
from treadle.core.record import Record


class Limits(Record, frozen=True):
    """What one task may use. Times are seconds, cost is US dollars, and None is no limit."""

    turns: int | None = 50
    tokens: int | None = None
    cost: float | None = None
    time: float | None = None  # waiting for a person does not count
    tool_time: float | None = 600.0  # for each call
    wait_time: float | None = None  # until a request to a person expires
    depth: int = 4  # levels of sub-agents below this one
    children: int = 200  # sub-agents that one task may start
    outage: float | None = None  # that a model or a source of tools may be away; None is 6 h in a service
    script_time: float = 10.0  # that one script may compute for; waiting for its calls does not count
    script_memory: int = 256  # megabytes
    script_calls: int = 10_000


class Flow(Record, frozen=True):
    """A fixed order of agents in place of a model: a pipeline, or with `peers` a shared thread."""

    agents: tuple[str, ...]
    peers: bool = False
    rounds: int | None = None
    accept: str | None = None  # the peer that is given the accept tool


class AgentSource(Record, frozen=True):
    """How another process rebuilds the agent: a file, and the options that overrode it."""

    file: str | None = None
    options: dict[str, Any] = {}  # noqa: RUF012


class ToolsetSnapshot(Record, frozen=True):
    """What MCP servers, or a user's own toolset, added to a setup. Replay has it without starting them."""

    source: str
    instructions: str = ""
    tools: tuple[str, ...] = ()
    marks: dict[str, Marks] = {}  # noqa: RUF012 - of the tools that have any


class Bounds(Record, frozen=True):
    """What restricts one agent, kept so that whoever resumes its run can be told what has loosened."""

    agent: str
    restrictions: tuple[str, ...] = ()  # as "deny: shell(rm *)"; looser when one is gone
    grants: tuple[str, ...] = ()  # as "allow: edit_file"; looser when one is new
    digests: dict[str, str] = {}  # noqa: RUF012 - of its policy, checks and code, by name


class Setup(Record, frozen=True):
    models: tuple[str, ...] = ()
    instructions: str = ""
    tools: tuple[ToolSpec, ...] = ()
    settings: Settings = Settings()
    limits: Limits = Limits()
    window: int | None = None
    output: dict[str, Any] | None = None
    checked: bool = False  # `done_when` must pass
    flow: Flow | None = None
    origin: AgentSource | None = None  # None for an agent that exists only in a program
    offers: tuple[ToolsetSnapshot, ...] = ()
    sources: tuple[str, ...] = ()  # the tools whose results are untrusted
    screened: bool = False  # middleware must see each message before it is recorded
    bounds: tuple[Bounds, ...] = ()  # its own and its team's; none for a member, as its parent has them
    profiles: dict[str, dict[str, Any]] = {}  # noqa: RUF012 - what the user says that models take
    resolved_profiles: dict[str, dict[str, Any]] = {}  # noqa: RUF012 - each model's, with the table's rows
    written: str | None = None  # the part of `instructions` that the agent's function wrote
