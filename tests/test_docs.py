"""The manual's examples run, its guides print what they show, and its links lead somewhere."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path
from xml.etree import ElementTree
from zoneinfo import ZoneInfo

import click
import pytest
from support.manual import GUIDES, ROOT, blocks
from support.needs import need
from support.wire import Wire, call, raw_call, say

from treadle.cli import main

PAGES = [*GUIDES, *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/**/README.md"))]
WITH_EXAMPLES = [
    page
    for page in PAGES
    if page not in GUIDES and any(block.title or block.language == "python" for block in blocks(page))
]


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def follow(page, model, **variables):
    """In a process of its own, as a page's Python leaves modules and threads behind."""
    with Wire(model) as wire:
        done = subprocess.run(
            [sys.executable, "-m", "support.manual", ROOT / page],
            env=variables | os.environ | wire.env | {"PYTHONPATH": str(ROOT / "tests")},
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    assert not wire.rejected
    return wire


@each_of(WITH_EXAMPLES)
def test_the_examples_run(page):
    names = re.findall(r"\$\{([A-Z_]+)\}", page.read_text())
    follow(page, lambda seen: "ok", **dict.fromkeys(names, "c2V0LWZvci10aGUtZXhhbXBsZQ=="))


def as_recorded(seen):
    """What the local model replied at this turn of the example's recording, with its counts of tokens."""
    [recording] = [path for path in ROOT.glob("examples/*/recordings/*") if seen.prompt in path.read_text()]
    events = map(json.loads, recording.read_text().splitlines())
    reply = [event["reply"] for event in events if event.get("type") == "replied"][seen.turn - 1]
    [part], used = reply["parts"], reply["usage"]
    answer = say(part["text"]) if part["type"] == "text" else raw_call(part["tool"], part["arguments"])
    return answer.but(usage=(used["input_tokens"], used["output_tokens"], used.get("cache_read_tokens", 0)))


def test_the_readme():
    def model(seen):
        if "refund" not in seen.tools:
            return as_recorded(seen)
        return seen.results[0] if seen.results else call("refund", order="1042", dollars=40)

    shutil.copytree(ROOT / "examples/first", "examples/first")
    follow("README.md", model)


def test_the_tutorial():
    for name in ("first", "unmet"):
        shutil.copytree(ROOT / "examples" / name, f"examples/{name}")
    follow("docs/guides/tutorial.md", as_recorded)


def test_the_guide_to_a_scheduled_job():
    while datetime.now(ZoneInfo("Europe/Berlin")).strftime("%H:%M") == "06:59":
        time.sleep(1)  # or the schedule would start a second run

    def model(seen):
        if not seen.results:
            return "Total: 6,500 euros" if seen.turn == 1 else call("sales_by_region")
        assert not Path("out").exists()
        sales = json.loads(seen.results[0])
        lines = [f"Total: {sales.pop('total')} euros", *(f"- {name}: {sum}" for name, sum in sales.items())]
        return "\n".join(lines) + ", the weakest" * ("weakest" in seen.said[-1])

    follow("docs/guides/scheduled-job.md", model)
    assert "treadle review" in Path("notices.log").read_text()


def test_the_guide_to_an_app():
    need(shutil.which("curl"), "curl")

    def model(seen):
        if seen.turn == 1:
            return call("my_orders")
        if seen.turn == 2:
            [(order, item)] = json.loads(seen.results[0]).items()
            return call("refund", order=order, dollars=int(item.partition("$")[2]))
        paid = re.search(r"Refunded (\S+) .*", seen.results[-1])
        return paid[0] if seen.turn == 3 else f"It was {paid[1]}."

    follow("docs/guides/in-your-app.md", model)


def test_the_guide_to_a_bot():
    need(all(map(shutil.which, ("bwrap", "git", "curl", "openssl"))), "bubblewrap, git, curl and OpenSSL")

    def model(seen):
        assert "It says Helo." in seen.prompt
        return [
            call("edit_file", path="hello.txt", old="Helo", new="Hello"),
            call("shell", command="git commit -qam 'Spell hello'"),
            call("push"),
            'I corrected "Helo" in hello.txt.',
        ][seen.turn - 1]

    follow("docs/guides/repository-bot.md", model)


def test_the_guide_from_a_bad_run_to_a_comparison_in_ci():
    def model(seen):
        if seen.system.startswith("You judge"):
            asks = "return it" in json.loads(seen.prompt)["answer"]
            return "It asks for the item.\nPASS" if asks else "It does not ask.\nFAIL"
        order = re.search(r"order (\w+)", seen.prompt)[1]
        if seen.turn == 1:
            return call("look_up", order=order)
        if "Not returned" in seen.results[-1] and "Refund only" in seen.system:
            return "Please return it first."
        return call("refund", order=order) if seen.turn == 2 else "You are refunded."

    follow("docs/guides/testing-and-evals.md", model)
    assert Path("refunds.txt").read_text() == "B52\nA17\nA17\n"  # two runs and the last test, and no eval
    assert ElementTree.parse("eval.xml").getroot().attrib == {"tests": "2", "failures": "0", "errors": "0"}
    links = re.findall(r'href="(\./eval-runs/.+?)"', Path("eval.html").read_text())
    assert len(set(links)) == 20 and all("Dry run" in Path(link).read_text() for link in links)


@each_of(GUIDES)
def test_a_guide_is_followed_above_and_names_each_file_to_save(page):
    assert f'follow("{page.relative_to(ROOT)}"' in Path(__file__).read_text()
    # GitHub does not show a block's title.
    assert all(f"`{block.title}`" in page.read_text() for block in blocks(page) if block.title)


@pytest.mark.parametrize(
    ("guide", "example", "names"),
    [
        ("scheduled-job.md", "scheduled_report", ["orders.csv", "sales.py", "report.md"]),
        ("repository-bot.md", "git_webhook", ["push.py"]),
    ],
)
def test_a_guide_and_its_example_have_the_same_files(guide, example, names):
    saved = {block.title: block.code for block in blocks(ROOT / "docs/guides" / guide)}
    for name in names:
        assert saved[name] == (ROOT / "examples" / example / name).read_text()


def commands(page):
    for _, language, _, code in blocks(page):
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


@each_of(PAGES)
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
    listed = set(re.findall(r"\((docs/[\w/-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")}


def test_the_architecture_names_files_that_exist():
    paths = re.findall(r"`(\w[\w/]*(?:/|\.py))`", (ROOT / "docs/architecture.md").read_text())
    assert len(paths) > 40
    assert [
        path for path in paths if not any((top / path).exists() for top in (ROOT, ROOT / "src/treadle"))
    ] == []
