"""Permission rules: `TOOL`, `TOOL(pattern)` or `TOOL(parameter=pattern, …)`, where `*` matches any text."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

import msgspec

from treadle.core.errors import ConfigError
from treadle.core.events import Verdict
from treadle.core.lookalikes import folded, normalized, plain, spellings, trimmed
from treadle.core.messages import ToolSpec
from treadle.core.patterns import Conditions, conditions_in, conditions_meant, guesses, mistake_in
from treadle.core.ports.tool import Arguments, Subjects
from treadle.core.record import Record
from treadle.core.regex import regex
from treadle.core.tool_names import FILE_TOOLS, IN_RULES

Ruling = tuple[Verdict, str]  # and what is behind it

_RULE = regex(r"([^(\uff08\ufe59]+)(?:[(\uff08\ufe59](.+)[)\uff09\ufe5a])?", re.DOTALL)
# A `?` or `[ab]` that touches other text, or a range. In `*[draft]*` and in a URL they are only text.
_GLOB = regex(r"^(?!.*://).*?([^\s*?]\?|\?[^\s*?]|[^\s*]\[[^\s\[\]]+\]|\][^\s*]|\[[!^]?\w-\w)")
_NUMBER = regex(r"[-+]?(\d{1,3}(,\d{3})+|\d[\d_]*)(\.\d*)?(e[-+]?\d{1,3})?")


class Permissions(Record, frozen=True):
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
    found = _RULE.fullmatch(trimmed(rule)) if isinstance(rule, str) else None
    name, pattern = (plain(trimmed(found[1])), found[2]) if found else ("", None)
    if not re.fullmatch(r"[^ (),]+", name) or (pattern is not None and not plain(pattern)):
        raise ConfigError(
            f"{rule!r} is not a rule. Write a tool's name, or a name and a pattern: shell(git *)."
        )
    if mistake := mistake_in(plain(pattern or "")):
        raise ConfigError(f"{rule!r} {mistake}")
    return name.lower(), pattern and pattern.strip()


def names(rule: str, spec: ToolSpec) -> bool:
    """Whether the rule is about this tool."""
    return _names_as_ours(rule, spec) or _names_as_claudes(rule, spec)


def _names_as_ours(rule: str, spec: ToolSpec) -> bool:
    name = parse(rule)[0]
    return any(_fits(name, plain(each).lower()) for each in (spec.name, spec.full_name) if each)


def _names_as_claudes(rule: str, spec: ToolSpec) -> bool:
    """As in `Bash(rm *)`, `mcp__github` or `mcp__github__create_issue`."""
    name = parse(rule)[0]
    if name.startswith("mcp__") and (spec.source.startswith("mcp:") or spec.name.endswith("__sampling")):
        return _names_as_ours(name[5:] if "__" in name[5:] else f"{name[5:]}__*", spec)
    return spec.name in IN_RULES.get(name, ()) and spec.source in ("builtin", "treadle")


def _allows(rule: str, spec: ToolSpec) -> bool:
    """`edit` in lower case may be meant for the user's own tool of that name, and must not allow more."""
    is_plain_word = trimmed(rule)[0].islower() and not parse(rule)[0].startswith(("bash", "mcp__"))
    return _names_as_ours(rule, spec) or (not is_plain_word and _names_as_claudes(rule, spec))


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
            if pattern is None or _touches(conditions_in(pattern, spec), arguments, spec, subjects):
                return verdict, f"the rule {verdict}: {rule}"
            meant, unknown = conditions_meant(pattern, spec)
            if meant and _touches(meant, arguments, spec, subjects):
                if not unknown:
                    return verdict, f"the rule {verdict}: {rule}"
                unclear = "ask", f"the rule {verdict}: {rule}, as {spec.name} has no parameter '{unknown}'"
            if subjects is not None and subjects.unclear:
                unclear = "ask", f"the rule {verdict}: {rule}, as the call could not be fully read"
    if unclear is not None:
        return unclear
    allowing = _covering([rule for rule in rules.allow if _allows(rule, spec)], spec, arguments, subjects)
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


def _fits(pattern: str, text: str) -> bool:
    """As `matches`, and also with `?` and `[a-z]` as wildcards where they look like them."""
    if matches(pattern, text):
        return True
    if not (("?" in pattern or "[" in pattern) and _GLOB.match(pattern)):
        return False
    glob = pattern.replace("[^", "[!")
    return fnmatchcase(text, glob) or fnmatchcase(text, glob.removesuffix(" *"))


def _touches(conditions: Conditions, arguments: Arguments, spec: ToolSpec, subjects: Subjects | None) -> bool:
    """For `deny` and `ask`, one value is enough, and it need only look the same."""
    for key, written in conditions.items():
        is_command = (key or _main(spec)) == "command"
        patterns = [each for pattern in written for each in guesses(pattern, is_command)]
        if subjects is not None and key in (None, _main(spec)):
            texts = [*subjects.parts, *subjects.aliases]
            if subjects.readings:
                patterns += [each for pattern in patterns for each in subjects.readings(pattern)]
        else:
            keys = [key] if key else [*arguments, *spec.parameters.get("properties", {})]
            texts = [text for each in keys for text in _texts(_value(each, arguments, spec))]
            exact = {_canonical(pattern) for pattern in patterns if "*" not in pattern}
            if exact and not exact.isdisjoint(map(_canonical, texts)):
                continue
        alike = set(map(folded, patterns))
        if not (
            any(matches(pattern.lower(), text.lower()) for pattern in written for text in texts)
            or any(_fits(pattern, text) for text in map(folded, texts) for pattern in alike)
        ):
            return False
    return True


def _canonical(text: str) -> Decimal | str:
    """The same for 1000, "1000.00" and "1,000", and for an account number with and without its spaces."""
    text = folded(text).replace(" ", "")
    if len(text) < 100 and _NUMBER.fullmatch(text):
        return Decimal(re.sub("[,_]", "", text))
    return "null" if text == "none" else text


def _covering(rules: list[str], spec: ToolSpec, arguments: Arguments, subjects: Subjects | None) -> list[str]:
    """For `allow`, every part of the main argument needs a rule. Returns those used, or none."""
    if whole := [rule for rule in rules if parse(rule)[1] is None]:
        return whole[:1]
    if not rules or (subjects is not None and subjects.unclear):
        return []
    main = _main(spec)
    parts = subjects.parts if subjects is not None else list(_texts(_value(main, arguments, spec)))

    def covers(rule: str, part: str) -> bool:
        for key, (pattern,) in conditions_in(parse(rule)[1] or "", spec).items():
            # An argument is taken as it is: one that only looks like what was allowed may be something else.
            patterns = [pattern, *spellings(pattern), normalized("NFD", pattern)]
            if subjects is not None and key in (None, main):
                if spec.name in FILE_TOOLS and re.match("/[^/]", pattern) and _names_as_claudes(rule, spec):
                    patterns += subjects.synonyms(f".{pattern}")  # there, one slash is the project's root
                patterns += [each for pattern in spellings(pattern) for each in subjects.synonyms(pattern)]
            texts = [part] if key in (None, main) else list(_texts(_value(key, arguments, spec)))
            if not texts or not all(any(matches(each, text) for each in patterns) for text in texts):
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
