"""Each parser on seeded nonsense, which it reads or refuses in words, and on inputs that once broke it."""

import base64
import os
import random
import re
import warnings
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import mcp_types
import pytest
from support.toolbox import opened

from treadle import MCP, Agent, ConfigError, Runs, ToolError
from treadle import events as e
from treadle.core.messages import ToolSpec, text_of
from treadle.core.ports.tool import Tool
from treadle.core.sandbox import host_of
from treadle.testing import ScriptedModel, call
from treadle.tools.builtin.fetch import Fetch
from treadle.tools.builtin.files import Files
from treadle.tools.builtin.files.editing import Change, edited
from treadle.tools.builtin.html_text import readable
from treadle.tools.builtin.shell import bash
from treadle.tools.builtin.shell.bash import subjects_of
from treadle.tools.builtin.shell.mentions import mentions, scripts
from treadle.tools.code.signatures import with_signatures
from treadle.tools.control import BY_NAME
from treadle.tools.mcp.content import output_of
from treadle.tools.skills.skillfile import find_skills
from treadle.tools.validation import BrokenSchema, validator_for
from treadle.util.markdown import markdown

ODD = ["\0", "\ud800", "\ufeff", "\xa0", "é", "\r\n", "\n", "\t", " ", "\\", '"', "'", "9" * 5000]
KEYWORDS = "type properties items anyOf oneOf enum $ref $defs $schema $id required pattern multipleOf a"
VALUES = ["object", "array", "string", "#", "#/$defs/a", "#/required", "(", "http://[", None, True, 1.5, -1]


def shell(text):
    assert subjects_of(text).parts
    assert not any("\0" in os.path.basename(path) for path in mentions(text) + scripts(text))


def page(text):
    readable(text, "http://a.test/")


def host(text):
    if found := host_of(text):
        assert host_of(str(found)) == found.overlap(found) == found


def skill(text):
    Path("SKILL.md").write_bytes(f"---\n{text}\n---\nSteps.".encode(errors="replace"))
    found = find_skills(["."], lambda warning: None).values()
    assert all(b"\0" not in (each.name + each.description).encode() for each in found)


def mcp_config(text):
    assert isinstance(MCP({"a": {"command": text, "cwd": text, "args": [text]}}).secrets, tuple)


def edit(text):
    (file := Path("a")).write_bytes(data := f"{text}\nold\n".encode("cp1252", "replace"))
    change = edited(file, "a", "old", "new", False, "")
    assert (change.data(), "+new\n" in change.diff()) == (data.replace(b"old", b"new"), True)


PIECES = {
    shell: "rm ¦a¦cd ¦;¦|¦&&¦$(¦)¦`¦$x¦${¦}¦<<E\n¦E\n¦>¦sudo ¦env -S ¦xargs -I ¦bash -c ¦find -exec ¦~",
    page: '<p>¦<a href="¦</a>¦">¦<pre>¦</pre>¦<¦>¦<!--¦<![¦[¦&#¦;¦a¦<li>¦<td>¦<svg>¦<img alt=¦//[¦</',
    host: "a¦.¦*¦*.¦:¦[¦]¦::1¦127.0.0.1¦80¦0¦ffff¦%¦@¦A",
    skill: 'name: ¦description: ¦a¦\n¦: ¦- ¦[¦]¦{¦&a ¦*a¦? ¦|¦ #¦"\\0"¦"\\UFFFFFFFF"¦!!¦%YAML 9.9\n',
    mcp_config: "a¦~¦/¦${¦}¦env:¦input:¦:-¦--token ¦=¦http://¦@",
    edit: "José ¦a,b\n¦\r¦+AGE-¦\x1b$B¦~{¦ÿþ",
    markdown: "*¦_¦`¦[¦](¦)¦![¦http://a.test/¦<¦>¦|¦-|-\n¦- ¦1. ¦# ¦a",
}


def nonsense(chance, pieces):
    return "".join(
        chance.choice(pieces if chance.random() < 0.9 else ODD) for _ in range(chance.randrange(12))
    )


@pytest.mark.parametrize("parse", PIECES, ids=lambda parse: parse.__name__)
def test_nonsense_is_read_or_refused_in_words(parse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chance = random.Random(1)
    for _ in range(100):
        with suppress(ConfigError, ToolError):
            parse(nonsense(chance, PIECES[parse].split("¦")))


def described(parameters, result):
    tool = Tool(ToolSpec("find", "", parameters), None, returns=lambda: result)
    return with_signatures([*BY_NAME["code"], tool])[1].spec.description


def test_any_schema_of_a_server_is_described_and_is_applied_or_refused_in_words():
    def value(depth):
        if not depth or chance.random() < 0.3:
            return chance.choice(VALUES)
        return [value(depth - 1)] if chance.random() < 0.3 else schema(depth - 1)

    def schema(depth):
        return {key: value(depth) for key in chance.sample(KEYWORDS.split(), 2)}

    chance = random.Random(1)
    for _ in range(500):
        assert "async def find(" in described(schema(3), schema(3))
        with suppress(ConfigError, ToolError):
            validator_for(schema(1)).convert(value(2))


def test_a_schema_that_refers_to_what_is_no_schema_is_broken():
    with pytest.raises(BrokenSchema, match="cannot be applied"):
        validator_for({"required": ["a"], "$ref": "#/required"}).convert({"a": 1})


def test_types_that_refer_to_each_other_do_not_multiply():
    node = {"type": "object", "properties": {f"to{n}": {"$ref": "#/$defs/Node"} for n in range(200)}}
    assert described({}, {"$defs": {"Node": node}, "$ref": "#/$defs/Node"}).endswith("find() -> dict")


async def test_an_address_that_cannot_be_parsed_is_refused_at_the_gate(tmp_path):
    async with opened(Fetch(), tmp_path) as box:
        for url in ("http://::1@%xn--:%[*].::180@", "http://[::1xn--*.]#.a", "http://xn--" + "8" * 10**6):
            with pytest.raises(ToolError, match=r"is not a full|at most 16,000"):
                box.tools["fetch"].subjects({"url": url})


@pytest.mark.parametrize(
    "rest", ["# " + "|" * 4001, "#" * 50_000, ")" * 48_000], ids=["pipes", "size", "time"]
)
def test_a_line_that_is_not_read_may_change_any_file_that_it_names(monkeypatch, rest):
    monkeypatch.setattr(bash, "_MAX_SECONDS", 0.05)
    assert "agent.md" in mentions(f"ls\necho x > agent.md\n{rest}")


def test_a_line_that_is_slow_to_parse_is_unclear(monkeypatch):
    with monkeypatch.context() as hurried:
        hurried.setattr(bash, "_MAX_SECONDS", 0.05)
        for line in ("a|" * 24_000 + '"', "ls;" + ")" * 48_000):
            assert (subjects_of(line).parts, subjects_of(line).unclear) == ((line,), True)
        # Only the grammar's time counts, and not the longer time that it takes to go through its nodes.
        hurried.setattr(bash, "_MAX_SECONDS", 0.5)
        hurried.setattr(bash, "_is_unclear", each_node := Mock(return_value=False))
        hurried.setattr(bash, "time", Mock(thread_time=lambda: each_node.call_count))
        assert "rm x" in subjects_of(f"sh -c '{'ls;' * 300}rm x'").aliases
    assert not subjects_of("cat <<E\n" + "| a | b |\n" * 1000 + "E").unclear


def test_the_paths_that_are_guessed_of_a_line_are_bounded():
    line = "".join(f"cd d{n}; rm $x{n}; " for n in range(300))
    paths = mentions(line)
    assert ("d0/d299" in paths, len(paths)) == (True, 20_000)
    assert mentions("echo > ~\0") == ["~\\x00"]


@pytest.mark.parametrize("odd", ["<![[x]>", f"<!-- -->&#{'9' * 5000};"], ids=["section", "number"])
def test_a_page_is_read_past_odd_markup(odd):
    assert readable(f"<p>One</p>{odd}<p>Two</p>", "").replace("\ufffd", "").split() == ["One", "Two"]


def test_a_skills_aliases_are_not_spelt_out_and_may_be_defined_twice(tmp_path):
    levels = [f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]" for n in range(1, 14)]
    front = ["name: &k0 a", "description: &k0 Greets.", *levels, "disable-model-invocation: *k13"]
    (tmp_path / "SKILL.md").write_text("\n".join(["---", *front, "---"]))
    with warnings.catch_warnings(action="error"):
        assert find_skills([tmp_path], lambda warning: None)["a"].description == "Greets."


@pytest.mark.parametrize("line", ["bin\\", "!", "[z-a]", "[[:digit:]]", "********[b]"])
async def test_one_bad_line_does_not_switch_off_a_gitignore(tmp_path, line):
    for name, text in {".gitignore": f"{line}\n*.log\n", "a.log": "", "z" * 60: "", "a.txt": ""}.items():
        (tmp_path / name).write_text(text)
    async with opened(Files(), tmp_path) as box:
        assert await box("glob_files", pattern="a.*") == "a.txt"


def test_a_huge_file_that_is_replaced_by_a_small_one_is_not_compared_line_by_line():
    old, new = (
        "".join(f"{n * step % 110}\n" for n in range(1, size)) for step, size in ((7, 20_000), (1, 3000))
    )
    assert Change(Path("a"), "a", new, old).diff().count("@@ -") == 1


def test_a_servers_file_is_read_in_its_own_encoding():
    blob = base64.b64encode("Name\nJosé Müller, Köln\n".encode("cp1252")).decode()
    block = {"type": "resource", "resource": {"uri": "file:///a.csv", "mimeType": "text/csv", "blob": blob}}
    output = output_of(mcp_types.CallToolResult.model_validate({"content": [block]}))
    assert re.fullmatch(r"Name\nJosé Müller, Köln\n\n\[Read as \S+ \(a guess\)\.]", text_of(output.content))


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("[10**4000] * 20_000", "output may be at most"),
        ("await count(n=[10**4000] * 20_000)", "arguments are at most"),
        ("from decimal import Decimal\nawait count(n=Decimal('1e900000'))", "Expected `int`, got `str`"),
        ("_tool_calls_.append(10**5000)\nx = count(n=1)", "did not await its call of count, so"),
    ],
)
async def test_a_scripts_vast_numbers_are_never_written_out(code, said):
    def count(n: int) -> int:
        return n

    outcome = await Agent(ScriptedModel(call("run_code", code=code), "Done."), tools=["code", count]).run(
        "Go"
    )
    *_, result = (each for each in await Runs().events(outcome.run) if isinstance(each, e.CallFinished))
    assert (result.status, said in text_of(result.content)) == ("error", True)


def test_a_skill_that_is_nested_too_deeply_is_left_out(tmp_path):
    (tmp_path / "SKILL.md").write_text(f"---\n{'{' * 19_000}\n---\n")
    assert find_skills([tmp_path], (said := []).append) == {}
    assert "nested too deeply" in said[0]
