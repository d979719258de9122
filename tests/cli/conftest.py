import sys
from pathlib import Path

import pytest

TOOLS = '''
import os, subprocess, time
from pathlib import Path

def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b

def echo(text: str) -> str:
    """Give the text back."""
    return text

def mail(to: str) -> str:
    """Send a letter."""
    with open("sent.txt", "a") as file:
        file.write(to + "\\n")
    return "sent"

def hold() -> str:
    """Block until the file `go` exists."""
    Path("held").touch()
    while not Path("go").exists():
        time.sleep(0.02)
    return "released"

async def freeze() -> str:
    """Block the event loop."""
    Path("held").touch()
    time.sleep(600)

def noisy() -> str:
    """Print in every way."""
    print("from print")
    os.write(1, b"from the descriptor\\n")
    subprocess.run(["echo", "from a child"])
    return "quiet now"
'''


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A workspace with agent.md, whose `mail` asks first."""
    folder = tmp_path / "work"
    folder.mkdir()
    monkeypatch.chdir(folder)
    (folder / "tools.py").write_text(TOOLS)
    (folder / "agent.md").write_text(
        "---\nname: clerk\ntools: [./tools.py, ask_human]\npermissions: {ask: [mail]}\n---\nBe brief.\n"
    )
    return folder


@pytest.fixture(autouse=True)
def wire(wire):
    """Every command here has a model."""
    return wire


@pytest.fixture
def mcp_config(folder):
    """A real server, which notes each of its starts."""
    (folder / "server.py").write_text('''
from mcp.server.mcpserver import MCPServer
open("starts", "a").write("x")
server = MCPServer("desk", log_level="CRITICAL")

@server.tool()
def stamp(text: str) -> str:
    """Stamp a text."""
    return text

@server.resource("note://today")
def today() -> str:
    return "Buy milk."

@server.prompt()
def review(code: str, tone: str = "kind") -> str:
    """Review some code."""
    return f"Give a {tone} review of {code}."

server.run()
''')
    config = (
        f'{{"mcpServers": {{"desk": {{"command": "{sys.executable}", "args": ["{folder}/server.py"]}}}}}}'
    )
    Path("mcp.json").write_text(config)
    return "mcp.json"
