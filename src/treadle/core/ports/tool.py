"""A tool executes, and knows nothing of the model."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from pathlib import Path
from typing import Any, Literal, Protocol, get_args, runtime_checkable

from msgspec import Struct, field

from treadle.core.events import Job
from treadle.core.messages import Content, Marks, Media, Reply, Status, Text, ToolSpec, View
from treadle.core.outcomes import Outcome
from treadle.core.ports.store import Memory
from treadle.core.sandbox import Sandbox

Arguments = dict[str, Any]

_STATUSES = get_args(Status)


class Output(Struct, frozen=True):
    """What a call returns. `status="unknown"` says that it was lost and may have had effects."""

    content: tuple[Content, ...]
    status: Status = "ok"
    loads: tuple[str, ...] = ()
    signal: Literal["give_up", "accept"] | None = None
    away: bool = False  # the call never reached its server, so the run may wait for that and make it then
    json: str | None = None  # the same as data, for a script

    def __post_init__(self) -> None:
        """A wrong value would be journalled, and the run could not be read back."""
        if not isinstance(self.content, tuple | list) or not all(map(_is_content, self.content)):
            raise TypeError("An Output holds a tuple of Text and Media. For plain text, use Output.of(text).")
        if self.status not in _STATUSES:
            raise TypeError(f"An Output's status is one of {', '.join(_STATUSES)}.")

    @classmethod
    def of(cls, text: str, status: Status = "ok") -> "Output":
        return cls((Text(text),), status)


def _is_content(part: object) -> bool:
    return isinstance(part.text, str) if isinstance(part, Text) else isinstance(part, Media)


class Subjects(Struct, frozen=True):
    """What a rule's pattern, as in `shell(git *)`, is matched against."""

    parts: tuple[str, ...]  # `allow` must cover every one; `deny` and `ask` need only one
    aliases: tuple[str, ...] = ()  # other spellings, which only `deny` and `ask` look at
    unclear: bool = False  # the call could not be fully read, so no pattern can vouch for it
    # What else a `deny` or `ask` pattern means here, as `secrets` means `secrets/*` among paths.
    readings: Callable[[str], Sequence[str]] | None = None
    # Other ways to write a pattern, as `./docs/*` is `docs/*`. They hold for `allow`, unlike `readings`.
    synonyms: Callable[[str], Sequence[str]] = lambda pattern: ()
    # A pattern for a part and those much like it, which a person is offered. None offers that part alone.
    similar: Callable[[str], str | None] = lambda part: None


class Context(Protocol):
    """What a tool may know of its call. Annotate a parameter with this type to be given it."""

    @property
    def run(self) -> str: ...

    @property
    def agent(self) -> str:
        """The name of this run's agent."""

    @property
    def labels(self) -> Mapping[str, str]:
        """Those of the run, or in a sub-agent those of its root."""

    @property
    def scope(self) -> str | None: ...

    @property
    def call(self) -> str: ...

    @property
    def idempotency_key(self) -> str:
        """The same for every attempt at this call, as when the model repeats one whose result is unknown."""

    @property
    def deps(self) -> Any:
        """Whatever the caller passed as `deps`."""

    @property
    def workspace(self) -> Path: ...

    @property
    def memory(self) -> Memory:
        """The notes of this run's scope, and no other's."""

    def progress(self, message: str, done: float | None = None, total: float | None = None) -> None:
        """Tell whoever is watching. Safe from any thread."""

    def attach(self, path: str | Path) -> None:
        """Send this file of the workspace, as it is now, with the run's answer. Raises `ToolError`."""

    def paused(self) -> AbstractContextManager[None]:
        """Stop the call's clock, in an async tool, for a wait that has a limit of its own."""

    async def ask(self, question: str) -> str | None:
        """Ask a person now. None if they decline or nobody is there: an open call cannot park."""

    async def sample(self, name: str, view: View) -> Reply:
        """Use the run's model, gated as the tool `name` and charged to the run. Raises `ToolError`."""

    async def dispatch(self, agent: Any, task: str, *, key: str | None = None) -> Outcome[Any]:
        """Run an `Agent` as a durable child. Repeating the call finds the same child again."""


READ_ONLY, LOCAL = Marks(read_only=True), Marks(local=True)


class Tool(Struct, frozen=True):
    """All of its functions but `call` run before the gate and have no effects.

    Any of them may raise `ToolError`, which becomes the call's result.
    """

    spec: ToolSpec
    call: Callable[[Arguments, Context], Awaitable[Output]]
    validate: Callable[[Arguments], object] | None = None
    subjects: Callable[[Arguments], Subjects] | None = None
    preview: Callable[[Arguments], str] | None = None
    timeout: float | None = None  # in place of the agent's `tool_time`
    writes: Callable[[Arguments], Path] | None = None  # the file that a call changes
    mentions: Callable[[Arguments], Sequence[str]] | None = None  # paths that it may change, as a guess
    returns: Callable[[], dict[str, Any] | None] | None = None  # the JSON Schema of its data, if known
    marks: Marks = Marks()
    reads: Callable[[Arguments], Path] | None = None  # the file or folder that a call works on
    for_scripts: "Tool | None" = None  # lends a script its `call` and `returns`, if ours pages or adds notes


class Protected(Protocol):
    """The files that define a run's agents."""

    def present(self) -> list[Path]:
        """Those that exist now, with the folders that are protected whole."""

    def reason(self, path: Path) -> str | None:
        """Why this file is protected, if it is."""


class Closeable(Protocol):
    async def aclose(self) -> None: ...


class Site(Struct, frozen=True):
    """Where a run's tools work."""

    workspace: Path
    warn: Callable[[str], None]  # for the person: journalled and shown
    hidden: tuple[Path, ...] = ()  # Treadle's own files, which no tool may touch
    # Whether a `deny` or `ask` rule covers a call, for a tool that would otherwise reveal the same thing.
    restricts: Callable[[ToolSpec, Arguments, Subjects], bool] | None = None
    sandboxed: bool = False  # every command gets the sandbox
    shares_sandbox: bool = False  # a sandboxed shell writes here, so scripts and checks get the sandbox
    protected: Callable[[], Protected] | None = None
    sandbox: Sandbox = Sandbox()  # what a command may reach, if it gets the sandbox
    # What a run's commands share, such as its jobs and its network. The runtime closes it.
    shared: dict[object, Closeable] = field(default_factory=dict)
    jobs: Mapping[int, Job] = {}  # as the journal has them
    note_job: Callable[[Job], None] = lambda job: None
    tenant: str = ""  # under a service's `prepare`, runs may share a connection only if this is the same


class Toolbox(Protocol):
    @property
    def tools(self) -> Sequence[Tool]:
        """Read before each turn. Return the same object until the list changes."""

    @property
    def instructions(self) -> str:
        """Added to the agent's own."""


@runtime_checkable
class Toolset(Protocol):
    """Tools that own a lifetime or depend on the site. Constructing one starts nothing."""

    def open(self, site: Site) -> AbstractAsyncContextManager[Toolbox]:
        """Raises `ConfigError` when it can never work here, and `ToolSourceError` when it fails now."""


def starts_nothing(toolset: Toolset) -> bool:
    """Whether opening it has no effects, so that replay may open it too."""
    return vars(type(toolset)).get("starts_nothing", False) is True  # a subclass may start anything
