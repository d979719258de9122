"""JSON Schemas as providers take them. The original schema still does the checking."""

import math
from collections.abc import Callable
from typing import Any

from treadle.models.wires.wire import Json
from treadle.util.json_schema import map_children, resolved

_DEFINITIONS = ("$defs", "definitions")
_UNIONS = ("anyOf", "oneOf", "allOf")
_NOT_AT_ROOT = (*_UNIONS, "$ref", "$schema", "not", "enum", "const", "if", "then", "else")
_ANNOTATIONS = (
    "title",
    "description",
    "$defs",
    "definitions",
    "$schema",
    "$id",
    "$comment",
    "default",
    "examples",
)
_STRICT = {
    *("type", "title", "description", "properties", "required", "additionalProperties", "items"),
    *("enum", "const", "anyOf", "$defs", "definitions"),
}
_GEMINI = {
    *("$id", "$defs", "$ref", "$anchor", "type", "format", "title", "description", "enum", "items"),
    *("prefixItems", "minItems", "maxItems", "minimum", "maximum", "anyOf", "properties"),
    *("additionalProperties", "required"),
}


def parameters(schema: Json) -> Json:
    """A tool's schema with a plain object at its root, and items for every array."""
    return _mapped(_flat(schema, schema, ()), _with_items)


def rooted(schema: Json) -> Json | None:
    """An output schema with an object at its root, if it describes one."""
    root = {**resolved(schema, schema), **{key: schema[key] for key in _DEFINITIONS if key in schema}}
    if root.get("type") != "object" or any(key in root for key in _UNIONS):
        return None
    return _mapped({key: value for key, value in root.items() if key != "$schema"}, _with_items)


def closed(schema: Json, *, most_optional: int, most_unions: float = math.inf) -> Json | None:
    """The schema for constrained decoding, with no unnamed keys; None if that rules out real answers."""
    nodes = _nodes(schema)
    optional = sum(len(set(node.get("properties", ())) - set(_required(node))) for node in nodes)
    unions = sum("anyOf" in node or len(_types(node)) > 1 for node in nodes)
    if optional > most_optional or unions > most_unions or not all(map(_closable, nodes)):
        return None
    return _mapped(schema, _close)


def is_recursive(schema: Json) -> bool:
    def targets(node: Json) -> set[str]:
        return {str(each["$ref"]) for each in _nodes(node) if "$ref" in each}

    leads = {name: targets(resolved({"$ref": name}, schema)) for name in targets(schema)}
    while ends := {name for name, onward in leads.items() if not onward and name != "#"}:
        leads = {name: onward - ends for name, onward in leads.items() if name not in ends}
    return bool(leads)


def _closable(node: Json) -> bool:
    if node.keys() & {"allOf", "oneOf", "prefixItems", "patternProperties"}:
        return False
    if "properties" in node or "object" in _types(node):
        return bool(node.get("properties")) and not node.get("additionalProperties")
    return bool(node.keys() & {"type", "anyOf", "$ref"}) or _is_string_enum(node)


def _close(node: Json) -> Json:
    if "$ref" in node:
        return {"$ref": node["$ref"]}
    kept = _only(node, _STRICT)
    if "properties" in kept:
        return {"type": "object", **kept, "additionalProperties": False}
    return {"type": "string", **kept} if _is_string_enum(kept) else kept


def _is_string_enum(node: Json) -> bool:
    return "enum" in node and all(isinstance(value, str) for value in node["enum"])


def _required(node: Json) -> list[str]:
    names = node.get("required")
    return list(names) if isinstance(names, list) else []  # draft 3 has a boolean here


def _nodes(schema: Json) -> list[Json]:
    found: list[Json] = []

    def note(node: Json) -> Json:
        found.append(node)
        return node

    _mapped(schema, note)
    return found


def for_gemini(schema: Json) -> Json:
    def adapt(node: Json) -> Json:
        if "$ref" in node:  # it may have no siblings but those that start with "$"
            node["$ref"] = str(node["$ref"]).replace("#/definitions/", "#/$defs/")
        for old, new in (("definitions", "$defs"), ("oneOf", "anyOf")):
            if old in node and new not in node:
                node[new] = node.pop(old)
        if "const" in node:
            node["enum"] = [node.pop("const")]
        if "$ref" in node:
            return {key: node[key] for key in ("$ref", "$defs") if key in node}
        plain = all(type(value) in (str, int, float) for value in node.get("enum", ()))
        return _only(node, _GEMINI if plain else _GEMINI - {"enum"})

    return _mapped(schema, adapt)


def _only(node: Json, keywords: set[str]) -> Json:
    """Other keywords move into the description, where the model can still read them."""
    kept = {key: value for key, value in node.items() if key in keywords}
    lost = [
        f"{key}: {value}" for key, value in node.items() if key not in keywords and key not in _ANNOTATIONS
    ]
    if lost:
        kept["description"] = f"{node.get('description', '')} ({'; '.join(lost)})".lstrip()
    return kept


def _types(node: Json) -> list[Any]:
    kind = node.get("type")
    return kind if isinstance(kind, list) else [kind]


def _with_items(node: Json) -> Json:
    return {**node, "items": {}} if "array" in _types(node) and "items" not in node else node


def _mapped(schema: Json, change: Callable[[Json], Json]) -> Json:
    """Applies `change` to a copy of every subschema, from the inside out."""
    return change(map_children(schema, lambda child: _mapped(child, change)))


def _flat(node: Json, root: Json, seen: tuple[object, ...]) -> Json:
    """One object with the properties of every branch, and what all of them require."""
    if "$ref" in node:
        seen, node = (*seen, node["$ref"]), {} if node["$ref"] in seen else resolved(node, root)
    properties: Json = dict(node.get("properties") or {})
    required = _required(node)
    flat = {key: value for key, value in node.items() if key not in (*_NOT_AT_ROOT, "required")}
    for union in _UNIONS:
        branches = [_flat(each, root, seen) for each in node.get(union) or () if isinstance(each, dict)]
        needs = [branch.get("required", []) for branch in branches]
        for branch, names in zip(branches, needs, strict=True):
            for name, schema in branch["properties"].items():
                old = properties.setdefault(name, schema)
                if old != schema:
                    properties[name] = {"anyOf": [old, schema]}
            required += [name for name in names if union == "allOf" or all(name in each for each in needs)]
        if union != "allOf" and any(needs):
            choices = " or ".join(f"({', '.join(names)})" for names in needs)
            flat["description"] = f"{flat.get('description', '')} Give {choices}.".lstrip()
    flat |= {"type": "object", "properties": properties}
    return flat | {"required": list(dict.fromkeys(required))} if required else flat
