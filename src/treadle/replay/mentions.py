"""The objects that a function's code mentions. No code runs."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import CodeType

_DEEPEST, _WIDEST = 6, 500


def mentioned(start: object, follows: Callable[[object], bool]) -> Iterator[object]:
    """Closures, defaults, attributes and globals, through containers and the functions that it `follows`."""
    level = [start]
    for _ in range(_DEEPEST):
        inside = {id(inner): inner for each in level for inner in _inside(each, follows)}
        level = list(inside.values())[:_WIDEST]
        yield from level


def _inside(value: object, follows: Callable[[object], bool]) -> list[object]:
    if isinstance(value, partial):
        return [*value.args, *value.keywords.values(), value.func]
    if inspect.ismethod(value):
        return [value.__func__, *getattr(value.__self__, "__dict__", {}).values()]
    if inspect.isfunction(value):
        if (function := inspect.unwrap(value)) is not value:
            return [function]
        if not follows(function):
            return []
        closed = inspect.getclosurevars(function).nonlocals.values()
        named = [function.__globals__.get(name) for name in _names(function.__code__)]
        return [*closed, *named, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    if isinstance(value, list | tuple | dict):
        return list(value.values() if isinstance(value, Mapping) else value)[:_WIDEST]
    return []


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
