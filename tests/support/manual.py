"""Follows a page of the manual as a reader would, in the current folder: python -m support.manual PAGE

    a block with title="NAME"      is saved as that file, and an agent file is loaded
    python                         is run, with the names of the page's earlier blocks
    sh                             is typed into one shell, in a guide; elsewhere it is only an illustration
    text, with no title            is all that the block before it printed, in a guide

In such output, … stands for any part of a line, or alone for any lines. An id stands for whichever id is
printed there, also in later blocks. Each `--port` is replaced by a free one. A comment on the line before a
block changes what is done with it:

    <!-- not run: WHY -->          it is left out
    <!-- exits 1 -->               that is its exit code
    <!-- a moment later -->        it is repeated until it prints what is shown
"""

import contextlib
import io
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import treadle

ROOT = Path(__file__).parents[2]
GUIDES = [ROOT / "README.md", *sorted(ROOT.glob("docs/guides/*.md"))]
PATIENCE = 60

BLOCK = re.compile(r'^(?:<!-- ([^\n]+) -->\n)?```(\w*)(?: title="([^"\n]+)")?[^\n]*\n(.*?)^```$', re.M | re.S)
ID = r"\b[0-9a-f]{8,}\b"
# A failure in the middle of a block counts too. `uv run` would install what the tests have already.
SHELL = """
trap 'status=$?' ERR
uv() { while [ "$1" != treadle ]; do shift || return; done; "$@"; }
"""


class Block(NamedTuple):
    note: str
    language: str
    title: str
    code: str

    @property
    def is_output(self):
        return self.language == "text" and not self.title


def blocks(page):
    found = [Block(*each) for each in BLOCK.findall(page.read_text("utf-8"))]
    return [block for block in found if not block.note.startswith("not run: ")]


def follow(page):
    steps, names = blocks(page), {"__name__": "__main__"}
    with Terminal(page) as terminal:
        for block, after in zip(steps, [*steps[1:], None], strict=True):
            shown = after.code if page in GUIDES and after and after.is_output else "…"
            if block.title:
                Path(block.title).parent.mkdir(parents=True, exist_ok=True)
                Path(block.title).write_text(block.code, "utf-8")
            elif block.language == "python":
                with contextlib.redirect_stdout(io.StringIO()) as printed:
                    exec(compile(block.code, page.name, "exec", dont_inherit=True), names)
                assert terminal.matches(shown, printed.getvalue()), f"{block.code}\n{printed.getvalue()}"
            elif block.language == "sh" and page in GUIDES:
                terminal.run(block, shown)
            else:
                assert page not in GUIDES or block.is_output, f"This is not run:\n{block.code}"
            assert shown == "…" or (block.language in ("python", "sh") and not block.title), shown
    for block in steps if page not in GUIDES else ():
        if block.language == "markdown" and block.title and not block.title.lower().endswith("skill.md"):
            treadle.Agent.load(block.title)


class Terminal:
    """One shell for a whole page, so that its variables and background commands last."""

    def __init__(self, page):
        self._stack = contextlib.ExitStack()
        self._ports = {
            port: self._free_port() for port in re.findall(r"--port (\d+)", page.read_text("utf-8"))
        }
        self._ids = {}  # for each id that the page shows, the one that was printed

    def __enter__(self):
        self._scratch = self._stack.enter_context(tempfile.TemporaryDirectory())
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self._bash = subprocess.Popen(
            ["bash"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PATH": path},
            text=True,
            start_new_session=True,
        )
        self._bash.stdin.write(SHELL)
        return self

    def __exit__(self, *_):
        os.killpg(self._bash.pid, signal.SIGKILL)
        self._bash.wait()
        self._stack.close()

    def run(self, block, shown):
        wanted = int(block.note.removeprefix("exits ")) if block.note.startswith("exits ") else 0
        repeats, in_background = block.note == "a moment later", block.code.endswith("&\n")
        deadline = time.monotonic() + PATIENCE * (repeats or in_background)
        status, output = self._type(block.code)
        while not (status == wanted and self.matches(shown, output.read_text("utf-8"))):
            printed = output.read_text("utf-8")
            assert time.monotonic() < deadline, f"{block.code}exited {status} and printed:\n{printed}"
            time.sleep(0.2)
            if repeats:
                status, output = self._type(block.code)

    def matches(self, shown, printed):
        lines = [
            r"(?:.*\n)*" if line == "…" else re.escape(line).replace("…", ".*") + "\n"
            for line in _replaced(shown, self._ports).splitlines()
        ]
        pattern = re.sub(ID, lambda id: f"({self._ids.get(id[0], ID)})", "".join(lines))
        if found := re.fullmatch(pattern, printed.removesuffix("\n") + "\n"):
            self._ids |= zip(re.findall(ID, shown), found.groups(), strict=True)
        return bool(found)

    def _free_port(self):
        """It stays bound, so that no other test is given it. It does not listen, so a server still can."""
        held = self._stack.enter_context(socket.socket())
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        return str(held.getsockname()[1])

    def _type(self, code):
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        (folder / "typed").write_text(_replaced(code, self._ports | self._ids), "utf-8")
        line = f"status=0; . {folder}/typed </dev/null >{folder}/printed 2>&1; echo $status"
        print(line, file=self._bash.stdin, flush=True)
        return int(self._bash.stdout.readline()), folder / "printed"


def _replaced(text, words):
    return re.sub(r"\w+", lambda word: words.get(word[0], word[0]), text)


if __name__ == "__main__":
    follow(Path(sys.argv[1]))
