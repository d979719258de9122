"""`Agent`: a frozen description of a model, its tools and its bounds. It holds no run's state."""

import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, Unpack

from treadle.config.fields import Review
from treadle.config.service import NextRun, Rate, Target, Trigger
from treadle.config.spec import AgentSpec, Instructions, Peers, Policy, calling_file, resolve
from treadle.core.guard import Guard
from treadle.core.messages import Settings
from treadle.core.outcomes import Outcome
from treadle.core.ports.middleware import Middleware
from treadle.core.ports.model import Model
from treadle.core.ports.tool import Tool, Toolset
from treadle.core.rules import Permissions
from treadle.core.setup import AgentSource, Limits
from treadle.models import Price
from treadle.runtime import batches, launch
from treadle.runtime.batches import BatchOptions
from treadle.runtime.blocking import block_on
from treadle.runtime.context import Update
from treadle.runtime.launch import DriveOptions, StartOptions
from treadle.runtime.prompts import Prompt, content_of

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T = TypeVar("T", default=str)
else:
    from typing import TypeVar

    T = TypeVar("T")

FilePath = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Agent(Generic[T]):
    """Each field has the name and meaning of a key in an agent file."""

    model: str | Model | Sequence[str | Model] | None = None  # a list is fallbacks, in order
    _: KW_ONLY
    instructions: Instructions = ""  # a function is given the context, once for each task
    name: str = "agent"
    description: str = ""

    base_url: str | None = None
    context_window: int | None = None
    settings: Settings = field(default_factory=Settings)
    profiles: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # what models take, by name
    price: Price | None = None

    tools: Sequence[Callable[..., Any] | Tool | Toolset | FilePath | Mapping[str, Any]] = ()
    mcp: FilePath | Mapping[str, Any] | Sequence[FilePath | Mapping[str, Any]] | Toolset | None = None
    skills: Sequence[FilePath] = ()
    workspace: FilePath | Mapping[str, Any] | None = None  # by default, where the run is started
    include: Sequence[FilePath] = ()  # files in the workspace, whose text follows the instructions

    permissions: Permissions | Mapping[str, Sequence[str]] = field(default_factory=Permissions)
    policy: Policy | None = None
    guard: bool | Literal["strict"] | Guard | Mapping[str, Any] = False
    dry_run: bool = False  # every run that it starts is one
    limits: Limits = field(default_factory=Limits)
    # The first is outermost.
    middleware: Sequence[Middleware | type[Middleware] | str | Mapping[str, Any]] = ()

    output: type[T] | Mapping[str, Any] | None = None
    done_when: str | Callable[..., Any] | None = None
    review: bool | Literal["always", "never"] | Review | Callable[..., Any] = False
    attach: Sequence[str] = ()  # globs in the workspace, of files that go with each answer

    agents: Sequence["Agent[Any]"] = ()
    pipeline: Sequence["Agent[Any]"] = ()
    peers: Peers | None = None

    # For `treadle serve`. Entries are mappings, as in a file.
    triggers: Sequence[Mapping[str, Any] | Trigger] = field(default=(), repr=False)
    rate: Mapping[str, Any] | Rate | None = None
    deliver: Sequence[Mapping[str, Any] | Target] = field(default=(), repr=False)
    notify: Sequence[Mapping[str, Any] | Target] = field(default=(), repr=False)
    next_run: bool | Mapping[str, Any] | NextRun = False

    secrets: Sequence[str] = field(default=(), repr=False)  # values to keep out of journals and prompts

    # The files that it was made from. A copy by `dataclasses.replace` keeps them.
    _files: Sequence[Path] = field(default=(), repr=False)
    _warnings: Sequence[str] = field(default=(), repr=False)  # of loading them

    _origin: InitVar[AgentSource | None] = None  # a copy has none, since its file would not rebuild it

    spec: AgentSpec = field(init=False, repr=False)  # for the runtime: what the fields above stand for

    def __post_init__(self, _origin: AgentSource | None) -> None:
        object.__setattr__(self, "_files", tuple(self._files or calling_file()))
        object.__setattr__(self, "spec", resolve(vars(self), _origin))
        for name in ("settings", "price", "limits", "middleware", "review", "secrets"):  # in their exact form
            object.__setattr__(self, name, getattr(self.spec, name))

    @staticmethod
    def load(path: FilePath) -> "Agent[Any]":
        """Read an agent file."""
        return load(AgentSource(os.path.abspath(path)))

    async def run(self, prompt: Prompt, **options: Unpack[StartOptions]) -> Outcome[T]:
        """Drive a new run, or a conversation's, until it ends or has to wait. Cancelling this cancels it."""
        return await launch.start(launch.new_tree(options), self.spec, content_of(prompt), options)

    def run_sync(self, prompt: Prompt, **options: Unpack[StartOptions]) -> Outcome[T]:
        return block_on(self.run(prompt, **options))

    async def stream(self, prompt: Prompt, **options: Unpack[StartOptions]) -> AsyncIterator[Update]:
        """`run`, as updates. The last holds the root's `Stopped` event. Closing it early cancels the run."""
        tree = launch.new_tree(options)
        async with launch.following(
            tree, launch.start(tree, self.spec, content_of(prompt), options)
        ) as updates:
            async for update in updates:
                yield update

    async def map(
        self,
        prompts: Iterable[Prompt],
        *,
        concurrency: int = 8,
        limits: Limits | None = None,
        batch: str | None = None,
        **options: Unpack[BatchOptions],
    ) -> list[Outcome[T]]:
        """One run for each prompt, and their outcomes in order. `limits` hold for all of them together.

        The same call again goes on with an unfinished batch. One that `batch` names is never redone.
        """
        return await batches.outcomes(self.spec, prompts, concurrency, limits, batch, options)

    async def resume(self, run: str, **options: Unpack[DriveOptions]) -> Outcome[T]:
        """Go on after a crash, a decision or a raised limit. Raises `RunBusy` if it has a live driver."""
        return await launch.resume(launch.tree_to_go_on(options), self.spec, run)

    async def send(self, run: str, prompt: Prompt, **options: Unpack[DriveOptions]) -> Outcome[T] | None:
        """Continue a run with a message. None means that its live driver will hear it at the next turn."""
        return await launch.send(launch.tree_to_go_on(options), self.spec, run, content_of(prompt))


def load(origin: AgentSource, *, lenient: bool = False) -> Agent[Any]:
    """`lenient` leaves a variable that is not set as it is written, for an agent that will not really run."""
    from treadle.config import agent_file

    return agent_file.load(origin, Agent, lenient=lenient)
