"""`treadle init`."""

import shlex
from pathlib import Path

import click

from treadle.cli import options
from treadle.cli.terminal import output

_AGENT = """\
---
name: assistant
# With no model named, Treadle uses TREADLE_MODEL, or else a small local model that needs no key.
# model: anthropic:claude-sonnet-5-5
tools: [./tools.py]
# Once a run has read a stranger's text, an effect needs a person unless you named where it goes.
guard: true
limits: {turns: 20}
---
You are a helpful assistant. Use a tool when one fits the task, then answer briefly.
"""

_TOOLS = '''\
"""Each public function is a tool. The model reads its name, its annotations and its docstring.

For the guard, mark a tool that returns strangers' text with `@tool(untrusted=True)`, and say where
an effect goes with `@tool(destinations=["to"])`.
"""

from datetime import datetime

from treadle import tool


@tool(read_only=True)
def current_time() -> str:
    """Get the current date and time."""
    return datetime.now().astimezone().isoformat(timespec="seconds")


@tool(read_only=True)
def add_numbers(a: float, b: float) -> str:
    """Add two numbers."""
    return f"{a + b:.15g}"


@tool(read_only=True)
def reverse_string(text: str) -> str:
    """Reverse a string."""
    return text[::-1]
'''


@click.command()
@click.argument("folder", default=".", type=click.Path(file_okay=False, path_type=Path))
@options.store_option
@options.json_option
def init(folder: Path, store: str | None, as_json: bool) -> None:
    """Write a small agent.md and tools.py to start from. A file that exists is left as it is."""
    folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, list[str]] = {"created": [], "kept": []}
    for path, text in ((folder / "agent.md", _AGENT), (folder / "tools.py", _TOOLS)):
        try:
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
        except FileExistsError:
            files["kept"].append(str(path))
            output.tell(f"Kept {path}, which already exists.", "yellow")
        else:
            files["created"].append(str(path))
            output.tell(f"Created {path}")
    if as_json:
        output.write_json(files)
    agent = shlex.quote(str(folder / "agent.md"))
    output.tell_lines([[], ["Try: ", output.command_line("run", "-a", agent, '"What is 17 + 38?"')]])
