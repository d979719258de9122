"""A function's parameters and docstring, as a schema and a check of arguments."""

import ast
import inspect
import linecache
import re
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType, SimpleNamespace
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import msgspec

from treadle.core.errors import ConfigError, ToolError
from treadle.core.ports.tool import Arguments, Context
from treadle.core.truncation import shorten
from treadle.tools.validation import Validator, validator_for
from treadle.util.json_schema import Schema
from treadle.util.text import suggest

_PARAMETER_DOCS = re.compile(r"^\s*((Args|Arguments|Parameters|Params):?\s*$|[:@]param\b)", re.MULTILINE)


class Signature(msgspec.Struct, frozen=True):
    description: str
    schema: Schema
    validators: dict[str, Validator[Any]]
    others: Validator[Any] | None  # for `**kwargs`
    contexts: tuple[str, ...]
    defaults: dict[str, Callable[[], Any]]  # those that calling the function would not fill in
    positional: tuple[str, ...]  # positional-only

    def convert(self, arguments: Arguments) -> Arguments:
        """Typed values for `arguments`. Raises `ToolError` with every problem, so one retry can fix them."""
        values = {}
        problems = [
            f"'{name}' is missing." for name in self.schema.get("required", ()) if name not in arguments
        ]
        for name, value in arguments.items():
            validator = self.validators.get(name, self.others)
            if validator is None or name in self.contexts:
                problems.append(
                    f"There is no argument '{shorten(name, 60)}'.{suggest(name, self.validators)}"
                )
                continue
            try:
                values[name] = validator.convert(value)
            except ToolError as error:
                problem = str(error).replace("`$", f"`{name}").rstrip(".")
                problems.append(f"'{name}': {problem}{'' if problem.endswith('?') else '.'}")
        if problems:
            takes = ", ".join(self.validators) or "no arguments"
            # A small model takes "corrected" to mean that it must pass something.
            wanted = "corrected arguments" if self.validators else "empty arguments: {}"
            advice = f"Do not answer yet. Call it again with {wanted}."
            raise ToolError(
                f"Invalid arguments. {' '.join(problems[:10])} This tool takes: {takes}.\n{advice}"
            )
        return values

    def bind(self, function: Callable[..., Any], arguments: Arguments, context: Context) -> "partial[Any]":
        values = self.convert(arguments)
        for name in self.contexts:
            values[name] = context
        for name, default in self.defaults.items():
            if name not in values:
                values[name] = default()
        return partial(function, *[values.pop(name) for name in self.positional], **values)


def signature_of(function: Callable[..., Any]) -> Signature:
    inner, bound = unwrap(function)
    description, notes = _read_docstring(inspect.getdoc(inner) or inspect.getdoc(_owner(inner)) or "")
    try:
        listed = [p for p in inspect.signature(function).parameters.values() if p.name not in bound]
    except (TypeError, ValueError):
        raise ConfigError("its parameters cannot be read. Wrap it in a function of your own.") from None
    schema: Schema = {"type": "object", "properties": {}, "additionalProperties": False}
    validators, others, contexts, defaults = {}, None, [], {}
    for parameter in (p for p in listed if p.kind is not p.VAR_POSITIONAL):
        name, hint = parameter.name, _hint(parameter, inner)
        if hint is Context or Context in get_args(hint):
            contexts.append(name)
        elif parameter.kind is parameter.VAR_KEYWORD:
            others = _validator(name, hint)
            schema["additionalProperties"] = _nest(others.schema, schema) or True
        else:
            hint, default = _default(parameter, hint)
            validators[name] = _validator(name, hint)
            extra = _annotations(parameter, hint, notes)
            schema["properties"][name] = _nest(validators[name].schema, schema) | extra
            if default is None:
                schema.setdefault("required", []).append(name)
            elif parameter.kind is parameter.POSITIONAL_ONLY or _is_field(parameter.default):
                defaults[name] = default
    positional = tuple(p.name for p in listed if p.kind is p.POSITIONAL_ONLY)
    return Signature(description, schema, validators, others, tuple(contexts), defaults, positional)


def result_schema(inner: Any) -> Schema | None:
    """None where the function does not say, or returns what JSON cannot carry."""
    try:
        hint = inspect.signature(inner).return_annotation
        result = inspect.Parameter("result", inspect.Parameter.KEYWORD_ONLY, annotation=hint)
        return validator_for(_hint(result, inner)).schema
    except ConfigError:
        return None


def unwrap(function: Any) -> tuple[Any, set[str]]:
    """What is finally called, and the arguments that partials fixed, which are not the model's to set."""
    bound: set[str] = set()
    while isinstance(function := inspect.unwrap(function, stop=inspect.ismethod), partial):
        bound |= function.keywords.keys()
        function = function.func
    if not inspect.isroutine(function) and not inspect.isclass(function):
        function = function.__call__
    return function, bound


def _owner(inner: Any) -> Any:
    return type(inner.__self__) if inner.__name__ == "__call__" else inner


def _hint(parameter: inspect.Parameter, inner: Any) -> Any:
    """One annotation at a time, so that a name which only the return type uses may be missing."""
    if parameter.annotation is parameter.empty:
        return type(parameter.default) if type(parameter.default) in (str, bool) else Any
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    inner = inspect.unwrap(inner)
    names = getattr(inner, "__globals__", None) or vars(sys.modules.get(inner.__module__, sys))
    try:
        return _evaluated(holder, names, _enclosing(inner))
    except Exception as error:
        raise ConfigError(
            f"the type of '{parameter.name}' cannot be read ({error}). "
            "Define or import it at the top of the module."
        ) from None


def _evaluated(holder: object, names: dict[str, Any], local: dict[str, Any]) -> Any:
    try:
        return get_type_hints(holder, names, local, include_extras=True)["hint"]
    except NameError as error:
        name = error.name or ""
        # A notebook's cell has no source to read.
        found = _imported_for_types(name, names) or ({name: Context} if name == "Context" else {})
        if not found or name in local:
            raise
    return _evaluated(holder, names, local | found)


def _imported_for_types(name: str, module: dict[str, Any]) -> dict[str, Any]:
    """Runs the imports under `if TYPE_CHECKING` that bind `name`. The others may be slow or circular."""
    file = str(module.get("__file__", ""))
    linecache.checkcache(file)
    found = {key: module.get(key) for key in ("__name__", "__package__", "__spec__")}
    for block in ast.walk(ast.parse("".join(linecache.getlines(file, module)))):
        if isinstance(block, ast.If) and "TYPE_CHECKING" in ast.unparse(block.test):
            for node in (each for each in block.body if isinstance(each, ast.Import | ast.ImportFrom)):
                node.names = [each for each in node.names if (each.asname or each.name).split(".")[0] == name]
                if node.names:
                    exec(compile(ast.Module([node], []), file, "exec"), found)
    return {name: found[name]} if name in found else {}


def _enclosing(inner: Any) -> dict[str, Any]:
    """The local names of the function that defines `inner`, while it is still running."""
    code = getattr(inner, "__code__", None)
    frame: FrameType | None = sys._getframe() if "<locals>" in inner.__qualname__ else None
    while frame and not any(constant is code for constant in frame.f_code.co_consts):
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}


def _is_field(default: object) -> bool:
    return type(default).__module__ == "pydantic.fields"


def _default(parameter: inspect.Parameter, hint: Any) -> tuple[Any, Callable[[], Any] | None]:
    value = parameter.default
    if _is_field(value):
        make = partial(value.get_default, call_default_factory=True)
        return Annotated[hint, value], None if value.is_required() else make
    return hint, None if value is parameter.empty else lambda: value


def _validator(name: str, hint: Any) -> Validator[Any]:
    try:
        return validator_for(hint, closed=True)
    except ConfigError as error:
        raise ConfigError(f"parameter '{name}': {error}") from None


def _nest(part: Schema, whole: Schema) -> Schema:
    """References start at the root, so definitions move there."""
    if "$defs" in part:
        whole.setdefault("$defs", {}).update(part["$defs"])
    return {key: value for key, value in part.items() if key != "$defs"}


def _annotations(parameter: inspect.Parameter, hint: Any, notes: dict[str, str]) -> Schema:
    extra: Schema = {}
    inline = (
        [note for note in get_args(hint) if isinstance(note, str)] if get_origin(hint) is Annotated else []
    )
    if note := (inline[0] if inline else notes.get(parameter.name)):
        extra["description"] = note
    if parameter.default is not parameter.empty and parameter.default is not None:
        try:
            extra["default"] = msgspec.json.decode(
                msgspec.json.encode(parameter.default, order="deterministic")
            )
        except (TypeError, ValueError):
            return extra
    return extra


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description, and what is said of each parameter."""
    if not (marks := [mark.strip() for mark, _ in _PARAMETER_DOCS.findall(text)]):
        return text, {}
    from docstring_parser import DocstringStyle, ParseError, parse

    # Trying every style is slow the first time.
    style = DocstringStyle.GOOGLE if marks == ["Args:"] else DocstringStyle.AUTO
    try:
        parsed = parse("\n" + text, style)  # the parser dedents all but the first line
    except ParseError:
        return text, {}
    notes = {p.arg_name: " ".join((p.description or "").split()) for p in parsed.params}
    rest = [
        f"{m.args[0].capitalize()}: {m.description}"
        for m in parsed.meta
        if m not in parsed.params and m.description
    ]
    return "\n".join([(parsed.description or "").strip(), *rest]).strip(), notes
