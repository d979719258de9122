"""Fills in a server's `${…}` when it is opened, and finds the secrets among its settings."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from treadle.core.credentials import secrets_of
from treadle.core.errors import ConfigError
from treadle.core.secrets import SHORTEST
from treadle.tools.mcp.config import Input, Server, read

_VARIABLE = re.compile(r"\$\{(?:(env|input):([\w.-]+)|([A-Za-z_]\w*|/))(?::-([^{}]*))?\}")
_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?([\w.-]+)[ \t]*=[ \t]*(?:"((?:[^"\\]|\\.)*+)"|'([^']*+)'|(.*))""",
    re.MULTILINE,
)


class _Expander:
    def __init__(self, server: Server, workspace: Path) -> None:
        self.server = server
        self.folder = server.folder or workspace
        self.faults: list[str] = []  # the server cannot start
        self.warnings: list[str] = []
        self.secrets: list[str] = []

    def expanded(self) -> Server:
        server = self.server
        return replace(
            server,
            command=os.path.expanduser(self.text(server.command)),
            args=tuple(map(self.text, server.args)),
            env=self.env_file() | self.table(server.env),
            cwd=str(self.path(server.cwd)),
            url=self.text(server.url).strip(),
            headers={name: value.strip() for name, value in self.table(server.headers).items()},
            oauth=self.table(server.oauth),
        )

    def text(self, text: str) -> str:
        return _VARIABLE.sub(self.value, text)

    def table(self, table: dict[str, str]) -> dict[str, str]:
        return {name: self.text(value) for name, value in table.items()}

    def path(self, text: str) -> Path:
        return self.folder / os.path.expanduser(self.text(text))

    def value(self, match: re.Match[str]) -> str:
        kind, name, default = match[1], match[2] or match[3], match[4]
        if not kind and (known := self.editor_value(name)):
            return known
        declared = Input()
        if kind == "input":  # nobody may be there to prompt, so it comes from the environment
            declared = self.server.inputs.get(name, declared)
            name = re.sub(r"\W", "_", name).upper()
        default = declared.default if default is None else default
        value = os.environ.get(name)
        if not value and default is not None:
            value = default
        if value is None:
            # Editors read an unset ${env:X} as empty, and their files rely on it.
            problems = self.warnings if kind == "env" else self.faults
            problems.append(f"uses {match[0]}, which is not set. Set the environment variable {name}.")
        else:
            self.secrets += [value] if declared.password else secrets_of(name, value)
        return value or ""

    def editor_value(self, name: str) -> str | None:
        return {
            "workspaceFolder": str(self.folder),
            "workspaceRoot": str(self.folder),
            "workspaceFolderBasename": self.folder.name,
            "userHome": os.path.expanduser("~"),
            "pathSeparator": os.sep,
            "/": os.sep,
        }.get(name)

    def env_file(self) -> dict[str, str]:
        if not self.server.env_file:
            return {}
        try:
            text = read(self.path(self.server.env_file), "its envFile")
        except ConfigError as error:
            self.faults.append(f"needs {error}")
            return {}
        return {
            name: re.sub(r'\\([n"\\])', lambda escape: escape[1].replace("n", "\n"), double)
            or single
            or re.split(r"(?:^|\s)#", bare)[0].strip()
            for name, double, single, bare in _ASSIGNMENT.findall(text)
        }


def expand(server: Server, workspace: Path, warn: Callable[[str], None]) -> Server:
    expander = _Expander(server, workspace)
    expanded = expander.expanded()
    for fault in [*expander.faults, *_faults(expanded)]:
        raise ConfigError(f"{server.where}: MCP server '{server.name}' {fault}")
    for warning in expander.warnings:
        warn(f"{server.where}: MCP server '{server.name}' {warning}")
    return expanded


def _faults(server: Server) -> Iterator[str]:
    """These never quote a value, which may be a secret."""
    if server.transport != "stdio" and not re.match(r"https?://[^/\s]\S*$", server.url, re.IGNORECASE):
        yield "needs a 'url' that starts with http:// or https:// and has no spaces."
    for name, value in server.headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or not re.fullmatch(r"[\t -~]*", value):
            yield f"has a character in the header {name!r} that HTTP does not allow. Use one line of ASCII."


def secrets(servers: Iterable[Server], workspace: Path) -> tuple[str, ...]:
    """Whatever can be known now: an unset variable is no fault here."""
    found: list[str] = []
    for server in servers:
        expander = _Expander(server, workspace)
        found += [*_secrets_in(expander.expanded()), *expander.secrets]
    return tuple(dict.fromkeys(value for value in found if len(value) >= SHORTEST))


def _secrets_in(server: Server) -> Iterator[str]:
    named = [*server.env.items(), *server.headers.items(), *server.oauth.items()]
    for before, arg in zip(("", *server.args), server.args, strict=False):
        if pair := re.match(r"([\w-]+)=(.+)", arg, re.DOTALL):  # its value goes on to the argument's end
            named.append((pair[1], pair[2]))
        is_value = before.startswith("-") and "=" not in before and not arg.startswith("-")
        named.append((before if is_value else "", arg))
    for name, value in (*named, ("url", server.url), ("command", server.command)):
        yield from secrets_of(name, value)
