"""`treadle chat`: one run, continued message by message."""

import asyncio
import dataclasses
import os
import re
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from treadle.cli import INTERRUPTED, mcp_prompts, options
from treadle.cli.load_run import journals_of, recorded
from treadle.cli.runner import display_for, drive
from treadle.cli.signals import cancelling, in_loop
from treadle.cli.terminal import keyboard, output, words
from treadle.cli.terminal.event_lines import transcript
from treadle.cli.terminal.outcome import conclude, ending, exit_code
from treadle.cli.terminal.progress import Quiet
from treadle.cli.terminal.styled import Line, Span, dim, table
from treadle.core import tokens
from treadle.core.apply import fold
from treadle.core.errors import ConfigError, NotFound, RunBusy, ToolSourceError
from treadle.core.events import Event, Said
from treadle.core.messages import Content
from treadle.core.outcomes import Cancelled, Done, Waiting
from treadle.core.ports.store import Query
from treadle.core.setup import AgentSource, Setup
from treadle.core.state import last_setup
from treadle.core.summary import Summary
from treadle.core.truncation import shorten
from treadle.runtime import launch
from treadle.runtime.background import Background
from treadle.runtime.compact import compact
from treadle.runtime.context import TreeContext
from treadle.runtime.holding import held
from treadle.runtime.prompts import content_of
from treadle.runtime.routing import router_for
from treadle.stores import open_store
from treadle.util.text import suggest

if TYPE_CHECKING:
    from treadle.runtime.agent import Agent
    from treadle.tools.mcp.pool import ServerPool

_COMMANDS = {
    "/attach FILE": "Send a file with the next message.",
    "/resume": "Go on with a turn that was stopped, or that waits.",
    "/show": "Show the whole transcript.",
    "/model [NAME]": "Show the model, or use another from the next message on.",
    "/compact": "Replace the turns so far with a summary.",
    "/cost": "Show what the run has used, and how full its context is.",
    "/new": "Start a new run.",
    "/help": "List these commands.",
    "/exit": "Leave. The run can be reopened.",
}
_KEYS = "Alt-Enter, or \\ then Enter, starts a new line. Ctrl-C stops a turn. Ctrl-D leaves."


@click.command()
@click.argument("run", required=False)
@click.option("-c", "--continue", "latest", is_flag=True, help="Reopen the latest run.")
@options.agent_options
@options.driving_options
@in_loop
async def chat(
    run: str | None, latest: bool, given: AgentSource, store: str | None, as_json: bool, quiet: bool
) -> int:
    """Talk with an agent, in a new run or in RUN. From a pipe, each line is a message."""
    if latest and run is None:
        run = await _latest(given, store)
    found = None if run is None else await recorded(run, store, given)
    agent = found.agent if found else options.load(given)
    options.enter(None if found else agent.spec.workspace)
    earlier = last_setup(found.journals[found.start.run]).models if found else ()
    as_recorded = agent.spec.flow or (found and not agent.spec.models)
    models = earlier if as_recorded else router_for([agent.spec]).names
    drawn = keyboard.attended() and output.can_draw(output.stdout()) and not as_json
    async with held(agent.spec) as pools, aclosing(Background()) as background:
        session = ChatSession(
            agent, pools, background, store, _display(drawn, quiet), drawn, as_json, quiet, models
        )
        if keyboard.attended():
            output.tell_lines(
                [[Span(agent.name, "bold"), dim(f" · {words.dotted(*models, '/help for commands')}")], []]
            )
        if found is not None:
            session.shown.load_history(found.journals)
            await session.reopen(found.start.run, found.journals[found.start.run])
        code = await session.loop()
    await launch.remove_old_workspaces(launch.new_tree({"store": store}), agent.spec)
    return code


@dataclass
class ChatSession:
    agent: "Agent[Any]"
    pools: Sequence["ServerPool"]
    background: Background
    store: str | None
    shown: Quiet
    drawn: bool  # replies are on the screen already, as Markdown
    as_json: bool
    quiet: bool
    models: tuple[str, ...]
    last: Summary | None = None
    attached: list[Content] = field(default_factory=list)

    async def reopen(self, run: str, journal: Sequence[Event]) -> None:
        self.last = await open_store(self.store).summary(run)
        if keyboard.attended():
            said = [position for position, event in enumerate(journal) if isinstance(event, Said)]
            lines = list(transcript(journal, part=slice(min(said[-3:], default=0), None)))
            output.tell_lines([*(lines[1:] if said else lines), []])  # a message begins with a blank line
            if self.last.outcome is None or isinstance(self.last.outcome, Waiting):
                await self.resume()

    async def loop(self) -> int:
        """A person leaves when they like. A script ends at the first turn that needs one, or that fails."""
        attended = keyboard.attended()
        async for text in self._messages() if attended else keyboard.lines():
            if text.strip().lower() in ("/exit", "/quit"):
                break
            before = self.last
            try:
                await self.handle(text)
            except (ConfigError, ToolSourceError, RunBusy) as error:
                if not attended:
                    raise
                output.error(str(error))
            if attended and text.strip():
                output.tell_lines([[]])
            moved = self.last if self.last is not before else None
            if moved and not attended and not isinstance(moved.outcome, Done | Cancelled):
                return exit_code(moved)
        self._print_reopen_command()
        return INTERRUPTED if not attended and self.last and isinstance(self.last.outcome, Cancelled) else 0

    async def handle(self, text: str) -> None:
        command = re.fullmatch(r"(/[A-Za-z]+)(?:[^\S\n]++(.*))?", text.strip())
        if command is not None:
            await self.run_command(command[1].lower(), command[2] or "")
        elif mcp_prompts.names_a_prompt(text.strip()):
            await self.say(await mcp_prompts.filled(self.pools, text.strip()))
        elif text.strip():
            await self.say(content_of(text[1:] if text.startswith("//") else text))

    async def run_command(self, command: str, argument: str) -> None:
        match command:
            case _ if argument and command in _COMMANDS:  # by its usage, which has no argument
                raise ConfigError(f"{command} takes nothing after it. To send this as text, begin with //.")
            case "/help":
                output.tell_lines(self._help())
            case "/attach" if argument:
                self.attached += content_of(Path(os.path.expanduser(argument.strip("'\""))))
                output.tell(f"{argument} will go with your next message.", "dim")
            case "/new":
                self._print_reopen_command()
                self.last, self.attached = None, []
                await self.background.aclose()
            case "/resume" if self.last is not None and not isinstance(self.last.outcome, Done):
                await self.resume()
            case "/show" if self.last is not None:
                output.tell_lines(transcript((await journals_of(self.last.run, self.store))[self.last.run]))
            case "/model":
                self.switch_model(argument)
            case "/compact" if self.last is not None:
                await self.compact(self.last.run)
            case "/cost" if self.last is not None:
                await self.show_cost(self.last.run)
            case "/cost":
                output.tell("Nothing has been used yet.", "dim")
            case "/attach":
                raise ConfigError("Name the file: /attach FILE")
            case "/resume" | "/show" | "/compact":
                output.tell(f"There is nothing to {command[1:]}.", "dim")
            case _:
                hint = suggest(command, self._names()) or " /help lists them."
                raise ConfigError(f"There is no command {command}.{hint} To send it as text, begin with //.")

    def switch_model(self, name: str) -> None:
        """As `--model` would, so the run is reopened with it. The tools, and their servers, stay."""
        agent = self.agent
        if agent.spec.flow is not None:
            raise ConfigError(f"Agent {agent.name} has no model of its own. Its agents name theirs.")
        if name:
            setup = Setup(self.models, origin=agent.spec.origin)
            origin = options.merged(setup, AgentSource(None, {"model": name})) or AgentSource()
            new = options.load(origin)
            self.models = router_for([new.spec]).names
            self.agent = dataclasses.replace(
                agent, model=new.model, base_url=new.base_url, settings=new.settings, _origin=origin
            )
        output.tell(f"The model is {'now ' * bool(name)}{', '.join(self.models)}.")

    async def compact(self, run: str) -> None:
        output.tell("Summarising the turns so far.", "dim")
        work = asyncio.create_task(compact(launch.new_tree({"store": self.store}), self.agent.spec, run))
        with cancelling(work, signal.SIGINT):
            await asyncio.gather(work, return_exceptions=True)
        if not work.cancelled():
            before, after = work.result()
            output.tell(f"The context went from about {before:,.0f} tokens to {after:,.0f}.")
            self.last = await open_store(self.store).summary(run)

    async def show_cost(self, run: str) -> None:
        state = fold(await open_store(self.store).events(run))
        unpriced = "no price is known" if state.usage.cost is None else ""
        output.tell(words.dotted(words.turns(state.turns), words.tokens(state.usage), unpriced))
        if state.setup.flow is None:
            room = f" of {state.window:,}" if state.window else ""
            output.tell(f"The context holds about {tokens.estimate(state):,.0f}{room} tokens.", "dim")

    async def say(self, content: Sequence[Content]) -> None:
        pieces, self.attached = (*content, *self.attached), []
        if (last := self.last) is None:
            await self._turn(lambda tree: launch.start(tree, self.agent.spec, pieces, {}))
        else:
            await self._turn(lambda tree: launch.send(tree, self.agent.spec, last.run, pieces))

    async def resume(self) -> None:
        last = self.last
        assert last is not None
        await self._turn(lambda tree: launch.resume(tree, self.agent.spec, last.run))

    async def _turn(self, work: Callable[[TreeContext], Awaitable[object]]) -> None:
        """Ctrl-C cancels the turn alone. SIGTERM cancels this task, and the turn with it."""
        run, earlier = self.last.run if self.last else None, self.background.kept
        turn = asyncio.create_task(
            drive(lambda how: work(launch.new_tree(how, self.background)), self.store, self.shown, run)
        )
        with cancelling(turn, signal.SIGINT):
            await asyncio.gather(turn, return_exceptions=True)
        if not turn.cancelled():
            self.last = turn.result()
            self._report(self.last)
        for id, command in self.background.kept.items():
            if id not in earlier and not self.quiet:
                output.tell(f"Job {id} may run until you leave: {shorten(command, 60)}", "dim")

    def _report(self, summary: Summary) -> None:
        if summary.outcome is None:
            output.tell(f"Run {summary.run} is live in another process, which will hear this.", "yellow")
        elif not self.drawn:
            conclude(summary, self.as_json, self.quiet)
        elif isinstance(summary.outcome, Cancelled):
            output.tell_lines([[], [Span("Stopped.", "yellow"), dim(" Say what to do instead, or /resume.")]])
        elif not isinstance(summary.outcome, Done):
            output.tell_lines([[], *ending(summary)])

    def _messages(self) -> AsyncIterator[str]:
        from treadle.cli.terminal.editor import typed

        return typed(self._names(), self.agent.secrets, remember=self.store != ":memory:")

    def _names(self) -> list[str]:
        prompts = [f"/{prompt.name}" for pool in self.pools for prompt in pool.prompts]
        return [*(usage.split()[0] for usage in _COMMANDS), *prompts]

    def _help(self) -> list[Line]:
        prompts = {
            mcp_prompts.usage(each): shorten(each.description, 70)
            for pool in self.pools
            for each in pool.prompts
        }
        rows = [[Span(usage, "bold"), Span(does)] for usage, does in (_COMMANDS | prompts).items()]
        return [*table(["", ""], rows), [], [dim(_KEYS)]]

    def _print_reopen_command(self) -> None:
        if self.last is not None and not self.quiet:
            again = output.command_line("chat", self.last.run)
            output.tell_lines([[dim(f"{words.totals(self.last)} · reopen with: "), again]])


def _display(drawn: bool, quiet: bool) -> Quiet:
    if not drawn:
        return display_for(quiet)
    from treadle.cli.terminal.markdown import ChatTerminal

    return ChatTerminal()


async def _latest(given: AgentSource, store: str | None) -> str:
    name = options.load(given).name if given.file else None
    if not (found := await open_store(store).runs(Query(name, limit=1))):
        raise NotFound("There is no run to continue. Start one: treadle chat")
    return found[0].run
