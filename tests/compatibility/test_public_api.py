"""What a program may rely on, one fact a line in api.txt. A release may add lines, and may not lose one.

To add to it: python tests/compatibility/test_public_api.py
"""

import inspect
from pathlib import Path

import click

import treadle
import treadle.testing
from treadle.cli import main

SNAPSHOT = Path(__file__).with_name("api.txt")


def parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if not parameter.name.startswith("_"):
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            place = f" at {position}" if parameter.kind < parameter.KEYWORD_ONLY else ""
            optional = "" if parameter.default is parameter.empty and not variadic else ", optional"
            yield f"{name}({parameter.name}{place}{optional})"


def members(name, value):
    yield name
    if inspect.ismodule(value):
        for key, member in vars(value).items():
            if inspect.isclass(member) and member.__module__ == value.__name__ and key[0] != "_":
                yield from members(f"{name}.{key}", member)
    elif inspect.isfunction(value):
        yield from parameters(f"async {name}" if inspect.iscoroutinefunction(value) else name, value)
    elif inspect.isclass(value):
        if not issubclass(value, BaseException) and not getattr(value, "_is_protocol", False):
            yield from parameters(name, value)
        for key, member in inspect.getmembers_static(value):
            member = getattr(member, "__func__", member)
            if key[0] != "_" and (inspect.isfunction(member) or isinstance(member, property)):
                yield from members(f"{name}.{key}", member)


def facts():
    for module in (treadle, treadle.testing):
        for name in module.__all__:
            yield from members(f"{module.__name__}.{name}", getattr(module, name))
    context = click.Context(main)
    for name in main.list_commands(context):
        for option in main.get_command(context, name).params:
            yield from (f"$ treadle {name} {flag}" for flag in option.opts)
    for path, methods in treadle.create_app(treadle.Service([], store=":memory:")).openapi()["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)


def test_nothing_that_was_released_is_gone():
    assert sorted(set(SNAPSHOT.read_text().splitlines()) - set(facts())) == []


def test_nothing_becomes_public_by_accident():
    assert sorted(set(facts()) - set(SNAPSHOT.read_text().splitlines())) == []


if __name__ == "__main__":
    released = SNAPSHOT.read_text().splitlines() if SNAPSHOT.exists() else []
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted({*released, *facts()})))
