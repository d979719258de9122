"""What a server offers, in no SDK's terms."""

from msgspec import Struct

from treadle.core.messages import ToolSpec


class Argument(Struct, frozen=True):
    name: str
    description: str = ""
    required: bool = False


class Prompt(Struct, frozen=True):
    name: str  # SERVER__PROMPT
    description: str = ""
    arguments: tuple[Argument, ...] = ()


class Resource(Struct, frozen=True):
    uri: str  # or a URI template
    name: str = ""
    description: str = ""


class Inventory(Struct, frozen=True):
    server: str
    protocol: str  # the revision that it speaks
    tools: tuple[ToolSpec, ...]
    resources: tuple[Resource, ...]
    templates: tuple[Resource, ...]
    prompts: tuple[Prompt, ...]
