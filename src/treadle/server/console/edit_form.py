"""A form for a call's arguments, made from its tool's schema, and the edit that a filled one stands for."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import msgspec

from treadle.core import edits
from treadle.core.errors import ConfigError
from treadle.core.outcomes import Decision, Request
from treadle.util import words
from treadle.util.json_schema import resolved

Kind = Literal["text", "number", "choice", "json"]


class Field(NamedTuple):
    key: str  # in the form; an argument's own name may hold anything
    name: str
    kind: Kind
    text: str  # blank if the call leaves the argument out
    required: bool
    description: str
    choices: dict[str, str]  # the label of each, by its JSON


def fields_of(request: Request, tried: Decision | None = None) -> list[Field]:
    """Filled with the model's arguments, and over those with an edit that was `tried` and not taken."""
    schema, values = request.schema or {}, request.arguments
    if tried is not None:
        values = {name: each for name, each in values.items() if name not in tried.unset} | tried.arguments
    properties = _mapping(schema.get("properties"))
    required = schema["required"] if isinstance(schema.get("required"), list) else ()
    fields = []
    for place, name in enumerate({**properties, **request.arguments}):
        parameter = _resolved(properties.get(name), schema)
        listed = [True, False] if parameter.get("type") == "boolean" else parameter.get("enum")
        choices = {_json(each): words.pretty(each) for each in listed} if isinstance(listed, list) else {}
        kind = _kind(name, request.arguments, parameter, choices)
        value = values.get(name)
        text = (
            "" if name not in values else value if kind == "text" and isinstance(value, str) else _json(value)
        )
        description = str(parameter.get("description", ""))
        fields.append(Field(f"argument-{place}", name, kind, text, name in required, description, choices))
    return fields


def edit_in(request: Request, form: Mapping[str, str]) -> Decision:
    """The approval of what the form holds. A field that was not touched changes nothing."""
    if request.kind == "review":
        answer = _typed(form.get("answer", request.text))
        return Decision("approve", answer=None if answer == words.safe_lines(request.text) else answer)
    arguments = dict(request.arguments)
    for field in fields_of(request):
        if (typed := _typed(form.get(field.key, field.text))) == field.text:
            continue
        if field.kind == "text" and (typed or field.required):
            arguments[field.name] = typed
        elif typed.strip():
            arguments[field.name] = _value(field, typed)
        else:
            arguments.pop(field.name, None)
    return edits.between(request.arguments, arguments)


def _kind(
    name: str, given: Mapping[str, Any], parameter: Mapping[str, Any], choices: Mapping[str, str]
) -> Kind:
    """JSON, for whatever a simpler field would not give back as it is."""
    value, declared = given.get(name), parameter.get("type")
    if choices and (name not in given or _json(value) in choices):
        return "choice"
    if declared in ("number", "integer"):
        return "number"
    if isinstance(value, str):
        return "text" if declared in ("string", None) and words.safe_lines(value) == value else "json"
    return "text" if declared == "string" and name not in given else "json"


def _resolved(parameter: object, schema: Mapping[str, Any]) -> dict[str, Any]:
    """Through the "or null" and the reference with which Python's libraries describe a plain parameter."""
    found = _mapping(parameter)
    if isinstance(options := found.get("anyOf"), list):
        others = [each for each in options if each != {"type": "null"}]
        found = _mapping(others[0]) | found if len(others) == 1 else found
    return resolved(found, dict(schema))


def _mapping(value: object) -> dict[str, Any]:
    """A server's schema may hold anything."""
    return value if isinstance(value, dict) else {}


def _value(field: Field, typed: str) -> Any:
    try:
        return msgspec.json.decode(typed)
    except (msgspec.DecodeError, RecursionError) as error:
        wanted = "a number, such as 12 or 0.5." if field.kind == "number" else f"JSON. {error}"
        raise ConfigError(f"The edit was not taken: {field.name} takes {wanted}") from None


def _typed(text: str) -> str:
    return text.replace("\r\n", "\n")


def _json(value: object) -> str:
    """With escapes for whatever a page would not give back."""
    text = json.dumps(value, ensure_ascii=False, indent=2 if len(repr(value)) > 60 else None)
    return text if words.safe_lines(text) == text else json.dumps(value)
