"""The prompts of an agent's MCP servers, as /commands."""

import re
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from treadle.core import origins
from treadle.core.errors import ConfigError
from treadle.core.messages import Content
from treadle.util.text import suggest

if TYPE_CHECKING:
    from treadle.tools.mcp import Prompt
    from treadle.tools.mcp.pool import ServerPool

_PROMPT = re.compile(r"/(?=[\w-]+__[\w-])([\w-]++)(?:\s++(.*))?", re.DOTALL)


def names_a_prompt(text: str) -> bool:
    return _PROMPT.fullmatch(text) is not None


async def filled(pools: Sequence["ServerPool"], text: str) -> tuple[Content, ...]:
    """The message that `/SERVER__PROMPT name=value …` stands for."""
    found = _PROMPT.fullmatch(text)
    assert found is not None
    known = {prompt.name: (pool, prompt) for pool in pools for prompt in pool.prompts}
    if found[1] not in known:
        raise ConfigError(f"No MCP server has the prompt '{found[1]}'.{suggest(found[1], known)}")
    pool, prompt = known[found[1]]
    return origins.marked(
        await pool.prompt(prompt.name, _arguments(prompt, found[2] or "")), f"/{prompt.name}"
    )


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
