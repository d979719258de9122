"""Load a run from a store, or from a file that `treadle export` wrote."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from treadle.cli import options
from treadle.core.errors import ConfigError
from treadle.core.events import Event, Started
from treadle.core.setup import AgentSource
from treadle.core.state import last_setup
from treadle.stores import open_store

if TYPE_CHECKING:
    from treadle.runtime.agent import Agent

Journals = dict[str, list[Event]]


async def journals_of(run: str, store: str | None) -> Journals:
    """The journals of a run, or of the file that `run` names, and of its descendants. Its own is first."""
    if os.path.isfile(run):
        from treadle.replay.export import read

        return read(run)
    if os.sep in run or "." in run:
        raise ConfigError(f"There is no file {run}. Give a run's id, or a file that `treadle export` wrote.")
    opened = open_store(store)
    return await opened.journals((await opened.summary(run)).run)


@dataclass(frozen=True)
class Recorded:
    """A root run that a command is about to go on with."""

    start: Started
    journals: Journals
    origin: AgentSource | None  # None when only a program has its agent

    @cached_property
    def agent(self) -> "Agent[Any]":
        """Loading it moves this process to the run's workspace, unless that is the run's alone."""
        if self.origin is None:
            raise ConfigError(self.only_in_python())
        options.enter(None if self.start.own_workspace else self.start.workspace)
        if (file := self.origin.file) is not None and not os.path.exists(file):
            raise ConfigError(f"There is no agent file {file}. If it has moved, name it with -a.")
        return options.load(self.origin)

    def only_in_python(self) -> str:
        run = self.start.run
        how = (
            f"A service began it, so start one that has agent {self.start.agent} first."
            if "trigger" in self.start.labels
            else f'Go on from the program that started it: await agent.resume("{run}").'
        )
        return f"Run {run} names no agent file. {how} Or name its agent file with -a."


async def recorded(run: str, store: str | None, given: AgentSource) -> Recorded:
    """The tree that this run belongs to, with today's options over those that it recorded."""
    if os.path.isfile(run) and "." in run:
        raise ConfigError(f"{run} is a file, and only a run in a store can go on. Use `treadle fork`.")
    opened = open_store(store)
    journals = await opened.journals((await opened.summary(run)).root)
    events = next(iter(journals.values()))
    assert isinstance(events[0], Started)
    return Recorded(events[0], journals, options.merged(last_setup(events), given))
