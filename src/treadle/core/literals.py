"""The literals that a script passes to a tool, which the guard lets vouch for a value.

Untrusted text could name any literal of a script: a sender that it filters out, a key, a page that it reads.
So one counts only for a parameter that it can reach, directly or through names, containers and functions.
What is not followed here vouches for nothing, and a person is asked.
"""

import ast
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache

import msgspec
from msgspec import Struct

_PASSES_ON = {"dict", "enumerate", "list", "reversed", "set", "sorted", "str", "tuple", "zip"}
_ADDS = {"add", "append", "extend", "update"}

Source = tuple[ast.AST | str | None, bool]  # an expression or a name, and whether it is passed on whole
Calls = defaultdict[str, list[ast.Call]]  # by the function's name


class Literals(Struct, frozen=True):
    values: frozenset[str] = frozenset()  # text as it is, and any other as JSON
    texts: tuple[str, ...] = ()  # with those that are only a part of a value, as in an f-string


@lru_cache(maxsize=256)  # a script may make the same call thousands of times
def passed_to(code: str, function: str, position: int, parameter: str) -> Literals:
    try:
        with warnings.catch_warnings(action="ignore"):  # such as of an unknown escape
            nodes = list(ast.walk(ast.parse(code)))
        calls = _calls(nodes)
        given = (each for call in calls[function] for each in _given(call, position, parameter))
        return _reached(given, _bindings(nodes, calls))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return Literals()


def _calls(nodes: list[ast.AST]) -> Calls:
    calls: Calls = defaultdict(list)
    for node in nodes:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            calls[node.func.id].append(node)
    return calls


def _given(call: ast.Call, position: int, parameter: str) -> list[ast.expr]:
    unpacked = [each for each in call.args if isinstance(each, ast.Starred)]
    named = [each.value for each in call.keywords if each.arg in (parameter, None)]
    return [*call.args[position : position + 1], *unpacked, *named]


def _bindings(nodes: list[ast.AST], calls: Calls) -> dict[str, list[Source]]:
    """All that each name may be given, in any scope. What a function returns is under `name()`."""
    bound: defaultdict[str, list[Source]] = defaultdict(list)

    def bind(target: ast.expr, value: ast.expr | None, whole: bool = True) -> None:
        match target:
            case ast.Name(name):
                bound[name].append((value, whole))
            case ast.Subscript(inner) | ast.Attribute(inner) | ast.Starred(inner):
                bind(inner, value, whole)
            case ast.Tuple(items) | ast.List(items):
                for item in items:
                    bind(item, value, whole)

    for node in nodes:
        match node:
            case ast.Assign(targets, value):
                bind(ast.Tuple(targets), value)
            case ast.AnnAssign(target, _, given):
                bind(target, given)
            case ast.NamedExpr(target, value) | ast.For(target, value) | ast.comprehension(target, value):
                bind(target, value)
            case ast.AugAssign(target, _, value):
                bind(target, value, whole=False)
            case ast.Call(ast.Attribute(target, method), [value]) if method in _ADDS:
                bind(target, value)
            case ast.FunctionDef(name, signature) | ast.AsyncFunctionDef(name, signature):
                returns = (each.value for each in ast.walk(node) if isinstance(each, ast.Return))
                bound[f"{name}()"] += ((each, True) for each in returns)
                for parameter, value in _passed_in(signature, calls[name]):
                    bound[parameter].append((value, True))
    return bound


def _passed_in(signature: ast.arguments, calls: list[ast.Call]) -> Iterator[tuple[str, ast.expr]]:
    ordered = [*signature.posonlyargs, *signature.args]
    defaults = [*[None] * (len(ordered) - len(signature.defaults)), *signature.defaults]
    every = zip([*ordered, *signature.kwonlyargs], [*defaults, *signature.kw_defaults], strict=True)
    for position, (parameter, default) in enumerate(every):
        given = (each for call in calls for each in _given(call, position, parameter.arg))
        yield from ((parameter.arg, each) for each in (default, *given) if each is not None)


def _reached(given: Iterable[ast.expr], bound: dict[str, list[Source]]) -> Literals:
    left: list[Source] = [(each, True) for each in given]
    seen, values, texts = set(), set(), set()
    while left:
        if (source := left.pop()) in seen:
            continue
        seen.add(source)
        match source:
            case ast.Constant(str(text)), whole:
                texts.add(text)
                values.update([text] if whole else [])
            case ast.Constant(int(number) | float(number)), True:
                values.add(msgspec.json.encode(number).decode())
            case node, whole:
                left += _sources(node, whole, bound)
    return Literals(frozenset(values), tuple(texts))


def _sources(node: ast.AST | str | None, whole: bool, bound: dict[str, list[Source]]) -> list[Source]:
    """Where an expression's value may come from. A condition or an index only chooses, and is left out."""
    inner: list[ast.expr | None] = []
    match node:
        case str(name):  # a source of its own, so that it is followed once however often it is used
            return [(each, whole and as_it_is) for each, as_it_is in bound.get(name, ())]
        case ast.Name(name):
            return [(name, whole)]
        case ast.Call(ast.Name(name)) if f"{name}()" in bound:
            return [(f"{name}()", whole)]
        case ast.JoinedStr(parts):
            return [(each, False) for each in parts]
        case ast.BinOp(first, _, second):
            return [(first, False), (second, False)]
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return [(each, True) for each in items]
        case ast.Dict(keys, items):
            inner = [*keys, *items]
        case ast.BoolOp(_, items) | ast.Call(ast.Attribute(_, "join"), items):
            inner = [*items]
        case ast.Call(ast.Name(name), items, named) if name in _PASSES_ON:
            inner = [*items, *(each.value for each in named if name == "dict")]
        case ast.Call(ast.Attribute(owner, method), items):
            inner = [owner, *(items[1:] if method == "get" else ())]
        case ast.IfExp(_, first, second) | ast.DictComp(first, second):
            inner = [first, second]
        case ast.ListComp(value) | ast.SetComp(value) | ast.GeneratorExp(value) | ast.FormattedValue(value):
            inner = [value]
        case ast.Subscript(value) | ast.Attribute(value) | ast.Starred(value) | ast.Await(value):
            inner = [value]
    return [(each, whole) for each in inner]
