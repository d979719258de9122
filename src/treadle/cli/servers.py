"""An agent's MCP servers, held open across runs, and their prompts as /commands."""

import re
import shlex
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.core.errors import ConfigError
from treadle.core.messages import Content
from treadle.core.ports.tool import Site
from treadle.core.text import suggest

if TYPE_CHECKING:
    from treadle.runtime.agent import Agent
    from treadle.tools.mcp import Prompt
    from treadle.tools.mcp.box import Box

_PROMPT = re.compile(r"/([\w-]+__[\w-]+)(?:\s+(.*))?", re.DOTALL)


def names_a_prompt(text: str) -> bool:
    return _PROMPT.fullmatch(text) is not None


def site_for(agent: "Agent[Any]") -> Site:
    """Whoever joins the open servers is given their warnings again, so none is shown here."""
    return Site(Path(agent.workspace or Path.cwd()), lambda warning: None)


@asynccontextmanager
async def held(agent: "Agent[Any]") -> AsyncIterator[list["Box"]]:
    """The servers of the whole tree. Runs join them while they are open."""
    from treadle.tools.mcp import MCP

    site = site_for(agent)
    async with AsyncExitStack() as stack:
        toolsets = [each for member in _tree(agent) for each in member.parts.toolsets]
        yield [await stack.enter_async_context(each.open(site)) for each in toolsets if isinstance(each, MCP)]


async def filled(boxes: Sequence["Box"], text: str) -> tuple[Content, ...]:
    """The message that `/SERVER__PROMPT name=value …` stands for."""
    found = _PROMPT.fullmatch(text)
    assert found is not None
    known = {prompt.name: (box, prompt) for box in boxes for prompt in box.prompts}
    if found[1] not in known:
        raise ConfigError(f"No MCP server has the prompt '{found[1]}'.{suggest(found[1], known)}")
    box, prompt = known[found[1]]
    return await box.prompt(prompt.name, _arguments(prompt, found[2] or ""))


def usage(prompt: "Prompt") -> str:
    arguments = [f"{each.name}=…" if each.required else f"[{each.name}=…]" for each in prompt.arguments]
    return " ".join([f"/{prompt.name}", *arguments])


def _arguments(prompt: "Prompt", text: str) -> dict[str, str]:
    """Values without a name fill the other arguments in order."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise ConfigError(f"{error}. Write: {usage(prompt)}") from None
    named = {key: value for key, is_named, value in (word.partition("=") for word in words) if is_named}
    values = [word for word in words if "=" not in word]
    free = [each.name for each in prompt.arguments if each.name not in named]
    if len(values) > len(free):
        raise ConfigError(f"There are too many values. Quote those with spaces, and write: {usage(prompt)}")
    return named | dict(zip(free, values, strict=False))


def _tree(agent: "Agent[Any]") -> Iterator["Agent[Any]"]:
    yield agent
    for member in agent.parts.team:
        yield from _tree(member)
