"""The `shell` toolset."""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from treadle.core.credentials import secrets_of
from treadle.core.durations import seconds
from treadle.core.errors import ConfigError
from treadle.core.messages import Marks, text_of
from treadle.core.ports.tool import Arguments, Context, Output, Site, Subjects, Tool, Toolbox
from treadle.core.sandbox import Sandbox, is_offline
from treadle.tools import sandbox
from treadle.tools.builtin.shell.jobs import Jobs, LiveOutput, Progress
from treadle.tools.errors import LOST_IN_WORDS
from treadle.tools.sandbox.options import describe, sandbox_of
from treadle.tools.toolbox import StaticToolbox, builtin_tool
from treadle.util.process import MOST_OUTPUT, TIMED_OUT, shell_argv
from treadle.util.text import listed

Seconds = Annotated[float, Meta(ge=0.1, le=86_400)]

_KILLED = (TIMED_OUT, 128 + 1, 128 + 9, 128 + 15)  # a shell adds 128 to SIGHUP, SIGKILL and SIGTERM
_TIMEOUT = re.compile(
    r"(?:^|[;&|(])[ \t]*timeout(?: -[sk] \S+| -\S+){0,4} (?!0\s)(\d{1,6}(?:\.\d{1,6})?[smh]?)\s", re.M
)
_CURL_LOST = (18, 28, 52, 55, 56)  # cut short, timed out, no reply, and errors while sending or receiving
_CURL_REFUSED = 56  # also its code when a proxy refuses a tunnel
_NO_OUTPUT = "(no output)"
_CUT_SHORT = " The command was stopped, or got no reply. It may have had effects: check what it did."


@dataclass(frozen=True)
class Shell:
    """`env` names variables to pass on although they look like secrets.

    `sandbox` limits writes to the workspace and turns the network off. As a mapping it also hides the home
    folder, and takes `network`, `read` and `credentials`.
    """

    starts_nothing = True  # so replay may open it

    sandbox: bool | dict[str, Any] = False
    env: Sequence[str] | str = ()

    def __post_init__(self) -> None:
        if both := sorted(self._credentials().intersection(listed(self.env))):
            raise ConfigError(
                f"{both[0]} is one of the sandbox's 'credentials', so no command may see it. "
                "Take it out of 'env'."
            )

    @property
    def sandbox_settings(self) -> Sandbox | None:
        return sandbox_of(self.sandbox)

    @property
    def secrets(self) -> list[str]:
        """A command can print what it was given. A credential is a secret whatever its name."""
        passed = [secret for name, value in self._passed().items() for secret in secrets_of(name, value)]
        return passed + [os.environ.get(name, "") for name in sorted(self._credentials())]

    def _credentials(self) -> set[str]:
        return {name for name, _ in (self.sandbox_settings or Sandbox()).credentials}

    def _passed(self) -> dict[str, str]:
        return {name: os.environ[name] for name in listed(self.env) if name in os.environ}

    def _confined(self, site: Site) -> Site:
        if (own := self.sandbox_settings) is None:
            return site
        return replace(site, sandboxed=True, sandbox=own.within(site.sandbox) if site.sandboxed else own)

    @asynccontextmanager
    async def open(self, site: Site) -> AsyncIterator[Toolbox]:
        await self.check(site := self._confined(site))

        async def shell(
            context: Context, command: str, timeout: Seconds = 120, background: bool = False
        ) -> Output:
            """Run a bash command in the workspace, for at most `timeout` seconds. Each call starts a new
            shell with no input, and all that it starts ends with it. For a server or a long task, set
            `background`: it runs on as a job, with no timeout unless you give one."""
            argv = shell_argv(command)
            if not background:
                return await self.run(argv, site, timeout, progress=lambda line: context.progress(line))
            prepared = await sandbox.prepare(site, argv, env=self._passed(), serves=True)
            given = timeout if isinstance(timeout, float) else None  # the default alone is an int
            return Output.of(Jobs.of(site).start(command, prepared, given, context.progress))

        async def shell_output(job: int | str) -> str:
            """Get a background job's new output, and whether it is still running."""
            return await Jobs.of(site).read(job)

        async def shell_stop(job: int | str) -> str:
            """End a background job."""
            return await Jobs.of(site).stop(job)

        mentions = None if site.sandboxed else _mentions  # a sandbox protects files itself
        tool = replace(builtin_tool(shell, subjects=_subjects, parallel=False), mentions=mentions)
        tools = [tool := self.marked(replace(tool, for_scripts=_for_scripts(tool)), site)]
        # These need no rule, since they reach only the jobs that this run was allowed to start.
        for function in (shell_output, shell_stop):
            marks = Marks(tool.marks.untrusted, read_only=function is shell_output, local=True)
            of_jobs = builtin_tool(function, marks, trusted=True, idempotent=True, parallel=False)
            tools.append(replace(of_jobs, reads=tool.reads))
        yield StaticToolbox(tools, describe(own) if (own := self.sandbox_settings) else "")

    def marked(self, tool: Tool, site: Site) -> Tool:
        """For a tool that runs commands. With any network, they can bring text in and send it out."""
        site = self._confined(site)
        offline = site.sandboxed and is_offline(site.sandbox)
        marks = Marks(untrusted=not offline, local=offline)
        return replace(tool, marks=marks, reads=lambda _: site.workspace)

    async def check(self, site: Site) -> None:
        if (site := self._confined(site)).sandboxed:
            await sandbox.check(site)

    async def run(
        self,
        argv: Sequence[str],
        site: Site,
        timeout: float,
        readable: Sequence[Path] = (),
        progress: Progress = lambda line: None,
    ) -> Output:
        """`readable` folders stay visible in the sandbox."""
        site = self._confined(site)
        command = await sandbox.prepare(site, argv, readable=readable, env=self._passed())
        began, live = time.monotonic(), LiveOutput(command, progress)
        following = asyncio.create_task(live.follow())
        try:
            code, output = await command.run(timeout, copy=live.capture)
        finally:
            following.cancel()
        notes = await command.notes(output)
        # In `timeout 5 ./pay.sh | tail`, the exit code is tail's.
        ran_out = any(time.monotonic() - began >= seconds(each) for each in _TIMEOUT.findall(argv[-1]))
        if code == 0 and not ran_out:
            return Output.of((output + notes if output else notes.lstrip()) or _NO_OUTPUT)
        lost = _lost_its_connection(argv, code, output) and not (command.refused and code == _CURL_REFUSED)
        killed = ran_out or code in _KILLED or lost
        if site.sandboxed and site.sandbox != self.sandbox_settings:  # its instructions do not say so
            notes += f"\n[{describe(site.sandbox)}]"
        text = f"{output.rstrip()}{notes}\n[Exit code {code}.{_CUT_SHORT if killed else ''}]".lstrip("\n")
        return Output.of(text, "unknown" if killed else "error")


def _for_scripts(shell: Tool) -> Tool:
    async def call(arguments: Arguments, context: Context) -> Output:
        output = await shell.call(arguments, context)
        if output.status == "ok" and len(text_of(output.content).encode()) > MOST_OUTPUT:
            why = f"The command ran, but its output of over {MOST_OUTPUT:,} bytes could not be kept whole."
            return Output.of(why, "error")
        return Output.of("") if output == Output.of(_NO_OUTPUT) else output

    return Tool(shell.spec, call, returns=lambda: {"type": "string"})


def _lost_its_connection(argv: Sequence[str], code: int, output: str) -> bool:
    """Only the last line counts, since a test suite may print anything above its summary."""
    last = output.rstrip().rpartition("\n")[2][-500:]
    return bool(LOST_IN_WORDS.search(last)) or (code in _CURL_LOST and "curl" in argv[-1])


def _subjects(arguments: Arguments) -> Subjects:
    from treadle.tools.builtin.shell.bash import subjects_of

    return subjects_of(arguments["command"])


def _mentions(arguments: Arguments) -> list[str]:
    from treadle.tools.builtin.shell.mentions import mentions

    return mentions(arguments["command"])
