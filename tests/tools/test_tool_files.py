"""A user's `tools.py`."""

import os
import sys

import pytest
from support.toolbox import call

from treadle.core.errors import ConfigError
from treadle.tools.python import load_function, load_tools


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def names(file, source):
    file.write_bytes(source if isinstance(source, bytes) else source.encode())
    return [tool.spec.name for tool in load_tools(file)]


def test_marked_functions_are_offered_or_else_the_public_ones_defined_there(tmp_path):
    source = "from os.path import join\nclass A: ...\ndef one(): ...\ndef _two(): ...\nsame = one\n"
    assert names(tmp_path / "tools.py", source) == ["one"]
    source += "from treadle.tools.python import tool\n@tool\ndef three(): ...\n"
    assert names(tmp_path / "tools.py", source) == ["three"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_loads(tmp_path, encoding):
    assert names(tmp_path / "tools.py", 'def one():\r\n\t"""Encoding é."""\r\n'.encode(encoding)) == ["one"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\ndef one(:", r"tools.py:2: "),
        ("\n\nimport not_installed_here", r"tools.py:3: ModuleNotFoundError"),
        ("raise SystemExit(1)", r"tools.py:1: SystemExit"),
        ("import socket\ndef one(a: socket.socket): ...", r"tools.py:2: tool 'one': parameter 'a'"),
        ("x = 1", "has no tools"),
    ],
)
def test_a_fault_names_its_file_and_line(tmp_path, source, message):
    with pytest.raises(ConfigError, match=message):
        names(tmp_path / "tools.py", source)


async def test_files_and_siblings_of_one_name_do_not_collide(tmp_path):
    tools = []
    for word in ("a", "b"):
        (tmp_path / word).mkdir()
        (tmp_path / word / "words.py").write_text(f"WORD = {word!r}")
        (tmp_path / word / "tools.py").write_text("import words\ndef say(): return words.WORD")
        tools += load_tools(tmp_path / word / "tools.py")
    assert [await call(tool) for tool in tools] == ["a", "b"]


def test_an_edit_of_equal_length_within_one_second_is_seen(tmp_path):
    file, sibling = tmp_path / "tools.py", tmp_path / "edited_sibling.py"
    for n, (own, other) in enumerate([(1, 1), (2, 1), (2, 2)]):
        file.write_text(f"from edited_sibling import N\ndef get(): return {own}, N")
        sibling.write_text(f"N = {other}")
        os.utime(sibling, ns=(n, n))
        assert load_function(file, "get")() == (own, other)
    assert load_function(file, "get") is load_function(file, "get")
    with pytest.raises(ConfigError, match=r"no function 'gett'\. Did you mean 'get'"):
        load_function(file, "gett")
