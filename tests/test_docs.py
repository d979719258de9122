"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest
from support.wire import Wire

from treadle.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/**/README.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page):
    pattern = re.compile(
        r'^(<!-- not run: [^\n]+ -->\n)?```(\w*)(?: title="([^"\n]+)")?[^\n]*\n(.*?)^```$', re.M | re.S
    )
    return [
        (language, title, code)
        for skip, language, title, code in pattern.findall(page.read_text())
        if not skip
    ]


def program(page):
    """The page as one script: titled blocks are saved, agent files are loaded, and Python is run."""
    lines, agents = [], []
    for language, title, code in blocks(page):
        if title:
            lines.append(f"save({title!r}, {code!r})")
            if language == "markdown" and not title.lower().endswith("skill.md"):
                agents.append(f"__import__('treadle').Agent.load({title!r})")
        elif language == "python":
            lines.append(f"exec(compile({code!r}, {page.name!r}, 'exec', dont_inherit=True))")
    return "\n".join(lines + agents)


SAVE = """
def save(name, text):
    from pathlib import Path
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
"""


@pytest.mark.parametrize(
    "page", [page for page in PAGES if program(page)], ids=lambda page: str(page.relative_to(ROOT))
)
def test_the_examples_run(page, tmp_path):
    variables = dict.fromkeys(
        re.findall(r"\$\{([A-Z_]+)\}", page.read_text()), "c2V0LWZvci10aGUtZXhhbXBsZQ=="
    )
    with Wire(lambda seen: "ok") as wire:
        done = subprocess.run(
            [sys.executable, "-c", SAVE + program(page)],
            cwd=tmp_path,
            env=variables | os.environ | wire.env,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr


def commands(page):
    for language, _, code in blocks(page):
        for line in code.replace("\\\n", " ").splitlines() if language in ("sh", "console") else ():
            if found := re.match(
                r"(?:\$ )?(?:\w+=\S+ )*(?:uv run (?:--\S+ (?:local )?)*)?treadle (.*)", line
            ):
                words = shlex.split(found[1], comments=True)
                yield words[
                    : next((n for n, word in enumerate(words) if word[:1] in ("|", ">", "<", "&")), None)
                ]


def test_the_commands_exist_and_take_those_options():
    lines = [(page, words) for page in PAGES for words in commands(page) if not words[0].startswith("-")]
    assert len(lines) > 20
    for page, (name, *arguments) in lines:
        command = main.get_command(click.Context(main), name)
        assert command is not None, f"{page.name}: treadle {name}"
        command.make_parser(click.Context(command)).parse_args(arguments)


@every_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    broken = []
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        path, _, anchor = target.partition("#")
        file = page.parent / path if path else page
        headings = re.findall(r"^#+ (.+)", file.read_text(), re.M) if anchor and file.is_file() else []
        anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        if not file.exists() or (anchor and anchor not in anchors):
            broken.append(target)
    assert broken == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}
