"""Call tools as the driver does, with no model."""

import asyncio
import subprocess
import time
from contextlib import asynccontextmanager

from treadle.core.messages import text_of
from treadle.core.ports.tool import Site


async def call(tool, /, **arguments):
    """The text of one call's result."""
    tool.validate(arguments)
    return text_of((await tool.call(arguments, None)).content)


class Opened:
    def __init__(self, box, warnings):
        self.tools = {tool.spec.name: tool for tool in box.tools}
        self.instructions = box.instructions
        self.warnings = warnings

    async def __call__(self, tool, /, **arguments):
        return await call(self.tools[tool], **arguments)


@asynccontextmanager
async def opened(toolset, workspace, hidden=()):
    warnings = []
    async with toolset.open(Site(workspace, warnings.append, tuple(hidden))) as box:
        yield Opened(box, warnings)


async def until(condition):
    deadline = time.monotonic() + 30
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.01)
    return value


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")
