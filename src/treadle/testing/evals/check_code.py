"""What a case's `check` function is made of, so that results from before it changed are not compared."""

import inspect
import re
from contextlib import suppress

from treadle.config.definition import source_of
from treadle.core.calls import derive_id
from treadle.replay.mentions import mentioned

_CONSTANTS = (str, bytes, int, float, re.Pattern, type(None))


def digest(check: object) -> str:
    """Of its source, and of the user's helpers and constants that it names."""
    own = [check] if inspect.isroutine(check) else [check, *_of_object(check)]
    return derive_id(*map(_text, [*own, *mentioned(own, follows=lambda each: bool(source_of(each)))]))


def _of_object(check: object) -> list[object]:
    return [type(check), check.__call__] if callable(check) else []


def _text(value: object) -> object:
    if isinstance(value, _CONSTANTS):
        return repr(value)
    if isinstance(value, dict | set | frozenset):  # `mentioned` goes on to the values of a dict
        return sorted(repr(each) for each in value if isinstance(each, _CONSTANTS))
    if source_of(value):
        with suppress(OSError, TypeError, SyntaxError):
            return inspect.getsource(value)  # type: ignore[arg-type]
    if inspect.isfunction(value) and value.__code__.co_filename.startswith("<"):  # typed at a prompt
        return value.__code__.co_code, [*map(_text, value.__code__.co_consts)], value.__code__.co_names
    return getattr(value, "__qualname__", type(value).__qualname__)
