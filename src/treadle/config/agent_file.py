"""Agent files: Markdown with YAML front matter. A file is an `Agent` written down, key for field."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from msgspec.structs import asdict, replace

from treadle.config import document, foreign, tiny_agents
from treadle.config import fields as checked
from treadle.config.document import Document
from treadle.config.keys import KEYS, LoadContext
from treadle.config.yaml_values import DEEPEST
from treadle.core.errors import ConfigError
from treadle.core.messages import Settings
from treadle.core.rules import Permissions
from treadle.core.setup import AgentSource, Limits
from treadle.models.factory import connect, same_provider
from treadle.models.providers import is_loopback
from treadle.util.text import suggest

A = TypeVar("A")


def load(origin: AgentSource, build: Callable[..., A], *, lenient: bool = False) -> A:
    """`build` makes an agent of its fields."""
    return _Loader(build, lenient).agent(Path(origin.file) if origin.file else None, origin.options, origin)


def stated(file: str | None) -> dict[str, Any]:
    """What a file says, unchecked. Nothing that it names is loaded, and its faults are left to `load`."""
    try:
        values = _read(Path(file)).values if file else {}
    except ConfigError:
        return {}
    return {key: document.expand(value, lenient=True) for key, value in values.items() if value is not None}


class _Loader(Generic[A]):
    def __init__(self, build: Callable[..., A], lenient: bool) -> None:
        self.build, self.lenient = build, lenient
        self.loading: list[Path] = []
        self.addressed = False  # whether an agent that is being loaded has a `base_url`
        self.loaded: dict[tuple[object, ...], A] = {}  # a file that is named twice, alike, is one agent

    def member(self, path: Path, options: dict[str, Any], tools: Sequence[Any]) -> A:
        real = Path(os.path.realpath(path))
        if real in self.loading:
            chain = " → ".join(each.name for each in (*self.loading, real))
            raise ConfigError(f"An agent cannot contain itself: {chain}.")
        if len(self.loading) > DEEPEST:
            raise ConfigError(f"Agent files may be nested at most {DEEPEST} deep.")
        if (key := (real, repr(tools or ()))) not in self.loaded:
            self.loaded[key] = self.agent(path, options, None, tools)
        return self.loaded[key]

    def agent(
        self,
        path: Path | None,
        options: dict[str, Any],
        origin: AgentSource | None,
        tools: Sequence[Any] = (),
    ) -> A:
        """`tools` are for a file that has no such key."""
        if path is None:
            return self.build(**self.overridden({}, options), _origin=origin)
        source = _read(path, gets_tools=bool(tools or options.get("tools")))
        if self.loading and source.prefers_model:
            self.inherit_unless_usable(source)
        addressed = self.addressed
        self.addressed |= bool(options.get("base_url") or source.values.get("base_url"))
        self.loading.append(source.path.resolve())
        fields = self.overridden(self.fields(source, options), options)
        if tools and "tools" not in source.values:
            fields["tools"] = list(tools)
        self.loading.pop()
        self.addressed = addressed
        fields["_files"] += map(Path.absolute, _files(path, source.path))
        try:
            return self.build(**fields, _origin=origin)
        except ConfigError as error:
            about = (key for key in source.values if re.search(rf"\b{re.escape(key)}\b", str(error)))
            raise source.error(tuple(about)[:1], error) from None

    def inherit_unless_usable(self, source: Document) -> None:
        """`model: sonnet` must not stop a team that has no such key, or send it past its own server."""
        with suppress(ConfigError):
            if not self.addressed and connect([source.values["model"]]):
                return
        why = "its parent has a base_url" if self.addressed else "there is no key for that"
        note = f"It uses its parent's model in place of {source.values.pop('model')}, since {why}."
        source.warnings = [" ".join([*(source.warnings or [f"{source.path}:"]), note])]

    def fields(self, source: Document, options: dict[str, Any]) -> dict[str, Any]:
        # A flow takes no turns, so an option that limits them is meant for its agents.
        in_flow = "turns" in options.get("limits", ()) and not source.values.get("agents")
        passed_on = {"limits": {"turns": options["limits"]["turns"]}} if in_flow else {}
        context = LoadContext(source.path.parent, lambda path, tools: self.member(path, passed_on, tools))
        fields: dict[str, Any] = {"name": document.name_of(source.path.stem), "instructions": source.body}
        for key, value in source.values.items():
            try:
                if key not in KEYS:
                    raise ConfigError(_unknown(key))
                if value is None or (key in options and key != "limits"):
                    continue
                if not (key == "mcp" and isinstance(value, dict)):  # servers fill in theirs as they start
                    value = document.expand(value, lenient=self.lenient)
                if value != "":
                    fields[key] = KEYS[key](value, context)
            except ConfigError as error:
                raise source.error((key,), error) from None
        if "model" in options and not is_loopback(fields.get("base_url", "")):
            written = document.expand(source.values.get("model"), lenient=True)
            if not same_provider(written, options["model"]):  # its key must not go to the file's host
                fields.pop("base_url", None)
                if "settings" in fields:  # nor the file's headers to its host
                    fields["settings"] = replace(fields["settings"], headers={})
        return fields | {"_files": context.files, "_warnings": source.warnings}

    def overridden(self, fields: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
        """`allow` adds to the file's rules and `limits` to its limits. The others take the file's place."""
        context = LoadContext(Path(), lambda path, tools: self.member(path, {}, tools))
        for key, value in options.items():
            if key == "allow":
                rules = fields.get("permissions", Permissions())
                fields["permissions"] = checked.permissions(replace(rules, allow=(*rules.allow, *value)))
            elif key == "limits":
                fields["limits"] = checked.limits(asdict(fields.get("limits", Limits())) | value)
            else:
                fields[key] = KEYS[key](value, context)
        return fields | {"_files": [*fields.get("_files", ()), *context.files]}


def _read(path: Path, *, gets_tools: bool = False) -> Document:
    if os.path.isdir(path):
        path = next((path / name for name in document.IN_A_FOLDER if (path / name).exists()), path)
    if path.suffix.lower() == ".json":
        return tiny_agents.read(path)
    return foreign.translated(document.read(path), gets_tools=gets_tools)


def _files(named: Path, read: Path) -> list[Path]:
    """The file that was read, and those that would be read with it or in its place."""
    files = [read, named / "agent.md"] if named.is_dir() else [read]
    return files + tiny_agents.prompts(read) if read.suffix.lower() == ".json" else files


def _unknown(key: str) -> str:
    if key == "instructions":
        return "'instructions' is not a key. They are the text below the front matter."
    if key in Settings.__struct_fields__:
        other = " for each reply, or limits: {tokens: …} for the run" if key == "max_tokens" else ""
        return f"Unknown key '{key}'. Did you mean settings: {{{key}: …}}{other}?"
    for outer, inner in (("permissions", Permissions), ("limits", Limits)):
        if (name := key.removeprefix("max_")) in inner.__struct_fields__:
            return f"Unknown key '{key}'. Did you mean {outer}: {{{name}: …}}?"
    return f"Unknown key '{key}'.{suggest(key, KEYS) or ' The keys are ' + ', '.join(KEYS) + '.'}"
