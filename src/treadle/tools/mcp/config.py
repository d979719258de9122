"""Reads other MCP clients' config files as they are, and fills in a server's variables when it is opened."""

import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from treadle.core.credentials import secrets_of
from treadle.core.errors import ConfigError
from treadle.core.secrets import SHORTEST
from treadle.tools.mcp.types import Input, ServerConfig, Source, Transport
from treadle.tools.results import clean
from treadle.util import jsonc
from treadle.util.interpolation import Reference, from_environment, interpolate
from treadle.util.paths import plugin_root
from treadle.util.text import decode, suggest

Keys = tuple[str, ...]
_Locate = Callable[[Keys], str]

_SECTIONS: tuple[Keys, ...] = (("mcpServers",), ("servers",), ("mcp", "servers"), ("mcp.servers",))
_URL_KEYS = ("url", "serverUrl", "httpUrl")
_TRANSPORTS: dict[str, Transport] = {
    "stdio": "stdio",
    "http": "http",
    "streamablehttp": "http",
    "sse": "sse",
}
_OAUTH_KEYS = (
    "client_id",
    "client_secret",
    "private_key",
    "issuer",
    "scopes",
    "grant",
    "callback_port",
    "client_metadata_url",
)
_EXAMPLE = '{"mcpServers": {"NAME": {"command": "…", "args": []}}}'


def load(sources: Iterable[Source], base: Path | None, skipped: list[str]) -> tuple[ServerConfig, ...]:
    """Adds to `skipped` a warning for each server that is left out."""
    servers: dict[str, ServerConfig] = {}
    for server in (server for source in sources for server in _load(source, base, skipped)):
        if (first := servers.setdefault(server.name, server)) is not server:
            raise ConfigError(
                f"{server.where}: {first.where} has a server named '{server.name}' too. Rename one."
            )
    return tuple(servers.values())


def _load(source: Source, base: Path | None, skipped: list[str]) -> list[ServerConfig]:
    if isinstance(source, Mapping):
        return _servers(source, lambda keys: "mcp", None, base and base.absolute(), skipped)
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"mcp: give the path of a config file, or a mapping like {_EXAMPLE}.")
    path = ((base or Path()) / os.path.expanduser(source)).absolute()
    text = jsonc.plain(_read(path, "the MCP config"))
    data = jsonc.parse(text, path, '{"mcpServers": {…}}')
    return _servers(data, lambda keys: f"{path}:{jsonc.line_of(text, keys)}", path, _project(path), skipped)


def _read(path: Path, what: str) -> str:
    try:
        return decode(path.read_bytes(), path)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"{path}: cannot read {what} ({reason}). Check the path.") from None


def _project(path: Path) -> Path | None:
    """An editor keeps a project's file one folder down. Its user-wide file belongs to no project."""
    if path.parent.name == "User" or path.name == ".claude.json":
        return None
    if path.parent.name in (".vscode", ".cursor", ".claude-plugin"):
        return None if path.parent.parent == Path.home() else path.parent.parent
    return path.parent


def _servers(
    data: Any, locate: _Locate, file: Path | None, folder: Path | None, skipped: list[str]
) -> list[ServerConfig]:
    if not isinstance(data, Mapping):
        raise ConfigError(f"{locate(())}: an MCP config is an object, like {_EXAMPLE}.")
    entries = {
        entry.name: entry
        for keys in _sections(data, locate)
        for entry in _entries(_lookup(data, keys), keys, locate)
    }
    declared = _lookup(data, ("inputs",)) or _lookup(data, ("mcp", "inputs"))
    inputs = {
        str(item["id"]): Input(_scalar(item.get("default")), item.get("password") is True)
        for item in (declared if isinstance(declared, list) else ())
        if isinstance(item, Mapping) and "id" in item
    }
    servers, errors = [], []
    for entry in (each for each in entries.values() if each.enabled):
        try:
            transport = entry.transport()
        except ConfigError as error:
            skipped.append(f"{error} It is left out.")
            errors += [] if entry.is_blank else [error]
        else:
            servers.append(entry.server(transport, file, folder, inputs))
    if errors and not (servers and file):  # a file is shared with other clients, and they may know more
        raise errors[0]
    return servers


def _sections(data: Mapping[str, Any], locate: _Locate) -> list[Keys]:
    """Where servers are listed. Of two with one name, the later wins."""
    here = ("projects", Path.cwd().as_posix(), "mcpServers")  # where `claude mcp add` writes
    usual = [keys for keys in _SECTIONS if _lookup(data, keys) is not None][:1]
    if found := usual + [here] * (_lookup(data, here) is not None):
        return found
    if not data or any(map(_is_server, data.values())):
        return [()]
    near = next((key for key in data if suggest(str(key), ["mcpServers"])), None)
    if near is None and all(isinstance(entry, Mapping) for entry in data.values()):
        return [()]  # each entry's own error says more
    hint = f" Write 'mcpServers' in place of '{near}'." if near else ""
    raise ConfigError(f"{locate((str(near),))}: no servers are listed here.{hint} The form is {_EXAMPLE}.")


def _is_server(entry: Any) -> bool:
    return isinstance(entry, Mapping) and any(key in entry for key in ("command", *_URL_KEYS))


def _entries(section: Any, keys: Keys, locate: _Locate) -> Iterator["_Entry"]:
    if isinstance(section, Mapping):
        for name in getattr(section, "repeated", ()):
            raise ConfigError(f"{locate((*keys, name, name))}: two servers are named '{name}'. Rename one.")
        for name, fields in section.items():
            yield _Entry(str(name), fields, (*keys, str(name)), locate)
    elif isinstance(section, list):  # tiny-agents: no names, and in older files a "config" level
        taken: set[str] = set()
        for number, fields in enumerate(section, 1):
            if isinstance(_lookup(fields, ("config",)), Mapping):
                headers = _lookup(fields, ("config", "options", "requestInit", "headers"))
                fields = {"headers": headers, **fields, **fields["config"]}
            name = _guess_name(fields)
            name = f"{name}{number}" if name in taken else name
            taken.add(name)
            yield _Entry(name, fields, keys, locate)
    else:
        raise ConfigError(f"{locate(keys)}: '{keys[-1]}' must be an object, like {_EXAMPLE}.")


def _guess_name(fields: Any) -> str:
    """From the package or host: `npx @playwright/mcp@latest` is "playwright"."""
    if not isinstance(fields, Mapping):
        return "server"
    if name := _scalar(fields.get("name")):
        return name
    if host := re.search(r"//(?:[^/@]*@)?([^/:?]*)", str(fields.get("url"))):
        text = host[1].rpartition(".")[0] or host[1]
    else:
        args = fields["args"] if isinstance(fields.get("args"), list) else []
        program = str(next((a for a in args if str(a)[:1] != "-" and a != "run"), fields.get("command", "")))
        text = program if program.startswith("@") else Path(program).stem
    filler = ("mcp", "server", "modelcontextprotocol", "latest", "www", "api")
    return "_".join(w for w in re.findall(r"[A-Za-z][A-Za-z0-9]*", text) if w not in filler) or "server"


def _lookup(data: Any, keys: Keys) -> Any:
    for key in keys:
        data = data.get(key) if isinstance(data, Mapping) else None
    return data


def _scalar(value: Any) -> str | None:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, str | int | float | os.PathLike) else None


def _normalised(word: object) -> str:
    return re.sub(r"[-_\s]", "", str(word).lower())


class _Entry:
    """One server's settings. Keys that only another client knows are ignored."""

    def __init__(self, name: str, fields: Any, keys: Keys, locate: _Locate) -> None:
        self.name, self.keys, self.locate = name, keys, locate
        if not isinstance(fields, Mapping):
            raise self.error("", 'must be an object with a "command" or a "url".')
        self.fields: Mapping[str, Any] = fields
        self.enabled = fields.get("disabled") is not True and fields.get("enabled") is not False

    @property
    def is_blank(self) -> bool:
        """Plugins list servers whose address is for the user to fill in."""
        given = [self.fields[key] for key in ("command", *_URL_KEYS) if key in self.fields]
        return bool(given) and not any(str(each or "").strip() for each in given)

    def error(self, key: str, problem: str) -> ConfigError:
        return ConfigError(f"{self.locate((*self.keys, key))}: MCP server '{self.name}' {problem}")

    def server(
        self, transport: Transport, file: Path | None, folder: Path | None, inputs: dict[str, Input]
    ) -> ServerConfig:
        oauth = {_normalised(key): value for key, value in self.oauth().items()}
        return ServerConfig(
            name=self.name,
            file=file,
            where=self.locate(self.keys),
            folder=folder,
            inputs=inputs,
            transport=transport,
            command=self.text("command"),
            args=self.texts("args") or (),
            env=self.table("env"),
            env_file=self.text("envFile"),
            cwd=self.text("cwd"),
            url=self.url,
            headers=self.table("headers"),
            oauth={key: oauth[_normalised(key)] for key in _OAUTH_KEYS if _normalised(key) in oauth},
            allowed_tools=self.texts("allowed_tools"),
            start_time=self.seconds("startup_timeout_sec", 60),
        )

    @property
    def url(self) -> str:
        return next(filter(None, map(self.text, _URL_KEYS)), "")

    def transport(self) -> Transport:
        url = self.url
        named = self.text("type") or _scalar(self.fields.get("transport")) or self.text("transportType")
        if _normalised(named) in ("local", "remote"):  # Copilot's words, which the other keys make exact
            named = ""
        if named and _normalised(named) not in _TRANSPORTS:
            raise self.error("type", f"has the type '{named}'. Use stdio, http or sse.")
        guess: Transport = "stdio" if self.text("command") or not url else "http"
        transport = _TRANSPORTS[_normalised(named)] if named else guess
        if self.is_blank or not (self.text("command") if transport == "stdio" else url):
            wanted = (
                ["command"] if transport == "stdio" and named else ["url"] if named else ["command", "url"]
            )
            near = next((key for key in self.fields if key not in wanted and suggest(str(key), wanted)), "")
            hint = f" It has '{near}'.{suggest(near, wanted)}" if near else ""
            raise self.error(near, f"needs a {' or a '.join(map(repr, wanted))}.{hint}")
        return transport

    def text(self, key: str) -> str:
        value = self.fields.get(key)
        if value is not None and _scalar(value) is None:
            fix = ' Put its arguments in "args".' if key == "command" else ""
            raise self.error(key, f"needs a string for '{key}'.{fix}")
        if (text := _scalar(value) or "") != clean(text):
            raise self.error(key, f"has a NUL or half of a character in '{key}'. Take it out.")
        return text

    def texts(self, key: str) -> tuple[str, ...] | None:
        values = self.fields.get(key)
        if values is None:
            return None
        if not isinstance(values, list | tuple) or None in map(_scalar, values):
            raise self.error(key, f"""needs a list of strings for '{key}', like ["a", "b"].""")
        return tuple(_scalar(value) or "" for value in values)

    def table(self, key: str) -> dict[str, str]:
        table = self.fields.get(key) or {}
        if not isinstance(table, Mapping) or any(
            v is not None and _scalar(v) is None for v in table.values()
        ):
            raise self.error(key, f"""needs an object of strings for '{key}', like {{"NAME": "value"}}.""")
        return {str(name): _scalar(value) or "" for name, value in table.items() if value is not None}

    def seconds(self, key: str, default: float) -> float:
        value = self.fields.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e9:
            raise self.error(key, f"needs a number of seconds above 0 for '{key}'.")
        return value

    def oauth(self) -> dict[str, str]:
        table = self.fields.get("oauth") or self.fields.get("auth")  # Claude's key, then Cursor's
        return {
            key: " ".join(map(str, value)) if isinstance(value, list | tuple) else _scalar(value) or ""
            for key, value in (table.items() if isinstance(table, Mapping) else ())
        }


class _Expander:
    """Fills in a server's variables, and collects the problems and secrets that it meets."""

    def __init__(self, server: ServerConfig, workspace: Path) -> None:
        self.server = server
        self.workspace, self.folder = workspace, server.folder or workspace
        self.errors: list[str] = []  # the server cannot start
        self.warnings: list[str] = []
        self.secrets: list[str] = []

    def expanded(self) -> ServerConfig:
        server = self.server
        env_file = server.env_file and str(self.path(server.env_file))
        return replace(
            server,
            command=os.path.expanduser(self.text(server.command)),
            args=tuple(map(self.text, server.args)),
            env=(self.read_env(Path(env_file)) if env_file else {}) | self.table(server.env),
            env_file=env_file,
            cwd=str(self.path(server.cwd)),
            url=self.text(server.url).strip(),
            headers={name: value.strip() for name, value in self.table(server.headers).items()},
            oauth=self.table(server.oauth),
        )

    def text(self, text: str) -> str:
        if self.server.literal:
            return text
        # Other clients have no escape, so a `$` before a variable stays.
        return interpolate(text, lambda reference: reference.escape + self.value(reference))

    def table(self, table: dict[str, str]) -> dict[str, str]:
        return {name: self.text(value) for name, value in table.items()}

    def path(self, text: str) -> Path:
        return self.folder / os.path.expanduser(self.text(text))

    def value(self, reference: Reference) -> str:
        name, default = reference.name, reference.default
        if not reference.scope and (known := self.editor_value(name)):
            return known
        declared = Input()
        if reference.scope == "input":  # nobody may be there to prompt, so it comes from the environment
            declared = self.server.inputs.get(name, declared)
            name = re.sub(r"\W", "_", name).upper()
        value = from_environment(name, declared.default if default is None else default)
        if value is None:
            # Editors read an unset ${env:X} as empty, and their files rely on it.
            problems = self.warnings if reference.scope == "env" else self.errors
            problems.append(f"uses {reference.text}, which is not set. Set the environment variable {name}.")
        else:
            self.secrets += [value] if declared.password else secrets_of(name, value)
        return value or ""

    def editor_value(self, name: str) -> str | None:
        if name == "CLAUDE_PLUGIN_ROOT":
            return os.environ.get(name) or str(plugin_root(self.folder))
        return {
            "CLAUDE_PROJECT_DIR": os.environ.get(name) or str(self.workspace),
            "workspaceFolder": str(self.folder),
            "workspaceRoot": str(self.folder),
            "workspaceFolderBasename": self.folder.name,
            "userHome": os.path.expanduser("~"),
            "pathSeparator": os.sep,
            "/": os.sep,
        }.get(name)

    def read_env(self, path: Path) -> dict[str, str]:
        from dotenv.parser import parse_stream  # `dotenv_values` would print a bad line's warning itself

        try:
            lines = list(parse_stream(io.StringIO(_read(path, "its envFile"))))
        except ConfigError as error:
            self.errors.append(f"needs {error}")
            return {}
        if bad := next((line.original for line in lines if line.error), None):
            blank_lines = bad.string.removesuffix(bad.string.lstrip()).count("\n")  # it starts with these
            self.warnings.append(
                f"skips what is not NAME=value in its envFile, first at {path}:{bad.line + blank_lines}. "
                "Check the quotes."
            )
        return {line.key: line.value for line in lines if line.key and line.value is not None}


def expand(server: ServerConfig, workspace: Path, warn: Callable[[str], None]) -> ServerConfig:
    expander = _Expander(server, workspace)
    expanded = expander.expanded()
    for problem in [*expander.errors, *_problems(expanded)]:
        raise ConfigError(f"{server.where}: MCP server '{server.name}' {problem}")
    for warning in expander.warnings:
        warn(f"{server.where}: MCP server '{server.name}' {warning}")
    return expanded


def usable(
    servers: Iterable[ServerConfig], workspace: Path, warn: Callable[[str], None]
) -> Iterator[ServerConfig]:
    """Each one expanded, but for those whose address comes to nothing, as `${URL:-}` may."""
    for server in servers:
        if server.literal:
            warn(
                f"{server.where}: MCP server '{server.name}' came from prepare, so its ${{…}} is taken as "
                "plain text. If it was meant as a variable, read os.environ in prepare."
            )
        expander = _Expander(server, workspace)
        address = expander.text(server.command if server.transport == "stdio" else server.url)
        if address.strip() or expander.errors:
            yield expand(server, workspace, warn)
        else:
            warn(f"{server.where}: MCP server '{server.name}' has an empty address. It is left out.")


def _problems(server: ServerConfig) -> Iterator[str]:
    """These never quote a value, which may be a secret."""
    if server.transport != "stdio" and not re.match(r"https?://[^/\s]\S*$", server.url, re.IGNORECASE):
        yield "needs a 'url' that starts with http:// or https:// and has no spaces."
    for name, value in server.headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or not re.fullmatch(r"[\t -~]*", value):
            yield f"has a character in the header {name!r} that HTTP does not allow. Use one line of ASCII."


def secrets(servers: Iterable[ServerConfig], workspace: Path) -> tuple[str, ...]:
    """Whatever can be known now: an unset variable is not an error here."""
    found: list[str] = []
    for server in servers:
        expander = _Expander(server, workspace)
        found += [*_secrets_in(expander.expanded()), *expander.secrets]
    return tuple(dict.fromkeys(value for value in found if len(value) >= SHORTEST))


def _secrets_in(server: ServerConfig) -> Iterator[str]:
    named = [*server.env.items(), *server.headers.items(), *server.oauth.items()]
    for before, arg in zip(("", *server.args), server.args, strict=False):
        if pair := re.match(r"([\w-]+)=(.+)", arg, re.DOTALL):  # its value goes on to the argument's end
            named.append((pair[1], pair[2]))
        is_value = before.startswith("-") and "=" not in before and not arg.startswith("-")
        named.append((before if is_value else "", arg))
    for name, value in (*named, ("url", server.url), ("command", server.command)):
        yield from secrets_of(name, value)
