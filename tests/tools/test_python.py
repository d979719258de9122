from __future__ import annotations

import asyncio
import contextvars
import datetime
import enum
import functools
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, TypedDict

import jsonschema
import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.toolbox import call

from treadle.core.errors import ConfigError, ToolError
from treadle.core.messages import Media, Text
from treadle.core.ports.tool import Context, Output
from treadle.tools.python import as_tool, tool
from treadle.tools.results import output_of
from treadle.tools.validation import validator_for
from treadle.util.threads import in_thread


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclass
class Book:
    title: str
    colour: Colour = Colour.RED


@dataclass
class Tree:
    children: list[Tree]


class Point(TypedDict):
    x: int


class Order(pydantic.BaseModel):
    count: int = pydantic.Field(gt=0)


@dataclass
class Guarded:
    size: Annotated[int, pydantic.Field(lt=10)]


def add(a: int, b: int = 2) -> int:
    """Add two numbers."""
    return a + b


def test_a_schema_comes_from_annotations_and_has_no_titles_or_references():
    def shelve(book: Book, where: Annotated[Literal["top", "low"], "Which shelf."] = "top"):
        """Shelve a book."""

    spec = as_tool(shelve).spec
    assert (spec.name, spec.description, spec.trusted, spec.idempotent) == (
        "shelve",
        "Shelve a book.",
        True,
        False,
    )
    colour = {"type": "string", "enum": ["blue", "red"], "default": "red"}
    assert spec.parameters == {
        "type": "object",
        "properties": {
            "book": {
                "type": "object",
                "properties": {"title": {"type": "string"}, "colour": colour},
                "required": ["title"],
            },
            "where": {
                "type": "string",
                "enum": ["low", "top"],
                "description": "Which shelf.",
                "default": "top",
            },
        },
        "required": ["book"],
        "additionalProperties": False,
    }


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    city: Where to\n        look.",
        ":param city: Where to look.",
        "Parameters\n----------\ncity : str\n    Where to look.",
    ],
)
def test_docstring_styles_describe_parameters(section):
    def weather(city: str): ...

    weather.__doc__ = f"Get the weather.\n\nIn Celsius.\n\n{section}"
    spec = as_tool(weather).spec
    assert spec.description == "Get the weather.\n\nIn Celsius."
    assert spec.parameters["properties"]["city"]["description"] == "Where to look."


@pytest.mark.parametrize(
    ("kind", "value", "expected", "wrong"),
    [
        (int, 2.0, 2, "2"),
        (Colour, "red", Colour.RED, "green"),
        (list[Book], [{"title": "a"}], [Book("a")], [{}]),
        (Tree, {"children": [{"children": []}]}, Tree([Tree([])]), {"children": [1]}),
        (Point, {"x": 1}, {"x": 1}, {"x": None}),
        (list[Order] | None, [{"count": 1}], [Order(count=1)], [{"count": 0}]),
        (Guarded, {"size": 1}, Guarded(1), {"size": 10}),
        (Book | Tree, {"children": []}, Tree([]), {}),
        (Path, "a/b", Path("a/b"), 1),
        (datetime.date, "2026-01-02", datetime.date(2026, 1, 2), "soon"),
        (dict[int, str], {"1": "a"}, {1: "a"}, {"x": "a"}),
        ({"type": "array", "items": {"type": "integer"}}, [1], [1], ["1"]),
    ],
)
def test_a_shape_converts_what_its_schema_describes_and_refuses_the_rest(kind, value, expected, wrong):
    shape = validator_for(kind)
    jsonschema.validate(value, shape.schema)
    converted = shape.convert(value)
    assert (converted, type(converted)) == (expected, type(expected))
    with pytest.raises(ToolError):
        shape.convert(wrong)


def test_a_bad_schema_is_a_config_error_and_a_remote_reference_is_never_followed(tmp_path):
    with pytest.raises(ConfigError, match=r"not a valid JSON Schema.*\$\.type"):
        validator_for({"type": "strng"})
    (tmp_path / "any.json").write_text("{}")
    with pytest.raises(ToolError, match="not part of it"):
        validator_for({"$ref": (tmp_path / "any.json").as_uri()}).convert(1)


def test_every_fault_in_the_arguments_is_named_at_once():
    def shelve(book: Book, colour: Colour, count: int): ...

    with pytest.raises(ToolError) as raised:
        as_tool(shelve).validate({"book": {"title": 1}, "colour": "green", "cuont": 1})
    for part in (
        "'count' is missing",
        "`book.title`",
        '["blue","red"]',
        "no argument 'cuont'. Did you mean 'count'?",
    ):
        assert part in str(raised.value)


@pytest.mark.parametrize(
    ("kind", "value", "fault"),
    [
        (list[Book] | None, [{"title": "a", "color": "blue"}], "at `a[0]`. Did you mean 'colour'? This"),
        (dict[str, tuple[int, Point]], {"k": [1, {"x": 1, "zz": 1}]}, "no field 'zz' - at `a.k[1]`. This"),
        (Tree, {"children": [{"children": [], "zz": 1}]}, "no field 'zz' - at `a.children[0]`"),
        (Book | Colour | list[int], {"title": "a", "zz": 1}, "no field 'zz'"),
    ],
)
def test_a_misspelt_field_inside_an_argument_is_refused_and_not_left_to_its_default(kind, value, fault):
    def take(a): ...

    take.__annotations__["a"] = kind
    with pytest.raises(ToolError) as raised:
        as_tool(take).validate({"a": value})
    assert fault in str(raised.value)


def test_a_tool_with_no_parameters_asks_for_empty_arguments():
    def sales(context: Context): ...

    with pytest.raises(ToolError, match=r"Call it again with empty arguments: \{\}"):
        as_tool(sales).validate({"date": "today"})


async def test_a_context_is_filled_in_and_the_model_cannot_see_or_set_it():
    def who(context: Context, greeting: str):
        return f"{greeting} {context}"

    made = as_tool(who)
    assert list(made.spec.parameters["properties"]) == ["greeting"]
    assert await made.call({"greeting": "hi"}, "ctx") == Output.of("hi ctx")
    with pytest.raises(ToolError, match="no argument 'context'"):
        made.validate({"greeting": "hi", "context": 1})


async def test_every_kind_of_callable_is_a_tool():
    class AddOne:
        async def __call__(self, a: int):
            """Add one."""
            return a + 1

        @tool(name="twice")
        def double(self, a: int):
            return a * 2

    def odd(a: int, b: int = 1, /, *rest, c: int = pydantic.Field(5, gt=0), **more: int):
        return a + b + c + sum(more.values())

    async def counting(a: int):
        for n in range(a):
            yield n

    hidden_async = functools.wraps(AddOne().__call__)(lambda a: AddOne()(a))
    cases = [
        (AddOne(), "add_one", "4"),
        (AddOne().double, "twice", "6"),
        (functools.partial(add, b=10), "add", "13"),
        (functools.cache(add), "add", "5"),
        (tool(name="neg")(lambda a: -a), "neg", "-3"),
        (tool(name="hidden")(hidden_async), "hidden", "4"),
        (odd, "odd", "9"),
        (counting, "counting", "[0,1,2]"),
    ]
    for function, name, result in cases:
        assert (as_tool(function).spec.name, await call(as_tool(function), a=3)) == (name, result)
    assert await call(as_tool(odd), a=1, d=100) == "107"
    assert list(as_tool(functools.partial(add, b=10)).spec.parameters["properties"]) == ["a"]


async def test_a_type_defined_beside_a_local_function_is_found():
    @dataclass
    class Local:
        x: int

    def get(value: Local) -> Missing:  # noqa: F821
        return value.x

    assert await call(as_tool(get), value={"x": 4}) == "4"


def test_the_decorator_sets_options_and_leaves_the_function_callable():
    marked = tool(name="plus", description="Sum.", idempotent=True, parallel=False, timeout=3)(add)
    made = as_tool(marked)
    assert marked(1, 2) == 3
    assert (made.spec.description, made.spec.idempotent, made.spec.parallel, made.timeout) == (
        "Sum.",
        True,
        False,
        3,
    )
    assert as_tool(marked) is made is as_tool(made)
    assert as_tool(add).spec.name == "add"


def test_a_function_that_cannot_be_described_is_refused_with_its_place():
    def unknown(a: Nowhere): ...  # noqa: F821
    def opaque(a: threading.Thread): ...

    for function, words in ((unknown, "type of 'a'"), (opaque, "Thread cannot be"), (lambda: 1, "name=")):
        with pytest.raises(ConfigError, match=rf"test_python.py:\d+: .*{words}"):
            as_tool(function)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (" as\nis ", " as\nis "),
        (None, "(no result)"),
        ("a\0b\ud800", r"a\x00b\ud800"),
        (b"a\xff\0", r"a\xff\x00"),
        (Decimal("1.10"), "1.10"),
        (datetime.datetime(2026, 1, 2, 3, 4), "2026-01-02T03:04:00"),
        (Book("é"), '{"title":"é","colour":"red"}'),
        (Order(count=1), '{"count":1}'),
        ({(1, 2): {"b", "a"}, None: float("nan")}, '{"[1, 2]":["a","b"],"None":"nan"}'),
        (object(), "<object object>"),
        (Path("a/b"), "a/b"),
    ],
)
async def test_any_result_becomes_stable_text(value, text):
    assert await call(as_tool(tool(name="give")(lambda: value))) == text


def test_media_passes_through_and_a_cycle_ends():
    image = Media("image/png", b"\x89PNG\r\n\x1a\n")
    assert output_of(["see", image]).content == (Text("see"), image)
    assert output_of(image.data).content == (image,)
    loop = []
    loop.append(loop)
    assert output_of(loop).content == Output.of('["…"]').content


leaves = (
    st.none()
    | st.floats()
    | st.integers()
    | st.binary()
    | st.decimals()
    | st.text(st.characters(exclude_categories=()))
)


@given(
    st.recursive(
        leaves,
        lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(), inner),
        max_leaves=8,
    )
)
def test_every_result_can_be_stored(value):
    output = output_of(value)
    assert msgspec.json.decode(msgspec.json.encode(output), type=Output) == output
    assert all("\0" not in part.text for part in output.content if isinstance(part, Text))


@pytest.mark.parametrize(
    "error",
    [SystemExit(), StopIteration(), GeneratorExit(), BaseException(), asyncio.CancelledError(), KeyError()],
)
async def test_whatever_a_tool_raises_arrives_as_an_ordinary_exception(error):
    def blocking():
        raise error

    async def awaiting():
        raise error

    for function in (blocking, awaiting):
        with pytest.raises(KeyError if isinstance(error, KeyError) else RuntimeError):
            await call(as_tool(function))


async def test_a_call_that_is_dropped_halfway_closes_quietly():
    async def pause():
        await asyncio.sleep(0)

    running = as_tool(pause).call({}, None)
    running.send(None)
    running.close()


async def test_many_blocking_calls_overlap_and_see_context_variables():
    barrier, variable = threading.Barrier(64), contextvars.ContextVar("variable")
    variable.set("set")

    def meet():
        barrier.wait(30)
        return variable.get()

    assert await asyncio.gather(*(call(as_tool(meet)) for _ in range(64))) == ["set"] * 64
    assert await in_thread(threading.get_ident) == await in_thread(threading.get_ident)


def test_ctrl_c_ends_a_program_whose_tool_is_blocked_and_no_heavy_package_was_loaded():
    program = """
import asyncio, signal, sys, threading
from treadle.tools.python import as_tool
import treadle.tools.builtin.files, treadle.tools.builtin.shell, treadle.tools.skills, treadle.tools.search
signal.signal(signal.SIGINT, signal.default_int_handler)
def block(a: int):
    "Wait."
    heavy = {"pydantic", "jsonschema", "docstring_parser", "tree_sitter", "ruamel", "pathspec"}
    heavy |= {"chardet", "wcmatch"}
    print(sorted(heavy & set(sys.modules)), flush=True)
    threading.Event().wait()
async def main():
    # With no handler of its own, the loop misses a signal that comes just as it begins to wait.
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)
    await as_tool(block).call({"a": 1}, None)
asyncio.run(main())
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        try:
            assert child.stdout.readline() == b"[]\n"
            child.send_signal(signal.SIGINT)
            assert child.wait(30) == -signal.SIGINT
        finally:
            child.kill()


async def test_a_blocked_tool_does_not_hold_the_loop_when_a_signal_outlasts_the_wait_in_place(monkeypatch):
    def block():
        time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return freed.wait(20)

    monkeypatch.setattr("treadle.util.threads._QUICK_SECONDS", 0.2)
    monkeypatch.setattr("treadle.util.threads._Job.quick", True)
    freed, before = threading.Event(), signal.signal(signal.SIGUSR1, lambda *_: time.sleep(0.3))
    asyncio.get_running_loop().call_soon(freed.set)
    try:
        assert await in_thread(block)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_datetime_names_its_format():
    moment = {"type": "string", "format": "date-time"}
    assert validator_for(datetime.datetime).schema == moment
    assert moment in validator_for(datetime.datetime | None).schema["anyOf"]
    assert validator_for(list[datetime.datetime]).schema["items"] == moment
    assert "format" not in str(validator_for(tuple[str, datetime.datetime]).schema["prefixItems"][0])
