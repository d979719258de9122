"""Permission rules: `TOOL`, `TOOL(pattern)` or `TOOL(parameter=pattern, …)`, where `*` matches any text."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal

import msgspec

from treadle.core.errors import ConfigError
from treadle.core.messages import ToolSpec
from treadle.core.ports.tool import Arguments, Subjects
from treadle.core.record import Record

Verdict = Literal["allow", "ask", "deny"]
Ruling = tuple[Verdict, str]  # and what is behind it

_RULE = re.compile(r"([^\s(),]+)\s*(?:\((.+)\))?", re.DOTALL)


class Permissions(Record, frozen=True, forbid_unknown_fields=True):
    """`deny` beats `ask`, and `ask` beats `allow`."""

    allow: Sequence[str] = ()
    ask: Sequence[str] = ()
    deny: Sequence[str] = ()

    def __post_init__(self) -> None:
        for verdict in ("allow", "ask", "deny"):
            rules = getattr(self, verdict)
            rules = (rules,) if isinstance(rules, str) else tuple(rules)
            for rule in rules:
                parse(rule)
            msgspec.structs.force_setattr(self, verdict, rules)


@lru_cache(maxsize=4096)
def parse(rule: str) -> tuple[str, str | None]:
    """The pattern for the tool's name, and the one for its arguments."""
    found = _RULE.fullmatch(rule.strip()) if isinstance(rule, str) else None
    if found is None or (found[2] is not None and not found[2].strip()):
        raise ConfigError(
            f"{rule!r} is not a rule. Write a tool's name, or a name and a pattern: shell(git *)."
        )
    if _runs_together(found[2] or ""):
        raise ConfigError(f"{rule!r} is several rules in one. Give each on its own, as items of a list.")
    return found[1].lower(), found[2] and found[2].strip()


def _runs_together(pattern: str) -> bool:
    """Read as one rule, `shell(rm *), shell(sudo *)` would match neither command."""
    depth = 0
    for found in re.finditer(r"\(|\)([,; ][\w*, -]{1,200}\()?", pattern):
        if found[1] and depth == 0:
            return True
        depth += 1 if found[0] == "(" else 0 if found[1] else -1
    return False


def names(rule: str, spec: ToolSpec) -> bool:
    """Whether the rule is about this tool."""
    name = parse(rule)[0]
    return matches(name, spec.name.lower()) or (
        bool(spec.full_name) and matches(name, spec.full_name.lower())
    )


def judge(
    rules: Permissions, spec: ToolSpec, arguments: Arguments, subjects: Subjects | None
) -> Ruling | None:
    """The strictest rule that applies to this call, if any does."""
    unclear: Ruling | None = None
    strict: tuple[tuple[Verdict, Sequence[str]], ...] = (("deny", rules.deny), ("ask", rules.ask))
    for verdict, listed in strict:
        for rule in listed:
            if not names(rule, spec):
                continue
            pattern = parse(rule)[1]
            if pattern is None or _touches(_conditions(pattern, spec), arguments, spec, subjects):
                return verdict, f"the rule {verdict}: {rule}"
            if subjects is not None and subjects.unclear:
                unclear = "ask", f"the rule {verdict}: {rule}, as the call could not be fully read"
    if unclear is not None:
        return unclear
    allowing = _covering([rule for rule in rules.allow if names(rule, spec)], spec, arguments, subjects)
    return ("allow", f"the rule allow: {', '.join(allowing)}") if allowing else None


def matches(pattern: str, text: str) -> bool:
    """Glob matching with `*` alone, in linear time. `git *` also matches plain `git`."""
    first, *rest = pattern.split("*")
    if not rest:
        return text == pattern
    if pattern.endswith(" *") and text == pattern[:-2]:
        return True
    *middle, last = rest
    if not text.startswith(first):
        return False
    position = len(first)
    for piece in middle:
        position = text.find(piece, position)
        if position < 0:
            return False
        position += len(piece)
    return len(text) - position >= len(last) and text.endswith(last)


Conditions = dict[str | None, str]  # a pattern for each named parameter, or under None for the main one


def _conditions(pattern: str, spec: ToolSpec) -> Conditions:
    parameters = spec.parameters.get("properties", {})
    conditions: Conditions = {}
    key: str | None = None
    for piece in pattern.split(","):
        name, equals, value = piece.partition("=")
        if equals and name.strip() in parameters:
            key = name.strip()
            conditions[key] = value.strip()
        else:
            conditions[key] = f"{conditions[key]},{piece}" if key in conditions else piece
    return conditions


def _touches(conditions: Conditions, arguments: Arguments, spec: ToolSpec, subjects: Subjects | None) -> bool:
    """For `deny` and `ask`, one value is enough, in any case of letters."""
    for key, pattern in conditions.items():
        patterns = [pattern]
        if subjects is not None and key in (None, _main(spec)):
            texts = [*subjects.parts, *subjects.aliases]
            patterns += subjects.readings(pattern) if subjects.readings else ()
        else:
            keys = [key] if key else [*arguments, *spec.parameters.get("properties", {})]
            texts = [text for each in keys for text in _texts(_value(each, arguments, spec))]
        if not any(matches(each.lower(), text.lower()) for each in patterns for text in texts):
            return False
    return True


def _covering(rules: list[str], spec: ToolSpec, arguments: Arguments, subjects: Subjects | None) -> list[str]:
    """For `allow`, every part of the main argument needs a rule. Returns those used, or none."""
    if whole := [rule for rule in rules if parse(rule)[1] is None]:
        return whole[:1]
    if not rules or (subjects is not None and subjects.unclear):
        return []
    main = _main(spec)
    parts = subjects.parts if subjects is not None else list(_texts(_value(main, arguments, spec)))

    def covers(rule: str, part: str) -> bool:
        for key, pattern in _conditions(parse(rule)[1] or "", spec).items():
            texts = [part] if key in (None, main) else list(_texts(_value(key, arguments, spec)))
            if not texts or not all(matches(pattern, text) for text in texts):
                return False
        return True

    used = [next((rule for rule in rules if covers(rule, part)), "") for part in parts]
    return list(dict.fromkeys(used)) if all(used) else []


def _main(spec: ToolSpec) -> str | None:
    return next(iter(spec.parameters.get("properties", {})), None)


def _value(key: str | None, arguments: Arguments, spec: ToolSpec) -> Any:
    if key in arguments:
        return arguments[key]
    schema = spec.parameters.get("properties", {}).get(key)
    return schema.get("default") if isinstance(schema, dict) else None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, float) and value.is_integer():
        yield str(int(value))
    else:
        yield value if isinstance(value, str) else msgspec.json.encode(value).decode()
