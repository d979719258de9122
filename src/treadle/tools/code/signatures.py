"""Tools as the Python functions that a script sees."""

import builtins
import json
from collections.abc import Iterable, Sequence
from keyword import iskeyword
from typing import Any

from msgspec.structs import replace

from treadle.core.messages import ToolSpec
from treadle.core.ports.tool import Tool
from treadle.core.scripts import is_callable, is_script
from treadle.core.state import RUN_CODE
from treadle.tools.code.prelude import IMPORTED
from treadle.util.json_schema import Schema, properties_of, resolved
from treadle.util.text import listed

_LEAD = f"In {RUN_CODE}: async def "
_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_DEEPEST = 4  # levels of a result's type that are spelt out
_LONGEST = 600  # characters of it


def functions(specs: Iterable[ToolSpec]) -> dict[str, ToolSpec]:
    """By the name that a script calls each."""
    by_name = {spec.name: spec for spec in specs if is_callable(spec)}
    names = _identifiers(by_name, (*vars(builtins), *IMPORTED))
    return {function: by_name[name] for function, name in names.items()}


def parameters(spec: ToolSpec) -> dict[str, str]:
    """A tool's parameters in order, by the name that a script gives each."""
    return _identifiers(properties_of(spec.parameters))


def _identifiers(names: Iterable[str], reserved: Iterable[str] = ()) -> dict[str, str]:
    """Each name under one that Python takes: `get-user` is `get_user`, and `from` is `from_`."""
    names, reserved = list(names), set(reserved)
    taken, found = {*names, *reserved}, {}
    for name in names:
        new = name
        if not name.isidentifier() or iskeyword(name) or name in reserved:
            new = "".join(letter if f"_{letter}".isidentifier() else "_" for letter in name)
            new = new if new.isidentifier() else f"_{new}"
            while new in taken or iskeyword(new):
                new += "_"
            taken.add(new)
        found[new] = name
    return found


def with_signatures(tools: Sequence[Tool]) -> Sequence[Tool]:
    """Beside `run_code`, a description ends with the signature. So a deferred tool's loads when it does."""
    if not any(is_script(tool.spec) for tool in tools):
        return tools
    names = {spec.name: function for function, spec in functions(tool.spec for tool in tools).items()}
    return [_signed(tool, names[tool.spec.name]) if tool.spec.name in names else tool for tool in tools]


def _signed(tool: Tool, function: str) -> Tool:
    spec = tool.spec
    if f"{_LEAD}{function}(" in spec.description:  # it comes from a recording
        return tool
    schema, types, given = spec.parameters, _Annotations(spec.parameters), []
    for name, parameter in parameters(spec).items():
        default = "" if parameter in listed(schema.get("required")) else " = ..."
        given.append(f"{name}: {types.of(schema['properties'][parameter], 0)}{default}")
    schema_of = (tool.for_scripts or tool).returns
    result = (schema_of and schema_of()) or {}
    spellings = (_Annotations(result).of(result, depth) for depth in range(_DEEPEST, -1, -1))
    returns = next((each for each in spellings if len(each) <= _LONGEST), "Any")
    description = f"{spec.description}\n{_LEAD}{function}({', '.join(given)}) -> {returns}"
    return replace(tool, spec=replace(spec, description=description.lstrip()))


class _Annotations:
    """The parts of one schema as annotations, with an object's fields written like a dict."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._known: dict[tuple[int, int], str] = {}  # or types that refer to each other would multiply

    def of(self, schema: Any, depth: int) -> str:
        """What is longer than `_LONGEST` is cut just after that."""
        if not isinstance(schema, dict) or depth < -1:
            return "Any"
        if (key := (id(schema), depth)) not in self._known:
            self._known[key] = self._union(resolved(schema, self._root), depth)[: _LONGEST + 1]
        return self._known[key]

    def _union(self, schema: Schema, depth: int) -> str:
        if isinstance(choices := schema.get("anyOf") or schema.get("oneOf"), list):
            return " | ".join(dict.fromkeys(self.of(each, depth - 1) for each in choices))
        if depth > 0 and isinstance(values := schema.get("enum"), list):
            return " | ".join(map(json.dumps, values))
        return " | ".join(self._of_kind(str(kind), schema, depth) for kind in listed(schema.get("type", "")))

    def _of_kind(self, kind: str, schema: Schema, depth: int) -> str:
        if kind == "array":
            return f"list[{self.of(schema.get('items'), depth - 1)}]"
        if kind != "object":
            return _TYPES.get(kind, "Any")
        if depth <= 0 or not (fields := properties_of(schema)):
            return "dict"
        spelt = (f"{json.dumps(name)}: {self.of(each, depth - 1)}" for name, each in fields.items())
        return f"{{{', '.join(spelt)}}}"
