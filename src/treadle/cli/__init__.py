"""The command line. A command's module is imported only when that command is used."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, cast

import click

from treadle.cli.terminal import output
from treadle.core.errors import ConfigError, NotFound, TreadleError

# The sections of `treadle --help`, with each command's "module:function" in `commands`, and its line.
_SECTIONS = {
    "Run an agent": {
        "init": ("init:init", "Write a small agent to start from."),
        "check": ("check:check", "Check an agent file, and list its tools."),
        "run": ("run:run", "Give an agent a task, and print its answer."),
        "chat": ("chat:chat", "Talk with an agent."),
        "resume": ("control:resume", "Go on after a crash, a decision or a raised limit."),
        "send": ("control:send", "Send a message to a run, whether it is live or has ended."),
        "cancel": ("control:cancel", "Stop a run and its sub-agents."),
    },
    "Decide requests": {
        "inbox": ("decisions:inbox", "List the requests that wait for a person."),
        "approve": ("decisions:approve", "Let a call run, as it is or edited."),
        "deny": ("decisions:deny", "Refuse a call or a question."),
        "answer": ("decisions:answer", "Answer an agent's question."),
        "review": ("decisions:review", "Approve, reject, send back or escalate an answer."),
    },
    "Look at runs": {
        "runs": ("runs:runs", "List and search runs."),
        "show": ("show:show", "Show a run's transcript, journal or use of context."),
        "attachments": ("attachments:attachments", "List or save the files that go with an answer."),
        "export": ("replay:export", "Write a run and its sub-agents to one file."),
    },
    "Test a change": {
        "replay": ("replay:replay", "Compare the current agent with a recorded run."),
        "eval": ("eval:evaluate_cases", "Score an agent on cases, or compare two."),
        "fork": ("replay:fork", "Start a new run from a turn of an old one."),
    },
    "Serve agents": {
        "serve": ("serve:serve", "Run agents unattended: triggers, the API and the console."),
        "worker": ("serve:worker", "Do a service's work, with no API."),
        "pause": ("steering:pause", "Stop services from working on an agent's runs."),
        "unpause": ("steering:unpause", "Let a paused agent's runs go on."),
        "trigger": ("steering:trigger", "Start an agent's scheduled job now."),
        "reload": ("steering:reload", "Have services read their agent files again."),
        "mcp": ("protocols:mcp", "Serve agents as the tools of an MCP server."),
        "acp": ("protocols:acp", "Serve an agent to an editor."),
    },
    "Manage the store": {
        "delete": ("runs:delete", "Delete runs, with all that they hold."),
        "prune": ("runs:prune", "Delete old runs."),
        "copy": ("runs:copy", "Copy the store into another."),
    },
}
COMMANDS = {name: place for section in _SECTIONS.values() for name, (place, _) in section.items()}

INTERRUPTED = 130
_BROKEN_PIPE = 141


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, _, function = COMMANDS[cmd_name].partition(":")
        return cast(click.Command, getattr(import_module(f"{__name__}.commands.{module}"), function))

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for title, section in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), line) for name, (_, line) in section.items()])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """`--store` and `--json` belong to the command, and may stand before it too."""
        end = 0
        while end < len(args) and args[end].partition("=")[0] in ("--store", "--json"):
            end += 2 if args[end] == "--store" else 1
        moved = [args[end], *args[:end], *args[end + 1 :]] if end < len(args) else args
        return super().parse_args(ctx, moved)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        for word in args:
            if word != word.encode(errors="replace").decode():
                raise ConfigError(f"The argument {word[:60]!r} is not UTF-8 text. Convert it to UTF-8.")
        if args[0] not in COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            from treadle.util.text import suggest

            hint = suggest(args[0], COMMANDS) or " To start a run, write: treadle run PROMPT"
            ctx.fail(f"There is no command {args[0]!r}.{hint}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _explained():
            return super().invoke(ctx)


@contextmanager
def _explained() -> Iterator[None]:
    """What a user can run into is a message and an exit code, never a traceback."""
    try:
        yield
    except TreadleError as error:
        output.error(str(error))
        sys.exit(2 if isinstance(error, ConfigError | NotFound) else 1)
    except click.UsageError as error:
        if hint := _about_text(error):
            raise click.UsageError(error.format_message() + hint, error.ctx) from None
        raise
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes it once more as it exits
        sys.exit(_BROKEN_PIPE)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        if isinstance(error, FileNotFoundError) and not where:  # from os.getcwd
            where = "The current folder is gone: "
        output.error(f"{where}{error.strerror or error}.")
        sys.exit(1)


def _about_text(error: click.UsageError) -> str:
    """What to do when a prompt or an answer was taken for something else."""
    if error.ctx is None or not {"prompt", "text"} & {each.name for each in error.ctx.command.params}:
        return ""
    if isinstance(error, click.NoSuchOption) and not error.possibilities:
        return " If this is your text, put it last, after --."
    if "extra argument" not in error.message:
        return ""
    if str(error.ctx.params.get("prompt")).lower().endswith(".md"):
        return ". Put -a before an agent's file."
    return ". Put quotes around text of several words."


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="treadle", prog_name="treadle")
def main() -> None:
    """An agent runtime that is safe to leave unattended.

    New here? `treadle init` writes a small agent and says how to run it.
    """
