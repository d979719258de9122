"""The agents that one process serves. A file that cannot be served is set aside, with the reason."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from treadle.config.definition import Served
from treadle.config.document import is_agent_file
from treadle.config.service import Hook
from treadle.config.spec import AgentSpec
from treadle.core.errors import ConfigError, NotFound, TreadleError, describe_error
from treadle.runtime.agent import Agent
from treadle.runtime.routing import router_for
from treadle.service.delivery import targets
from treadle.util.text import suggest

Source = Agent[Any] | str | os.PathLike[str]


class BrokenFile(Struct, frozen=True):
    file: str
    error: str


class Reloaded(Struct, frozen=True):
    """What a reload came to. The agent that a broken file had before is still served."""

    agents: list[str]
    added: list[str]
    removed: list[str]
    broken: list[BrokenFile]


class Registry:
    """A reload replaces its collections and never changes them, so any thread may go through one."""

    def __init__(self, sources: Iterable[Source], previous: "Registry | None" = None) -> None:
        self.agents: dict[str, Agent[Any]] = {}
        self.specs: dict[str, AgentSpec] = {}  # of the same agents, which is all that most parts need
        self.hooks: dict[str, tuple[AgentSpec, Hook]] = {}
        self.files: dict[Path, Agent[Any]] = {}  # of the same agents, where they were read from one
        self.broken: list[BrokenFile] = []
        self.warnings: list[str] = []
        self._sources = [each if isinstance(each, Agent) else Path(os.path.abspath(each)) for each in sources]
        self.paths = [each for each in self._sources if isinstance(each, Path)]
        for source in self._sources:
            if isinstance(source, Agent):
                self._add(source)
        self._found = self._find(previous)
        for path, agent in previous.files.items() if previous else ():
            if path in self._found or any(each.file == str(path.parent) for each in self.broken):
                self._serve(agent, path)
        self._load([path for path in self._found if path.exists()])
        folders = [(each, is_agent_file) for each in self.paths if each.is_dir()]
        self.served = Served([*self.specs.values()], folders)

    def read_again(self) -> "Registry":
        return Registry(self._sources, self)

    def adopt(self, other: "Registry") -> None:
        vars(self).update(vars(other))

    def has_lost(self, file: Path) -> bool:
        """Whether an agent that was served from this file, and is not served now, was this service's."""
        folders = {*self.paths, *(each.parent for each in self._found)}
        return file in self._found or (file.parent in folders and not os.path.exists(file))

    def agent(self, name: str) -> Agent[Any]:
        if name not in self.agents:
            hint = suggest(name, self.agents) or " GET /api/agents lists them, and the files that are broken."
            raise NotFound(f"This service has no agent {name[:100]!r}.{hint}")
        return self.agents[name]

    def _find(self, previous: "Registry | None") -> dict[Path, None]:
        """A file or folder that was named and is missing is an error at the start, and later a broken one."""
        found: dict[Path, None] = {}
        for path in self.paths:
            try:
                found |= dict.fromkeys(_files(path))
            except (ConfigError, OSError) as error:
                if previous is None:
                    raise
                self._set_aside(path, error)
                found |= {path: None} if path in previous.files else {}
        return found

    def _load(self, paths: list[Path]) -> None:
        loaded: dict[Path, Agent[Any]] = {}
        for path in paths:
            try:
                loaded[path] = Agent.load(path)
            except (Exception, SystemExit) as error:  # loading runs the user's own Python
                self._set_aside(path, error)
        # Twice, since a name or a webhook may have moved here from a file that comes later.
        refused = [path for path, agent in loaded.items() if self._replace(path, agent)]
        for path in refused:
            if (why := self._replace(path, loaded[path])) is not None:
                self._set_aside(path, why)
        self.broken.sort(key=lambda each: each.file)

    def _replace(self, path: Path, agent: Agent[Any]) -> Exception | None:
        """If the new agent cannot be served, this says why, and the file's old one stays."""
        if (old := self.files.pop(path, None)) is not None:
            del self.agents[old.name], self.specs[old.name]
            self.hooks = {name: each for name, each in self.hooks.items() if each[0] is not old.spec}
        try:
            self._add(agent, path)
        except Exception as error:
            if old is not None:
                self._serve(old, path)
            return error
        return None

    def _set_aside(self, path: Path, error: BaseException) -> None:
        why = str(error) if isinstance(error, TreadleError) else describe_error(error)
        kept = f" Agent {self.files[path].name} is served as it was before." if path in self.files else ""
        self.broken.append(BrokenFile(str(path), (why if str(path) in why else f"{path}: {why}") + kept))

    def _add(self, agent: Agent[Any], path: Path | None = None) -> None:
        if agent.name in self.agents:
            raise ConfigError(f"Another agent is already named '{agent.name}'. Give each its own name.")
        for name in _hooks(agent.spec).keys() & self.hooks.keys():
            raise ConfigError(
                f"The webhook '{name}' belongs to agent {self.hooks[name][0].name}. Rename one."
            )
        for target in (*agent.spec.service.deliver, *agent.spec.service.notify, *agent.spec.service.slack):
            targets.check(target)
        try:
            unpriced = list(_unpriced([agent.spec]))
        except ConfigError as error:  # what arrives is still recorded, and each run says why it failed
            self.warnings.append(f"The runs of agent {agent.name} will fail. {error}")
        else:
            if unpriced and agent.spec.service.rate.daily_cost is not None:
                raise ConfigError(
                    f"Agent {agent.name} has a daily_cost, but the price of {unpriced[0]} is unknown. "
                    "State it in dollars per million tokens: price: {input: 3, output: 15}."
                )
        self._serve(agent, path)

    def _serve(self, agent: Agent[Any], path: Path | None) -> None:
        self.agents[agent.name], self.specs[agent.name] = agent, agent.spec
        self.hooks |= _hooks(agent.spec)
        self.files |= {path: agent} if path else {}


def _hooks(agent: AgentSpec) -> dict[str, tuple[AgentSpec, Hook]]:
    return {each.webhook: (agent, each) for each in agent.service.triggers if isinstance(each, Hook)}


def _unpriced(lineage: list[AgentSpec]) -> Iterator[str]:
    if lineage[0].flow is None and (router := router_for(lineage)).unpriced:
        yield ", ".join(router.names)
    for member in lineage[0].team:
        yield from _unpriced([member, *lineage])


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise ConfigError(f"There is no agent file or folder {path}.")
    if not path.is_dir():
        return [path]
    return sorted(filter(is_agent_file, path.iterdir()))
