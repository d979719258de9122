import os
import subprocess
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.toolbox import opened

from treadle.core.errors import ConfigError, ToolError
from treadle.core.messages import Media
from treadle.tools.builtin import builtin
from treadle.tools.builtin.files import Files
from treadle.tools.builtin.files.editing import Change, edited


@pytest.fixture
def root(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
async def files(root):
    async with opened(Files(hide=[".env", "keys/"]), root, hidden=[root / "journal.db"]) as box:
        yield box


def put(root, contents):
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


async def test_reading_is_trusted_and_writing_is_not(files, root):
    assert {name for name, tool in files.tools.items() if not tool.spec.trusted} == {
        "write_file",
        "edit_file",
    }
    assert {name for name, tool in files.tools.items() if not tool.spec.parallel} == {
        "write_file",
        "edit_file",
    }
    async with opened(builtin("files", {"read_only": True}), root) as box:
        assert list(box.tools) == ["read_file", "list_files", "glob_files", "search_files"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("files", {"readonly": True}, "Did you mean 'read_only'"),
        ("files", {"hide": "{a,b}" * 7}, "cannot hide"),
        ("shell", {"sandbox": "maybe"}, "sandbox"),
        ("shell", ["sandbox"], "must be a mapping"),
        ("fetch", {"allow": ["http://wiki:80"]}, "no scheme or port"),
        ("memory", {"a": 1}, "takes none"),
    ],
)
def test_a_bad_option_is_a_config_error(name, options, message):
    assert builtin("other") is None
    with pytest.raises(ConfigError, match=message):
        builtin(name, options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
async def test_a_range_is_read_in_any_encoding(files, root, encoding):
    (root / "a").write_bytes("one\r\ntwö\r\nthree\r\n".encode(encoding))
    assert await files("read_file", path="a") == "one\ntwö\nthree\n"
    assert (
        await files("read_file", path="a", offset=2, limit=1)
        == "twö\n[Lines 2 to 2. There is more: use offset=3.]"
    )
    assert await files("search_files", pattern="ö$") == "a:2: twö"
    with pytest.raises(ToolError, match="only 3 lines"):
        await files("read_file", path="a", offset=9)


async def test_an_image_is_media(files, root):
    (root / "a.png").write_bytes(png := b"\x89PNG\r\n\x1a\n\0")
    assert (await files.tools["read_file"].call({"path": "a.png"}, None)).content == (
        Media("image/png", png, "a.png"),
    )


async def test_pipes_and_huge_files_cannot_hang_a_call(files, root):
    os.mkfifo(root / "pipe")
    with (root / "huge").open("wb") as file:
        file.truncate(50_000_000_000)
    put(root, {"long": "x" * 1_000_000})
    for tool, arguments in (
        ("read_file", {}),
        ("write_file", {"content": ""}),
        ("edit_file", {"old": "a", "new": "b"}),
    ):
        with pytest.raises(ToolError, match="pipe, socket or device"):
            await files(tool, path="pipe", **arguments)
    with pytest.raises(ToolError, match="binary"):
        await files("read_file", path="huge")
    assert len(await files("read_file", path="long")) < 101_000
    assert await files("search_files", pattern="y") == "No lines match."


async def test_a_pathological_pattern_is_stopped(files, root, monkeypatch):
    put(root, {"a" * 200: "a" * 60 + "!"})
    with pytest.raises(ToolError, match="not a valid regular expression"):
        await files("search_files", pattern="(")
    assert await files("glob_files", pattern="**/" * 30 + "*a" * 30 + "b") == "No files match."
    monkeypatch.setattr("treadle.tools.builtin.files.toolset.SEARCH_SECONDS", 0.3)
    with pytest.raises(ToolError, match="Simplify the pattern"):
        await files("search_files", pattern="(a+)+$")


@pytest.mark.parametrize(
    "path",
    [
        "../out/secret",
        "{out}/secret",
        "link",
        "dir/secret",
        "dir/new",
        "dangling",
        "loop/../link",
        "../work2/a",
        "a\0b",
        "journal.db",
        "JOURNAL.DB",
        "to-journal",
        ".env",
        "sub/.env",
        "keys/a",
    ],
)
async def test_nothing_outside_the_workspace_or_hidden_is_touched(files, root, tmp_path, path):
    put(tmp_path, {"out/secret": "SECRET"})
    put(root, dict.fromkeys(["journal.db", ".env", "sub/.env", "keys/a"], "SECRET"))
    links = {
        "link": "../out/secret",
        "dir": "../out",
        "dangling": "../out/new",
        "loop": "loop",
        "to-journal": "journal.db",
    }
    for name, target in links.items():
        (root / name).symlink_to(target)
    path = path.format(out=tmp_path / "out")
    calls = {
        "read_file": {},
        "write_file": {"content": "x"},
        "edit_file": {"old": "S", "new": "x"},
        "list_files": {},
        "search_files": {"pattern": "."},
        "glob_files": {"pattern": "*"},
    }
    for tool, arguments in calls.items():
        with pytest.raises(ToolError, match=r"outside the workspace|hidden from tools|not a path"):
            await files(tool, path=path, **arguments)
    assert os.listdir(tmp_path / "out") == ["secret"]
    assert await files("glob_files", pattern="*") == "No files match."
    assert not {"journal.db", ".env", "keys/"} & set((await files("list_files")).splitlines())


@pytest.mark.parametrize("path", ["secret", "./a/../secret", "link", "{root}/secret"])
async def test_rules_see_where_a_path_really_leads(files, root, path):
    (root / "link").symlink_to("secret")
    for tool in ("read_file", "write_file"):
        assert files.tools[tool].subjects({"path": path.format(root=root)}).parts == ("secret",)
    assert "link" in files.tools["read_file"].subjects({"path": "link"}).aliases


async def test_finding_skips_what_git_ignores(files, root):
    put(root, {".gitignore": "build/\n*.log\n", "src/.gitignore": "!keep.log\n"})
    put(
        root,
        dict.fromkeys(
            ["a.py", "src/b.py", "src/c.js", "src/keep.log", "src/x.log", "build/d.py", ".git/e.py"], "Hit"
        ),
    )
    assert await files("glob_files", pattern="*.py") == "a.py\nsrc/b.py"
    assert await files("glob_files", pattern="src/**/*.{js,log}") == "src/c.js\nsrc/keep.log"
    assert await files("glob_files", pattern="./*.py") == "a.py"
    assert await files("glob_files", pattern="*", path="build") == "build/d.py"
    assert await files("search_files", pattern="hit", glob="*.js", ignore_case=True) == "src/c.js:1: Hit"
    assert await files("list_files") == ".git/\n.gitignore\na.py\nbuild/\nsrc/"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"\xef\xbb\xbfa\r\nb\r\nc", b"\xef\xbb\xbfx\r\ny\r\nc"),
        ("a\r\nb\r\nc".encode("utf-16"), "x\r\ny\r\nc".encode("utf-16")),
        ("\ufeffa\nb\nc".encode("utf-16-be"), "\ufeffx\ny\nc".encode("utf-16-be")),
        (b"1\r\n2\n3\na\r\nb\n4\r\n5\n", b"1\r\n2\n3\nx\ny\n4\r\n5\n"),
        (b"caf\xe9\na\nb\n", b"caf\xe9\nx\ny\n"),
    ],
)
async def test_an_edit_keeps_line_ends_encoding_and_mode(files, root, before, after):
    (file := root / "run.sh").write_bytes(before)
    file.chmod(0o750)
    await files("edit_file", path="run.sh", old="a\nb", new="x\ny")
    assert (file.read_bytes(), file.stat().st_mode & 0o777, os.listdir(root)) == (after, 0o750, ["run.sh"])


async def test_an_edit_never_mixes_two_encodings(files, root):
    (root / "latin").write_bytes(b"caf\xe9 x")
    with pytest.raises(ToolError, match="not UTF-8"):
        await files("edit_file", path="latin", old="x", new="é")
    assert (root / "latin").read_bytes() == b"caf\xe9 x"
    (root / "stray").write_bytes("éé x".encode() + b"\xff")
    await files("edit_file", path="stray", old="x", new="é", encoding="utf-8")
    assert (root / "stray").read_bytes() == "éé é".encode() + b"\xff"


PEOPLE = "name;city\r\nFrançois Lefèvre;Besançon\r\nJosé Müller;Köln\r\n"
GUESS = "\n[Encoding: cp1252 (a guess). To correct it, set `encoding`.]"


@pytest.mark.parametrize("rows", [0, 100_000])
async def test_a_windows_1252_file_is_read_and_searched_and_the_guess_is_named(files, root, rows):
    (root / "a.csv").write_bytes(("Ann;Leeds\r\n" * rows + PEOPLE).encode("cp1252"))
    assert await files("read_file", path="a.csv", offset=rows + 3) == f"José Müller;Köln\n{GUESS}"
    note = "\n[Read by a guess: a.csv as cp1252. To correct it, set `encoding`.]"
    assert await files("search_files", pattern="Müller") == f"a.csv:{rows + 3}: José Müller;Köln{note}"
    assert await files("search_files", pattern="Ωmega") == f"No lines match.{note}"


async def test_an_edit_and_a_write_keep_a_guessed_encoding(files, root):
    (file := root / "a.csv").write_bytes(PEOPLE.encode("cp1252"))
    assert await files("edit_file", path="a.csv", old="Köln", new="Málaga") == f"Edited a.csv.{GUESS}"
    assert file.read_bytes() == PEOPLE.replace("Köln", "Málaga").encode("cp1252")
    file.write_bytes(PEOPLE.encode("cp1252"))
    with pytest.raises(ToolError, match=r"cp1252 \(a guess\) has no '山'"):
        files.tools["write_file"].preview({"path": "a.csv", "content": "山"})
    with pytest.raises(ToolError, match="has no '山'"):
        await files("write_file", path="a.csv", content="山")
    assert file.read_bytes() == PEOPLE.encode("cp1252")
    assert await files("write_file", path="a.csv", content="Zoë;Málaga\n") == f"Replaced a.csv.{GUESS}"
    assert file.read_bytes() == "Zoë;Málaga\r\n".encode("cp1252")


async def test_a_letter_that_a_wrong_guess_lacks_is_written_once_the_encoding_is_stated(files, root):
    (file := root / "a.csv").write_bytes(data := "name,x\r\nJosé Müller,1\r\n".encode("cp1252"))
    with pytest.raises(ToolError, match=r"a guess.* has no 'ã'.*correct `encoding`"):
        await files("edit_file", path="a.csv", old="José", new="João")
    assert file.read_bytes() == data
    await files("edit_file", path="a.csv", old="José", new="João", encoding="cp1252")
    assert file.read_bytes().decode("cp1252") == "name,x\r\nJoão Müller,1\r\n"


async def test_writing_back_what_was_read_restores_the_bytes_even_on_a_wrong_guess(files, root):
    (file := root / "a").write_bytes(data := "Straße; Köln; ½\r\n".encode("cp850"))
    text, _, note = (await files("read_file", path="a")).rpartition("\n")
    assert "a guess" in note
    await files("write_file", path="a", content=text)
    assert file.read_bytes() == data


@settings(max_examples=60, deadline=None)
@given(st.binary(max_size=30).filter(lambda data: b"old" not in data))
def test_an_edit_changes_no_other_byte_whatever_the_guess(tmp_path, data):
    (file := tmp_path / "a").write_bytes(data + b"\nold\n")
    with suppress(ToolError):
        edited(file, "a", "old", "new", False, "").save()
    assert file.read_bytes() in (data + b"\nold\n", data + b"\nnew\n")


async def test_the_caller_can_state_an_encoding(files, root):
    (file := root / "a").write_bytes("Straße".encode("cp850"))
    assert await files("read_file", path="a", encoding="cp850") == "Straße"
    assert "bytes that are not utf-8" in await files("read_file", path="a", encoding="UTF8")
    assert await files("search_files", pattern="ß", encoding="cp850") == "a:1: Straße"
    assert await files("edit_file", path="a", old="aße", new="äßchen", encoding="cp850") == "Edited a."
    assert file.read_bytes() == "Sträßchen".encode("cp850")
    for encoding in ("utf-8", "utf-16", "cp1252", "utf-8-sig"):
        await files("write_file", path="a", content="Straße", encoding=encoding)
        assert file.read_bytes() == "Straße".encode(encoding)


@pytest.mark.parametrize("encoding", ["klingon", "base64", "punycode", "a\0"])
async def test_an_unknown_encoding_is_refused(files, root, encoding):
    put(root, {"a": "x"})
    calls = {
        "read_file": {},
        "search_files": {"pattern": "x"},
        "write_file": {"content": "y"},
        "edit_file": {"old": "x", "new": "y"},
    }
    for tool, arguments in calls.items():
        with pytest.raises(ToolError, match="There is no encoding"):
            await files(tool, path="a", encoding=encoding, **arguments)


@pytest.mark.parametrize("text", ["1+AGE-2 +ZeVnLIqe-", "\x1b[31mé\x1b[0m", "# coding: latin-1\né", "\ufffd"])
async def test_valid_utf8_is_always_read_as_utf8(files, root, text):
    (root / "a").write_bytes(text.encode())
    assert await files("read_file", path="a") == text


async def test_a_search_imports_nothing_from_the_workspace(files, root, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ".")
    put(root, dict.fromkeys(["chardet.py", "json.py", "treadle.py"], "raise SystemExit(1)"))
    (root / "a.csv").write_bytes(PEOPLE.encode("cp1252"))
    assert (await files("search_files", pattern="Köln")).startswith("a.csv:3: José")


@pytest.mark.parametrize("path", [".. /.env", "keys/. ", "\u200b/.env"])
async def test_a_name_that_looks_like_dots_or_nothing_exposes_no_hidden_file(files, root, path):
    put(root, {path: "SECRET"})
    with pytest.raises(ToolError, match="hidden from tools"):
        await files("read_file", path=path)


async def test_brackets_in_a_glob_also_match_themselves(root):
    put(root, dict.fromkeys(["app/[id]/page.tsx", "app/[id]/key", "app/[...all].js", "app/d/page.tsx"], ""))
    async with opened(Files(hide="app/[id]/key"), root) as files:
        assert await files("glob_files", pattern="app/[id]/*") == "app/[id]/page.tsx\napp/d/page.tsx"
        assert await files("glob_files", pattern="[...all].*") == "app/[...all].js"
        with pytest.raises(ToolError, match="hidden from tools"):
            await files("read_file", path="app/[id]/key")


async def test_an_edit_must_be_exact_and_unambiguous(files, root):
    put(root, {"a": "\tif x:\nxx\n"})
    for old, message in (
        ("x", "occurs 3 times"),
        ("  if x:", "other spacing"),
        ("y", "is not in a"),
        ("", "empty"),
    ):
        with pytest.raises(ToolError, match=message):
            await files("edit_file", path="a", old=old, new="z")
    await files("edit_file", path="a", old="x", new="z", replace_all=True)
    assert (root / "a").read_text() == "\tif z:\nzz\n"


async def test_a_write_makes_folders_and_a_failed_one_loses_nothing(files, root, monkeypatch):
    assert await files("write_file", path="a/b/c", content="one\r\n") == "Created a/b/c."
    assert await files("write_file", path="a/b/c", content="two\n") == "Replaced a/b/c."

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ToolError, match="No space left"):
        await files("write_file", path="a/b/c", content="three")
    assert ((root / "a/b/c").read_bytes(), os.listdir(root / "a/b")) == (b"two\r\n", ["c"])
    with pytest.raises(ToolError, match="names a folder"):
        await files("write_file", path="new/", content="")
    with pytest.raises(ToolError, match="belongs to git"):
        await files("write_file", path=".git/hooks/pre-commit", content="")


async def test_a_preview_is_a_diff_and_changes_nothing(files, root):
    put(root, {"a": (text := "".join(f"{n}\n" for n in range(1, 100)))})
    diff = files.tools["edit_file"].preview({"path": "a", "old": "50", "new": "L"})
    assert diff == "--- a/a\n+++ b/a\n@@ -47,7 +47,7 @@\n 47\n 48\n 49\n-50\n+L\n 51\n 52\n 53\n"
    assert (
        files.tools["write_file"].preview({"path": "b", "content": "x\n"})
        == "--- /dev/null\n+++ b/b\n@@ -0,0 +1,1 @@\n+x\n"
    )
    assert ((root / "a").read_text(), os.listdir(root)) == (text, ["a"])


@pytest.mark.parametrize(("lines", "is_compared"), [(12_000, True), (12_001, False)])
def test_a_change_too_large_to_compare_is_shown_as_replaced(tmp_path, lines, is_compared):
    before = "".join(f"{n}\n" for n in range(lines))
    after = "".join(f"{n}\n" for n in range(1, 3001))
    assert ("\n+1\n" not in Change(tmp_path / "a", "a", before, after).diff()) == is_compared


texts = st.lists(st.sampled_from(["a\n", "b\n", "c\n" * 8, "@@ -1\n", "d"]), min_size=1).map("".join)


@settings(max_examples=60)
@given(texts, texts)
def test_git_can_apply_any_preview(tmp_path, before, after):
    (tmp_path / "a").write_text(before)
    if before != after:
        diff = Change(tmp_path / "a", "a", before, after).diff()
        subprocess.run(["git", "apply"], input=diff.encode(), cwd=tmp_path, check=True)
    assert (tmp_path / "a").read_text() == after
