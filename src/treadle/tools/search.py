"""When definitions would crowd the context, the model gets a search tool in their place."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import msgspec
from msgspec.structs import replace

from treadle.core.messages import Text, ToolSpec
from treadle.core.ports.tool import READ_ONLY, Output, Tool
from treadle.core.truncation import shorten
from treadle.tools.python import build_tool
from treadle.util import bm25
from treadle.util.json_schema import properties_of

_BUDGET = 16_000  # bytes of definitions
_WRAPPING = 80  # bytes that a provider's format adds to each
_MAX_FOUND = 10
_FILLER = "a|an|and|for|from|i|in|is|it|me|my|of|on|or|that|the|this|to|tool|with"


def defer(tools: Sequence[Tool], window: int | None) -> Sequence[Tool]:
    """`tools` if they fit. Otherwise the largest sources are deferred, and `search_tools` is added."""
    budget = min(_BUDGET, window or _BUDGET)  # a byte for each token is about a quarter of the window
    sizes: Counter[str] = Counter()
    for tool in tools:
        if not tool.spec.deferred:
            sizes[tool.spec.source] += _size(tool.spec)
    shown = sizes.total()
    if shown <= budget:
        return tools
    sources = set()
    for source, size in sizes.most_common():
        if shown > budget // 2 and source not in ("builtin", "treadle"):
            sources.add(source)
            shown -= size
    if sizes.total() - shown < budget // 4:  # the search tool would cost what it saves
        return tools
    hidden = [tool.spec for tool in tools if tool.spec.source in sources and not tool.spec.deferred]
    marked = [
        replace(t, spec=replace(t.spec, deferred=True)) if t.spec.source in sources else t for t in tools
    ]
    return [*marked, _search_tool(hidden, budget // 5)]


def _size(spec: ToolSpec) -> int:
    return len(msgspec.json.encode((spec.name, spec.description, spec.parameters))) + _WRAPPING


def _search_tool(specs: list[ToolSpec], room: int) -> Tool:
    tool = build_tool(_Index(specs).search_tools)
    description = f"{tool.spec.description}\n{_overview(specs, room)}"
    spec = replace(tool.spec, description=description, source="treadle", idempotent=True)
    return replace(tool, spec=spec, marks=READ_ONLY)


def _overview(specs: list[ToolSpec], room: int) -> str:
    groups: dict[str, list[str]] = {}
    for spec in specs:
        groups.setdefault(spec.source.removeprefix("mcp:"), []).append(spec.name.rpartition("__")[2])
    share = max(room // len(groups), 30)
    lines = [
        shorten(f"{source} ({len(names)}): {', '.join(names)}", share) for source, names in groups.items()
    ]
    return "\n".join(lines)[: room + len(groups)]


class _Index:
    """BM25, in which a word of a tool's name counts three times."""

    def __init__(self, specs: list[ToolSpec]) -> None:
        self._specs = specs

    @cached_property
    def _counts(self) -> list[Counter[str]]:
        return [
            Counter(
                _words(spec.full_name or spec.name) * 3
                + _words(" ".join([spec.description, *properties_of(spec.parameters)]))
            )
            for spec in self._specs
        ]

    async def search_tools(self, query: str, limit: int = 5) -> Output:
        """Find the tool that a task needs, by keywords or exact names, and load it.
        Call this first, also before you give up. It searches among:"""
        found = self._named(query) or self._ranked(query)[: max(1, min(limit, _MAX_FOUND))]
        if not found:
            return Output.of("No tool matches. Try other words, or a name from this tool's description.")
        lines = [f"- {spec.name}: {shorten(spec.description, 120)}" for spec in found]
        text = "\n".join(["Loaded, and ready to call:", *lines, "If one fits, reply with a call to it."])
        return Output((Text(text),), loads=tuple(spec.name for spec in found))

    def _named(self, query: str) -> list[ToolSpec]:
        """The tools that a query of nothing but names asks for."""
        asked = set(query.replace(",", " ").split())
        found = {spec.name: spec for spec in self._specs if spec.name in asked}
        return list(found.values())[:_MAX_FOUND] if len(found) == len(asked) else []

    def _ranked(self, query: str) -> list[ToolSpec]:
        words = dict.fromkeys(_words(query[:1000]))
        terms = (
            {i: counts[word] for i, counts in enumerate(self._counts) if word in counts} for word in words
        )
        scores = bm25.scores([counts.total() for counts in self._counts], terms, length_penalty=0.5)
        for i in scores:
            if set(_words(self._specs[i].name.rpartition("__")[2])) <= words.keys():
                scores[i] *= 1.5  # the query holds every word of the name
        floor = max(scores.values(), default=0) / 4  # a loaded tool costs context for the rest of the run
        return [self._specs[i] for i in bm25.best_first(scores) if scores[i] > floor]


def _words(text: str) -> list[str]:
    words = re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())
    return [_stem(word) for word in words if not re.fullmatch(_FILLER, word)]


def _stem(word: str) -> str:
    return re.sub(r"(?<=...)(ies|ing|ions?|ed|es|(?<!s)s|e|y)$", "", word)
