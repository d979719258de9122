"""A type or a JSON Schema, as a schema to show and a check to run."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from datetime import datetime
from itertools import chain, islice, repeat
from pathlib import PurePath
from types import NoneType
from typing import (
    Annotated,
    Any,
    Generic,
    TypeVar,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
    overload,
)

import msgspec

from treadle.core.errors import ConfigError, ToolError, describe_error
from treadle.core.truncation import shorten
from treadle.util.json_schema import Schema, compact, map_children, resolved
from treadle.util.text import suggest

T = TypeVar("T")

_MAX_ERRORS = 5


class Validator(msgspec.Struct, Generic[T], frozen=True):
    schema: Schema
    convert: Callable[[Any], T]  # from decoded JSON; raises `ToolError`


class BrokenSchema(ToolError):
    """The schema is wrong, so no value could pass."""


@overload
def validator_for(source: type[T], *, closed: bool = False) -> Validator[T]: ...
@overload
def validator_for(source: object, *, closed: bool = False) -> Validator[Any]: ...
def validator_for(source: object, *, closed: bool = False) -> Validator[Any]:
    """Raises `ConfigError` for a type that JSON cannot carry, or a schema that is not valid.

    `closed` refuses a field that a plain type lacks, where a misspelling would fall back to the default.
    """
    if isinstance(source, dict):
        return _from_schema(source)
    if not _uses_pydantic(source, set()):
        try:
            return _from_msgspec(source, closed)
        except (TypeError, NameError):
            pass  # pydantic knows more types, such as a union of two dataclasses
    return _from_pydantic(source)


def _from_msgspec(kind: Any, closed: bool) -> Validator[Any]:
    def strictly(value: Any) -> Any:
        return msgspec.convert(value, kind, str_keys=True, dec_hook=_path)

    def convert(value: Any) -> Any:
        try:
            if closed and (unknown := next(_unknown_fields(value, schema, schema, ()), None)):
                raise ToolError(unknown)
            try:
                return strictly(value)
            except msgspec.ValidationError:
                return strictly(_floats_to_ints(value))
        except msgspec.ValidationError as error:
            choices = (
                f". Use one of {msgspec.json.encode(schema['enum']).decode()}" if "enum" in schema else ""
            )
            raise ToolError(shorten(str(error), 500) + choices) from None
        except RecursionError:
            raise ToolError("The value is nested too deeply") from None

    schema = compact(msgspec.json.schema(kind, schema_hook=_path_schema))
    if _leaves(kind) - {NoneType} == {datetime}:
        return Validator(_with_datetime_format(schema), convert)
    return Validator(schema, convert)


def _leaves(kind: Any) -> set[Any]:
    parts = get_args(kind)[:1] if get_origin(kind) is Annotated else get_args(kind)
    return {leaf for part in parts for leaf in _leaves(part)} or {kind}


def _with_datetime_format(node: Schema) -> Schema:
    """msgspec names no format for a time whose zone is optional, which leaves the model to guess."""
    if node.get("type") == "string":
        return node | {"format": "date-time"}
    return map_children(node, _with_datetime_format)


def _unknown_fields(value: Any, node: Any, root: Schema, path: tuple[str | int, ...]) -> Iterator[str]:
    """A message for each key of `value` that is no field of its type."""
    if not isinstance(value, dict | list) or not isinstance(node, dict):
        return
    node = resolved(node, root)
    if "anyOf" in node:
        kind = "object" if isinstance(value, dict) else "array"
        fitting = [each for each in node["anyOf"] if each.get("type", kind) == kind and "enum" not in each]
        messages = [next(_unknown_fields(value, each, root, path), "") for each in fitting]
        yield from messages[:1] if all(messages) else ()
    elif isinstance(value, list):
        for index, (item, part) in enumerate(
            zip(value, chain(node.get("prefixItems", ()), repeat(node.get("items"))), strict=False)
        ):
            yield from _unknown_fields(item, part, root, (*path, index))
    else:
        fields = node.get("properties", {})
        for key, item in value.items():
            if fields and key not in fields:
                yield _located(f"There is no field '{shorten(key, 60)}'", path) + f".{suggest(key, fields)}"
            yield from _unknown_fields(
                item, fields.get(key, node.get("additionalProperties")), root, (*path, key)
            )


def _path_schema(kind: type) -> Schema:
    if kind is object:
        return {}
    if isinstance(kind, type) and issubclass(kind, PurePath):
        return {"type": "string"}
    raise NotImplementedError


def _path(kind: type, value: Any) -> Any:
    if kind is object:
        return value
    if not isinstance(value, str):
        raise TypeError("Expected a path, as a string")
    return kind(value)


def _floats_to_ints(value: Any) -> Any:
    """JSON Schema counts 2.0 as an integer, and some providers write every number that way."""
    match value:
        case float() if value.is_integer():
            return int(value)
        case list():
            return [_floats_to_ints(item) for item in value]
        case dict():
            return {key: _floats_to_ints(item) for key, item in value.items()}
    return value


def _uses_pydantic(kind: Any, seen: set[int]) -> bool:
    """Whether `kind` holds a check that msgspec would silently skip."""
    if id(kind) in seen or not ("pydantic" in sys.modules or "annotated_types" in sys.modules):
        return False
    if hasattr(kind, "__pydantic_validator__"):
        return True
    if type(kind).__module__.startswith(("pydantic", "annotated_types")):
        return True
    inner = list(get_args(kind))
    if is_dataclass(kind) or is_typeddict(kind):
        seen.add(id(kind))
        try:
            inner += get_type_hints(kind, include_extras=True).values()
        except NameError:
            return True
    return any(_uses_pydantic(part, seen) for part in inner)


def _from_pydantic(kind: Any) -> Validator[Any]:
    import pydantic

    try:
        adapter = pydantic.TypeAdapter(kind)
        schema = adapter.json_schema()
    except (pydantic.PydanticUserError, TypeError, NameError) as error:
        raise ConfigError(
            f"{getattr(kind, '__name__', kind)} cannot be described in JSON. Use plain types, enums, "
            "dataclasses, TypedDicts or pydantic models, defined at the top of a module."
        ) from error

    def convert(value: Any) -> Any:
        try:
            return adapter.validate_json(msgspec.json.encode(value))
        except pydantic.ValidationError as error:
            messages = [_located(each["msg"], each["loc"]) for each in error.errors()[:_MAX_ERRORS]]
            raise ToolError("; ".join(messages)) from None

    return Validator(compact(schema), convert)


def _from_schema(schema: Schema) -> Validator[Any]:
    import jsonschema
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    if not isinstance(schema.get("$schema", ""), str):
        raise ConfigError("This is not a valid JSON Schema: $schema must be a string.")
    try:
        dialect = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
        dialect.check_schema(schema)
        validator = dialect(schema, registry=Registry())  # an empty registry fetches nothing
    except jsonschema.SchemaError as error:
        raise ConfigError(f"This is not a valid JSON Schema: {_located(error.message, error.path)}") from None
    except RecursionError:
        raise ConfigError("This JSON Schema is nested too deeply.") from None
    except (ValueError, OverflowError) as error:  # an address, or a count in a pattern
        raise ConfigError(f"This is not a valid JSON Schema: {error}") from None

    def convert(value: Any) -> Any:
        try:
            errors = list(islice(validator.iter_errors(value), _MAX_ERRORS))
        except Unresolvable as error:
            raise BrokenSchema(f"The schema refers to '{error.ref}', which is not part of it") from None
        except RecursionError:
            raise ToolError("The value or its schema is nested too deeply") from None
        except Exception as error:  # a valid schema may still refer to a part of itself that is no schema
            raise BrokenSchema(f"The schema cannot be applied ({describe_error(error)})") from None
        if errors:
            best = [jsonschema.exceptions.best_match([error]) for error in errors]
            raise ToolError("; ".join(_located(error.message, error.absolute_path) for error in best))
        return value

    return Validator(schema, convert)


def _located(message: str, path: Any) -> str:
    if len(message) > 400:  # it starts with the value, and ends with what is wrong
        message = f"{message[:150]}…{message[-250:]}"
    where = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return f"{message} - at `${where}`" if where else message
