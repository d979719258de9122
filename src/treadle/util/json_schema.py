"""Walk a JSON Schema, follow its references, and make a generated one small."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

# Keywords by what they hold: a subschema, a list of them, or subschemas by name.
_ONE = {"items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"}
_LIST = {"anyOf", "oneOf", "allOf", "prefixItems", "items"}  # `items` may be a list before draft 2020-12
_NAMED = {"properties", "patternProperties", "$defs", "definitions"}
_DEFS = "#/$defs/"
_TYPES = {str: "string", int: "integer", bool: "boolean"}


def map_children(node: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """A copy with `change` applied to each direct subschema. A default, or a property's name, is data."""

    def each(child: Any) -> Any:
        return change(child) if isinstance(child, dict) else child

    changed = dict(node)
    for key, value in node.items():
        if key in _NAMED and isinstance(value, dict):
            changed[key] = {name: each(child) for name, child in value.items()}
        elif key in _LIST and isinstance(value, list):
            changed[key] = [each(child) for child in value]
        elif key in _ONE:
            changed[key] = each(value)
    return changed


def properties_of(node: Schema) -> dict[str, Any]:
    """A server's schema may have anything in their place."""
    found = node.get("properties")
    return found if isinstance(found, dict) else {}


def resolved(node: Schema, root: Schema) -> Schema:
    """With what its `$ref` points to in the place of that. A reference to another document stays."""
    reference = node.get("$ref")
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return node
    found: Any = root
    for step in reference[2:].split("/"):
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    rest = {key: value for key, value in node.items() if key != "$ref"}
    return found | rest if isinstance(found, dict) else rest


def compact(schema: Schema) -> Schema:
    """The same schema with no titles, and with `$defs` only for types that contain themselves."""
    definitions = schema.get("$defs", {})
    kept: dict[str, Schema] = {}

    def visit(node: Schema, inside: tuple[str, ...]) -> Schema:
        name = node.get("$ref", "").removeprefix(_DEFS)
        if name in inside:
            kept.setdefault(name, {})
        elif name in definitions:
            beside = {key: value for key, value in node.items() if key != "$ref"}
            return visit(definitions[name] | beside, (*inside, name))
        return map_children(_tidy(dict(node)), lambda child: visit(child, inside))

    result = visit(schema, ())
    while pending := [name for name, definition in kept.items() if not definition]:
        for name in pending:
            kept[name] = visit(definitions[name], (name,))
    return result | {"$defs": kept} if kept else result


def _tidy(node: Schema) -> Schema:
    for key in ("title", "$defs", "discriminator"):  # a discriminator points into `$defs`
        node.pop(key, None)
    if node.get("required") == []:
        del node["required"]
    kinds = {type(value) for value in node.get("enum", ())}
    if len(kinds) == 1 and (name := _TYPES.get(kinds.pop())):
        return {"type": name} | node  # some providers refuse an enum with no type
    return node
