"""A sub-agent of Claude Code or a custom agent of GitHub Copilot, read as an agent file.

Their files look like ours. So a file is translated only if something in it is theirs, and if something
else in it is ours, a key or a tool that nobody knows is still an error.
"""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import get_args

from treadle.config import foreign_tools
from treadle.config.document import Document, name_of
from treadle.config.fields import AGENT_NAME
from treadle.config.foreign_tools import LeftOut
from treadle.config.keys import KEYS
from treadle.core.errors import ConfigError
from treadle.core.messages import Effort
from treadle.core.rules import Permissions
from treadle.core.setup import Limits
from treadle.util.paths import plugin_root
from treadle.util.text import is_near, listed

_CLAUDE_MODELS = {
    "haiku": "anthropic:claude-haiku-5-5",
    "sonnet": "anthropic:claude-sonnet-5-5",
    "opus": "anthropic:claude-opus-5-5",
    "fable": "anthropic:claude-fable-5-1",
}

_SHARED_KEYS = {"name", "description", "model", "tools", "skills", "agents"}
_THEIR_KEYS = {
    *("color", "disallowedtools", "permissionmode", "maxturns", "mcpservers", "initialprompt", "isolation"),
    *("mcp_servers", "argument_hint", "user_invocable", "disable_model_invocation", "handoffs"),
}
# These are theirs too, but could as well be a mistake in one of our files.
_PLAIN_KEYS = {"mode", "agent", "hidden", "target", "infer", "metadata", "hooks", "memory", "effort"}
_INNER_KEYS = (*Permissions.__struct_fields__, *Limits.__struct_fields__, "max_turns", "instructions")


def translated(source: Document, *, gets_tools: bool = False) -> Document:
    """`source` with our keys and names, and one warning of all that has no counterpart."""
    values = {key: value for key, value in source.values.items() if value is not None}
    models, tools = _model_names(values.get("model")), foreign_tools.entries(values.get("tools"))
    ours = bool(
        values.keys() & KEYS.keys() - _SHARED_KEYS
        or any(map(foreign_tools.is_ours, tools))
        or any(map(_is_our_model, models))
    )
    their_names = any(map(foreign_tools.is_claudes, tools)) or any(map(_is_alias, models))
    their_place = _is_copilots(source.path) or source.path.parent.parts[-2:] == (".claude", "agents")
    if not (their_names or (not ours and (their_place or values.keys() & _THEIR_KEYS))):
        return source
    result, left_out = replace(source, values=values, lines=dict(source.lines)), LeftOut()
    try:
        left_out += _translate_models(result, models, strict=ours)
        left_out += foreign_tools.translate(result, copilot=_is_copilots(source.path), strict=ours)
    except ConfigError as error:
        raise source.error((), error) from None
    left_out += _translate_neighbours(result)
    _translate_settings(result)
    for key in [key for key in values if key not in KEYS]:
        if key in _THEIR_KEYS | _PLAIN_KEYS or not (
            ours or is_near(key, (*KEYS, *_INNER_KEYS, *_THEIR_KEYS))
        ):
            left_out.append(("key", key.replace("_", "-")))
            del values[key]
    _translate_texts(result)
    notes = [f"Left out, with no counterpart here: {_in_words(left_out)}."] * bool(left_out)
    if "tools" in source.values:
        values.setdefault("tools", [])  # an empty key still says that it has none
    elif not (ours or gets_tools):
        notes.append(
            "It lists no tools, so it has none of Treadle's. Add 'tools' to it, pass --tools, "
            "or name it in a team as {path: …, tools: [files]}."
        )
    result.warnings = [*source.warnings, *([f"{source.path}: {' '.join(notes)}"] if notes else [])]
    return result


def _in_words(left_out: LeftOut) -> str:
    names: dict[str, list[str]] = {}
    for kind, name in left_out:
        names.setdefault(kind, []).append(name)
    return "; ".join(f"the {kind}{'s' * (len(each) > 1)} {', '.join(each)}" for kind, each in names.items())


def _is_copilots(path: Path) -> bool:
    by_name = path.name.lower().endswith((".agent.md", ".chatmode.md"))
    return by_name or path.parent.parts[-2:] == (".github", "agents")


def _model_names(value: object) -> list[str]:
    names = re.split("[|,]", value) if isinstance(value, str) else map(str, listed(value))
    return [name.strip(" '\"") for name in names if name.strip()]


def _is_alias(name: str) -> bool:
    return name.lower().removesuffix("[1m]") in ("inherit", *_CLAUDE_MODELS)


def _is_our_model(name: str) -> bool:
    return name == "local" or ":" in name or "${" in name


def _translate_models(source: Document, names: list[str], strict: bool) -> LeftOut:
    """Of a list, they use the first that is available. Fallbacks would each need a key, so one is kept."""
    if not names or any(map(_is_our_model, names)) or (strict and not all(map(_is_alias, names))):
        return []
    del source.values["model"]
    if model := next(filter(None, map(_model, names)), None):
        source.values["model"], source.prefers_model = model, True
    return [] if model else [("model", name) for name in names if name.lower() != "inherit"]


def _model(name: str) -> str | None:
    """From an alias, an id, or a name in a menu such as `Claude Sonnet 4.6 (copilot)`."""
    plain = "-".join(re.split(r"[(\[]", name.lower())[0].split())
    if plain.startswith(("gpt-", "gemini-")):
        return f"{'openai' if plain.startswith('gpt') else 'gemini'}:{plain}"
    family = next((each for each in _CLAUDE_MODELS if each in plain.split("-")), None)
    plain = plain.replace(".", "-")
    if re.fullmatch(r"claude-[a-z]+-(4-[6-9]|[5-9](-\d)?)|claude-haiku-4-5", plain):
        return f"anthropic:{plain}"
    return _CLAUDE_MODELS[family] if family else None  # earlier versions are retired


def _translate_neighbours(source: Document) -> LeftOut:
    """They list skills and agents by name, where we give a path."""
    folder, left_out = source.path.parent, []
    places = {"skills": ["{}", "../skills/{}"], "agents": ["{}", "{}.agent.md", "{}.md"]}
    for key, patterns in places.items():
        found = []
        for name in map(str, foreign_tools.entries(source.values.pop(key, None))):
            paths = [each.format(name) for each in patterns if os.path.exists(folder / each.format(name))]
            if paths or re.search(r"[/$]|\.md$", name):
                found.append(paths[0] if paths else name)
            else:
                left_out.append((key[:-1], name))
        source.values |= {key: found} if found else {}
    return left_out


def _translate_settings(source: Document) -> None:
    values = source.values
    if "maxturns" in values and isinstance(limits := values.get("limits", {}), dict):
        values["limits"] = {"turns": values.pop("maxturns")} | limits
        source.lines.setdefault(("limits",), source.lines[("maxturns",)])
    if values.get("effort") in get_args(Effort) and isinstance(settings := values.get("settings", {}), dict):
        values["settings"] = {"effort": values.pop("effort")} | settings


def _translate_texts(source: Document) -> None:
    values = source.values
    if "name" in values and not re.fullmatch(AGENT_NAME, str(values["name"])):  # as in `C++ Expert`
        values["name"] = name_of(re.sub(r"\.(agent|chatmode)$", "", source.path.stem))
    if isinstance(values.get("description"), str):  # it has no variables there
        values["description"] = re.sub(r"\$\{[A-Za-z_]\w*(:-[^{}]*)?\}", r"$\g<0>", values["description"])
    source.body = source.body.replace("${CLAUDE_PLUGIN_ROOT}", str(plugin_root(source.path.parent.parent)))
