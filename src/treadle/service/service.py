"""`Service`: what `treadle serve` does, for a program of your own."""

import os
import re
import secrets
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from typing import Any, Self, Unpack
from urllib.parse import unquote, urlsplit

from treadle.core.errors import ConfigError
from treadle.runtime.context import Update
from treadle.runtime.prompts import Prompt
from treadle.runtime.runs import Runs
from treadle.service import status
from treadle.service.access import OWNER, Tokens
from treadle.service.context import Prepare, ServiceContext
from treadle.service.operations import MessageOptions, Operations
from treadle.service.registry import Registry, Reloaded, Source
from treadle.service.work.worker import Worker
from treadle.stores import open_store
from treadle.stores.store import SqlStore
from treadle.util.text import listed

_INDEX_EVERY = 5.0  # seconds


class Service:
    """Inside `async with`, it drives runs, fires schedules and delivers.

    Outside, it only records, and a `treadle worker` on the same store does the rest. `start`, `send` and
    `fire` return once the work is on disk, and raise `Rejected` if admission says no. A repeat with the
    same `key` gets the same run.
    """

    def __init__(
        self,
        agents: Source | Iterable[Source] = (),
        *,
        store: str | os.PathLike[str] | None = None,
        token: str | None = None,  # the owner's; by default TREADLE_TOKEN, or else a new one
        tokens: Mapping[str, Mapping[str, Any]] | None = None,  # name: {token, scopes, agents}
        url: str | None = None,  # where people reach the console; by default TREADLE_URL
        deps: Any = None,
        prepare: Prepare | None = None,  # from the agent and a run's labels to that run's agent and deps
        concurrency: int = 1000,  # runs of one agent that this process drives at once
        drain: float = 25.0,  # seconds that running calls get to finish when it stops
    ) -> None:
        if prepare is not None and not callable(prepare):
            raise ConfigError(f"prepare is a function of (agent, labels), not {type(prepare).__name__}.")
        opened, url = open_store(store), _checked_url(url or os.environ.get("TREADLE_URL", ""))
        self._token = token or os.environ.get("TREADLE_TOKEN", "").strip() or secrets.token_urlsafe(24)
        registry = Registry(listed(agents))
        self._context = ServiceContext(
            opened, registry, Tokens(self._token, tokens or {}), url, deps, prepare
        )
        self._owner = Operations(self._context, OWNER)
        self._engine_location = _engine_location(opened, store)
        self._concurrency, self._drain = concurrency, drain
        self._worker: Worker | None = None
        password = "" if opened.files else urlsplit(self._engine_location or "").password or ""
        self._context.tree.scrub.add([password, unquote(password)])

    async def __aenter__(self) -> Self:
        context, registry = self._context, self._context.registry
        context.tree.shutting_down = context.skip_drain = False
        await context.store.check()  # a store that cannot be used says so now
        await status.log_problems(context)
        if registry.agents or registry.paths:  # a reload may find some
            worker = Worker(context, self._engine_location, self._concurrency)
            await worker.start()
            self._worker = context.worker = worker
        context.loops.every(_INDEX_EVERY, "search index", context.store.update_index)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._context.tree.shutting_down = True
        loops = self._context.loops.cancel()
        worker, self._worker, self._context.worker = self._worker, None, None
        if worker is not None:
            await worker.stop(self._drain, loops)

    @property
    def token(self) -> str:
        """The owner's, for the API and the console."""
        return self._token

    @property
    def runs(self) -> Runs:
        """To look, decide and cancel. A decided run goes on by itself."""
        return Runs(self._context.store)

    async def start(
        self,
        agent: str,
        prompt: Prompt,
        *,
        key: str | None = None,
        conversation: str | None = None,
        labels: dict[str, str] | None = None,
        scope: str | None = None,
        history: Sequence[Any] | None = None,
        dry_run: bool = False,
    ) -> str:
        """The id of the run. Messages with the same `conversation` continue one run."""
        return await self._owner.start(
            agent, prompt, key=key, conversation=conversation, labels=labels, scope=scope, history=history,
            dry_run=dry_run,
        )  # fmt: skip

    async def start_stream(
        self, agent: str, prompt: Prompt, **options: Unpack[MessageOptions]
    ) -> AsyncGenerator[Update, None]:
        """`start`, but it returns the updates that come of this message. Closing them cancels nothing."""
        return await self._owner.start_stream(agent, prompt, **options)

    async def send(self, run: str, prompt: Prompt, *, key: str | None = None) -> str:
        """Continue a finished run, or steer a live one."""
        return await self._owner.send(run, prompt, key=key)

    async def fire(self, event: str, data: Any = None, *, key: str | None = None) -> list[str]:
        """Start the agents that listen for this event. It is `Rejected` only if they all are."""
        return (await self._owner.fire(event, data, key=key)).runs

    async def pause(self, agent: str | None = None) -> None:
        """In every process on the store, until `unpause`. With no name, every agent, also later ones."""
        await self._owner.pause(agent)

    async def unpause(self, agent: str | None = None) -> None:
        await self._owner.unpause(agent)

    async def trigger(self, agent: str, *, key: str | None = None) -> str:
        """Start the agent's scheduled job now. Returns the id of the run."""
        return await self._owner.trigger(agent, key=key)

    async def resume(self, run: str) -> str:
        """Have the service go on with a run that failed, was cancelled or met a limit. Returns its root."""
        return await self._owner.resume(run)

    async def resume_failed(self, *, since: float | None = None) -> list[str]:
        """The same for each run of these agents that failed, at or after a Unix time if one is given."""
        return await self._owner.resume_failed(since=since)

    async def reload(self) -> Reloaded:
        """Read the agent files again, here and in the workers that share an agent with this service."""
        return await self._owner.reload()

    async def follow(self, run: str, after: int = 0) -> AsyncGenerator[Update, None]:
        """The run's events after the first `after`, until it stops; with deltas if this process drives it."""
        with await self._owner.follow(run, after) as subscription:
            async for update in subscription:
                yield update


def context_of(service: Service) -> ServiceContext:
    """For Treadle's own interfaces. It is no part of the public API."""
    return service._context


def _engine_location(store: SqlStore, named: str | os.PathLike[str] | None) -> str | None:
    """Where the engine keeps its queues: beside a SQLite file, in the same PostgreSQL, or nowhere lasting."""
    if store.files:
        return f"{store.files[0]}-engine"
    _, is_url, rest = os.fspath(named or os.environ["TREADLE_STORE"]).partition("://")
    return f"postgresql://{rest}" if is_url else None


def _checked_url(url: str) -> str | None:
    if url.strip() and not re.fullmatch(
        r"https?://(\[[0-9a-fA-F:]+]|[\w.-]+)(:\d{1,5})?(/[^\s?#]*)?", url.strip(), re.A
    ):
        raise ConfigError(f"The console's address is written like https://agents.example.org, not {url!r}.")
    return url.strip().rstrip("/") or None
