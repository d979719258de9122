"""What a program may rely on, one fact a line in api.txt. A release may add lines, and may not lose one.

To add to it: python tests/compatibility/test_public_api.py
"""

import inspect
import re
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Unpack, get_args, get_origin, get_overloads

import click

import treadle
import treadle.testing
from treadle.cli import main
from treadle.config import fields, service
from treadle.config.keys import KEYS
from treadle.core.outcomes import Awaited, Origin
from treadle.core.ports.store import Memory
from treadle.models.profiles import Profile
from treadle.models.providers import PROVIDERS
from treadle.runtime.launch import StartOptions
from treadle.testing.evals import cases, results
from treadle.tools import control
from treadle.tools.builtin import BUILTINS
from treadle.tools.sandbox import options as sandbox

SNAPSHOT = Path(__file__).with_name("api.txt")

# Programs are given these, and have no need to import them.
GIVEN = {
    "treadle.Context.memory": Memory,
    "treadle.Request.origins": Origin,
    "treadle.Waiting.events": Awaited,
    "treadle.testing.Evaluation.cases": results.CaseResult,
    "treadle.testing.Evaluation.cases.attempts": results.Attempt,
}
# These are there for the runtime, and no page names them.
NOT_PROMISED = {
    "treadle.Decision": "is_edit",
    "treadle.Guard": "named",
    "treadle.Marks": "hinted local",
    "treadle.messages.Marks": "hinted local",
    "treadle.Site": "jobs note_job protected sandbox shared shares_sandbox tenant",
    "treadle.Tool": "mentions reads writes",
    "treadle.Waiting.events": "skip source",
    "treadle.testing.Evaluation": "comparison rows summary",
    "treadle.testing.Evaluation.cases": "count score scored",
}
# Environment variables that have no prefix of ours, and are not a provider's key or address.
OTHERS_VARIABLES = """
    ANTHROPIC_VERTEX_PROJECT_ID GOOGLE_CLOUD_PROJECT GOOGLE_GENAI_API_VERSION NO_COLOR OPENAI_API_VERSION
    SLACK_API_URL SSL_CERT_DIR SSL_CERT_FILE
"""
# Each passes its `**options` on to the other.
FORWARDS = {
    treadle.testing.assert_passes: treadle.testing.evaluate,
    treadle.testing.assert_replays: treadle.testing.replay,
    treadle.testing.Recorder.run_sync: treadle.testing.Recorder.run,
}


def is_promised(owner, name):
    return name[0] != "_" and name not in NOT_PROMISED.get(owner, "").split()


def options_of(function, options):
    """The names that a parameter `**options` takes."""
    if get_origin(options.annotation) is Unpack:
        return list(get_args(options.annotation)[0].__annotations__)
    others = [FORWARDS[function]] if function in FORWARDS else get_overloads(function)
    assert others or options.name != "options", f"Annotate the options of {function} with Unpack."
    found = (each for other in others for each in inspect.signature(other).parameters.values())
    return [each.name for each in found if each.kind is each.KEYWORD_ONLY]


def parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if is_promised(name, parameter.name):
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            place = f" at {position}" if parameter.kind < parameter.KEYWORD_ONLY else ""
            optional = "" if parameter.default is parameter.empty and not variadic else ", optional"
            yield f"{name}({parameter.name}{place}{optional})"
        if parameter.kind is parameter.VAR_KEYWORD:
            yield from (f"{name}({option}, optional)" for option in options_of(function, parameter))


def members(name, value):
    yield name
    if inspect.ismodule(value):
        for key, member in vars(value).items():
            if inspect.isclass(member) and member.__module__ == value.__name__ and key[0] != "_":
                yield from members(f"{name}.{key}", member)
    elif inspect.isfunction(value):
        yield from parameters(f"async {name}" if inspect.iscoroutinefunction(value) else name, value)
    elif inspect.isclass(value):
        if issubclass(value, BaseException):
            bases = (each.__name__ for each in value.__mro__[1:] if each.__name__ in treadle.__all__)
            yield from (f"{name} is a {base}" for base in bases)
            yield from parameters(name, value) if "__init__" in vars(value) else ()
        elif not getattr(value, "_is_protocol", False):
            yield from parameters(name, value)
        for key, member in inspect.getmembers_static(value):
            member = getattr(member, "__func__", member)
            if is_promised(name, key) and (inspect.isfunction(member) or isinstance(member, property)):
                yield from members(f"{name}.{key}", member)
    else:  # a union of protocols, as `Middleware` is
        for each in get_args(value):
            yield from members(name, each) if getattr(each, "_is_protocol", False) else ()


def python():
    for module in (treadle, treadle.testing):
        for name in module.__all__:
            yield from members(f"{module.__name__}.{name}", getattr(module, name))
    for name, value in GIVEN.items():
        yield from members(name, value)
    port = import_module("treadle.core.ports.tool")  # the first release's toolsets import from there
    names = ("Arguments", "Context", "Output", "Site", "Subjects", "Tool", "Toolbox", "Toolset")
    yield from (f"{port.__name__}.{name}" for name in names if hasattr(port, name))


def commands(name="treadle", group=main):
    context = click.Context(group)
    for each in group.list_commands(context):
        command = group.get_command(context, each)
        yield from (f"$ {name} {each} {flag}" for option in command.params for flag in option.opts)
        yield from commands(f"{name} {each}", command) if isinstance(command, click.Group) else ()


@cache
def openapi():
    return treadle.create_app(treadle.Service([], store=":memory:")).openapi()


def routes():
    document = openapi()

    def keys(schema):
        if "$ref" in schema:
            schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        yield from schema.get("properties", ())
        for inner in (*schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
            yield from keys(inner)

    def keys_in(body):
        return keys(body.get("content", {}).get("application/json", {}).get("schema", {}))

    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield (route := f"{method.upper()} {path}")
            given = (each for each in operation.get("parameters", ()) if each["in"] != "path")
            yield from (f"{route} takes the {each['in']} {each['name']}" for each in given)
            yield from (f"{route} takes {key}" for key in keys_in(operation.get("requestBody", {})))
            for status, response in operation["responses"].items():
                yield from (f"{route} gives {status} {key}" for key in keys_in(response) if status[0] == "2")


def files():
    """The keys of `limits`, `settings` and the like are the fields of a public class."""
    yield from (f"agent.md {key}" for key in KEYS)
    records = {
        "next_run": service.NextRun,
        "notify: link": service.LinkOptions,
        "profiles": Profile,
        "rate": service.Rate,
        "workspace": fields.Workspace,
    }
    for key, union in (("triggers", service.Trigger), ("deliver", service.Target)):
        for kind in get_args(union):
            records[f"{key}: {kind.__struct_fields__[0]}"] = kind
    yield from (f"agent.md {key}: {name}" for key, kind in records.items() for name in kind.__struct_fields__)
    yield from (f"agent.md tools: {name}" for name in (*BUILTINS, *control.BY_NAME))
    for name, kind in BUILTINS.items():
        options = getattr(import_module(f"treadle.tools.builtin.{name}"), kind).__dataclass_fields__
        yield from (f"agent.md tools: {name}: {option}" for option in options)
    yield from (f"agent.md tools: shell: sandbox: {option}" for option in sandbox._KEYS)
    yield from (f"cases.yaml {key}" for key in cases.KEYS)
    yield from (f"cases.yaml expect: {key}" for key in cases.Expect.__struct_fields__)


@cache
def strings_in_source():
    """Those that could name an environment variable."""
    sources = (file.read_text("utf-8") for file in Path(treadle.__file__).parent.rglob("*.py"))
    return {name for source in sources for name in re.findall(r'"([A-Z_]+)"', source)}


def variables():
    """Treadle's own, whether it reads them or gives them to a command, and those of others that it reads."""
    others = OTHERS_VARIABLES.split()
    names = {each for each in strings_in_source() if each.startswith("TREADLE_") or each in others}
    names |= {name for each in PROVIDERS.values() for name in (*each.keys, *each.addresses)}
    return (f"variable {name}{'*' * name.endswith('_')}" for name in names)


def facts():
    return {*python(), *commands(), *routes(), *files(), *variables()}


def released():
    return set(SNAPSHOT.read_text().splitlines())


def test_nothing_that_was_released_is_gone():
    assert sorted(released() - facts()) == []


def test_nothing_becomes_public_by_accident():
    assert sorted(facts() - released()) == []


def test_the_loss_of_an_option_a_flag_a_key_or_a_variable_is_noticed(monkeypatch):
    run = main.get_command(click.Context(main), "run")
    monkeypatch.setattr(run, "params", [each for each in run.params if "--dry-run" not in each.opts])
    monkeypatch.delitem(StartOptions.__annotations__, "run_id")
    monkeypatch.delitem(KEYS, "guard")
    monkeypatch.setitem(globals(), "strings_in_source", (strings_in_source() - {"TREADLE_URL"}).copy)
    assert released() - facts() == {
        "$ treadle run --dry-run",
        "agent.md guard",
        "async treadle.Agent.run(run_id, optional)",
        "treadle.Agent.run_sync(run_id, optional)",
        "treadle.Agent.stream(run_id, optional)",
        "variable TREADLE_URL",
    }


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(released() | facts())))
