"""The numbers in docs/limits.md are the code's.

Each is followed by a comment such as `<!-- core MOST_CALLS -->`: the start of a path in the package, and a
name that has that value there. So a constant can move within its folder, or gain an underscore.
"""

import ast
import re
from functools import cache
from pathlib import Path

import treadle

PACKAGE = Path(treadle.__file__).parent
PAGE = (Path(__file__).parents[1] / "docs" / "limits.md").read_text("utf-8")
ROWS = [line for line in PAGE.splitlines() if line.startswith("|")]

STATED = re.compile(r"(?:`([^`]+)`|(\d[\d,]*) ?([A-Za-z%]*)) <!-- (\S+) (\w+) -->")
UNITS = {"KB": 10**3, "MB": 10**6, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "%": 0.01}
UNITS |= {"minutes": 60, "hour": 3600, "hours": 3600, "days": 86400}


def bindings(node):
    """The names that a node gives values to, as a constant, a field, a default, an option or a key."""
    match node:
        case ast.Assign([ast.Tuple(names)], ast.Tuple(values)):
            return [(ast.unparse(name), value) for name, value in zip(names, values, strict=False)]
        case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
            return [(name, value)]
        case ast.keyword(str(name), value) | ast.Call(args=[ast.Constant(str(name)), value]):
            return [(name, value)]
        case ast.Dict(keys, values):
            return [(str(getattr(key, "value", "")), value) for key, value in zip(keys, values, strict=True)]
        case ast.arguments():
            pairs = [*zip(node.args[::-1], node.defaults[::-1], strict=False)]
            pairs += zip(node.kwonlyargs, node.kw_defaults, strict=True)
            return [(parameter.arg, value) for parameter, value in pairs]
    return []


@cache
def sources():
    return {file.relative_to(PACKAGE).as_posix(): file.read_text("utf-8") for file in PACKAGE.rglob("*.py")}


@cache
def named_values(source):
    return [
        (name.lstrip("_"), value)
        for node in ast.walk(ast.parse(source))
        for name, value in bindings(node)
        if value
    ]


def is_arithmetic(value):
    return all(isinstance(part, ast.Constant | ast.BinOp | ast.operator) for part in ast.walk(value))


def values_of(name, path):
    named = [source for file, source in sources().items() if file.startswith(path) and name in source]
    values = [value for source in named for found, value in named_values(source) if found == name]
    return [eval(ast.unparse(value)) for value in values if is_arithmetic(value)]


def test_each_stated_limit_has_that_value_in_the_code():
    wrong = []
    for text, number, unit, path, name in STATED.findall(PAGE):
        stated = text or int(number.replace(",", "")) * UNITS.get(unit, 1)
        if stated not in (values := values_of(name, path)):
            wrong.append(f"{name} in {path}: the page has {stated}, and the code {values or 'no such name'}")
    assert not wrong, "\n".join(wrong)


def test_each_limit_says_where_the_code_has_it():
    for row in ROWS:
        value = row.split("|")[2]
        assert not re.search(r"\d", value) or "<!--" in value, row
        assert len(STATED.findall(row)) == row.count("<!--"), row
