"""What each family of models takes. The wires and `fitting.py` read this, and never a model's name.

A profile is the defaults, then its wire's row, then each row that matches its name, then the user's, then
what a rejection taught. Sources are as of December 2026: "pydantic-ai" is its `profiles/` and `providers/`,
"recordings" are its cassettes and ruby_llm's, and "reports" are errors quoted in public issues and code.
"""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from treadle.core.errors import ConfigError
from treadle.core.messages import Effort

Changes = Mapping[str, Any]  # fields of a profile
Overrides = Mapping[str, Changes]  # the user's, by a pattern of names
_Positive = Annotated[int, msgspec.Meta(gt=0)]
_MediaType = Annotated[str, msgspec.Meta(pattern=r"^[a-z]+/[a-z0-9.+-]+$")]

PDF = "application/pdf"
IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
EFFORTS: tuple[Effort, ...] = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
ON_RESPONSES = {"openai-chat": "openai-responses", "azure": "azure-responses"}


class Profile(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The defaults ask nothing of a request. docs/model-compatibility.md explains each field."""

    like: str = ""  # the name to look up in the table, for a deployment or an alias
    wire: Literal["chat", "responses"] = "chat"  # where the spelling leaves the choice open
    beta: bool = False  # Gemini serves it only on v1beta

    temperature: Literal["always", "without_reasoning", "never"] = "always"
    highest_temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    efforts: tuple[Effort, ...] = EFFORTS
    reasons: bool = False  # when no effort is named
    thinking: Literal["level", "budget"] = "level"
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    default_max_tokens: _Positive = 8192  # where a request must state one
    most_tokens: _Positive | None = None
    task_budget: bool = False
    cache_marks: bool = False
    omit: tuple[str, ...] = ()  # fields of the body

    system: bool = True
    alternate_roles: bool = False
    call_ids: Literal["any", "short", "nine"] = "any"
    signed_calls: bool = False
    reasoning_back: Literal["as_given", "always", "never"] = "as_given"
    bound_reasoning: bool = False

    media: tuple[_MediaType, ...] | None = None  # None is any type
    image_bytes: _Positive | None = None  # as base64
    media_in_results: bool = True

    output: Literal["always", "without_tools", "never"] = "always"
    tool_choices: tuple[Literal["none", "required"], ...] = ("none", "required")

    stop_reason: bool = True
    think_tags: bool = True

    withheld: tuple[str, ...] = ()  # the keys of content that was rejected; see `fitting.key`


TEXT_ONLY = Profile(media=())  # the model that Treadle runs itself


class _Family(NamedTuple):
    """Each row is a regular expression, searched for in "WIRE PROVIDER:NAME", and what it changes."""

    words: tuple[str, ...]  # one of them is in every match, so other models compile none of its rows
    source: str
    rows: tuple[tuple[str, Changes], ...]


def _efforts(names: str) -> Changes:
    return {"efforts": tuple(names.split())}


# From each provider's SDK. On Chat Completions, a compatible server's grammar would rule out calls.
_WIRES: dict[str, Changes] = {
    "chat": {"media": (*IMAGES, PDF), "media_in_results": False, "output": "without_tools"},
    "responses": {"media": (*IMAGES, PDF), "output": "without_tools"},
    "anthropic": {
        **_efforts("none low medium high xhigh max"),
        "media": (*IMAGES, PDF),
        "cache_marks": True,
        "bound_reasoning": True,
    },
    "gemini": {
        **_efforts("minimal low medium high"),
        "media": ("image/png", "image/jpeg", "image/webp", "image/heic", "image/heif", PDF),
        "signed_calls": True,
        "think_tags": False,
    },
}

_OPENAI = {"max_tokens_field": "max_completion_tokens", "call_ids": "short", "output": "always"}
_O_SERIES = r"[:/]o[134]\b"
_CLAUDE = r"claude-(?:[a-z]+-)?"

# Later rows win. A family's first rows describe its newest model, so one that is newer still starts there.
_FAMILIES = (
    _Family(
        ("azure",),
        "openai's AzureOpenAI client; pydantic-ai",
        ((r" azure(-responses)?:", _OPENAI),),
    ),
    _Family(("ollama", "huggingface"), "recordings", ((r" (ollama|huggingface):", {"media": IMAGES}),)),
    _Family(
        ("gpt", "o1", "o3", "o4", "codex"),
        "openai's ChatModel and ResponsesModel; pydantic-ai; openai/openai-openapi#541; "
        "BerriAI/litellm-docs#1173; recordings; reports",
        (
            (rf"gpt-(?!oss)(\d|[a-z]+-)|chatgpt|codex|{_O_SERIES}", _OPENAI | {"think_tags": False}),
            (rf"gpt-[5-9]|{_O_SERIES}", {"temperature": "without_reasoning", "reasons": True}),
            (r"gpt-[6-9]", _efforts("low medium high xhigh max")),
            (r"gpt-5\.[6-9]|gpt-6-(sol|luna)", _efforts("none low medium high xhigh max")),
            (r"gpt-5\.[2-5]", _efforts("none low medium high xhigh")),
            (r"gpt-5\.1", _efforts("none low medium high")),
            (r"gpt-5\.[1-4](?!-pro\b|-chat)", {"reasons": False}),
            (r"gpt-5\.1-codex", {"reasons": True}),
            (r"gpt-5(?![.\d])", _efforts("minimal low medium high")),
            (rf"gpt-5(\.1)?-codex(?!-max)|{_O_SERIES}", _efforts("low medium high")),
            (r"gpt-5\.1-codex-max", _efforts("low medium high xhigh")),
            (r"gpt-5\.\d-pro\b", _efforts("medium high xhigh")),
            (r"gpt-5-pro\b", _efforts("high")),
            (r"gpt-5\.\d-chat", _efforts("medium")),
            (r"gpt-[34]|gpt-5-chat", {"efforts": (), "reasons": False}),
            (r"^responses .*gpt-[34]", {"omit": ("include",)}),
            (r"gpt-3|gpt-4(?![o.])|gpt-4o-2024-05-13", {"output": "never"}),
            (r"o1-(mini|preview)", {"system": False, "efforts": (), "output": "never"}),
            (r"gpt-3|gpt-4(-\d+k?)?$|o[13]-mini|o1-preview|gpt-oss", {"media": ()}),
            (r"gpt-oss", _efforts("low medium high")),
            # Chat Completions rejects their tools while they reason, or does not serve them at all.
            (
                r"gpt-(5\.[4-9]|[6-9]|daybreak|rosalind)|codex|(gpt-5\S*|o[13])-pro\b|deep-research",
                {"wire": "responses"},
            ),
        ),
    ),
    _Family(
        ("claude",),
        "anthropic's Model and message types; Anthropic's page on preserved thinking; pydantic-ai; reports",
        (
            (r"claude", {"image_bytes": 5 * 2**20, "highest_temperature": 1.0, "bound_reasoning": True}),
            (
                rf"{_CLAUDE}\d|claude-mythos",
                {
                    **_efforts("low medium high xhigh max"),
                    "temperature": "never",
                    "default_max_tokens": 32000,
                    "task_budget": True,
                    "think_tags": False,
                },
            ),
            (
                r"opus-4[-.][78]\b|(opus|sonnet)-5(?![-.][5-9]\b)|haiku-5",
                _efforts("none low medium high xhigh max"),
            ),
            (r"(sonnet|haiku)-5(?![-.][5-9]\b)", {"task_budget": False}),
            (
                rf"{_CLAUDE}(3|4(?![-.][7-9]\b))",
                {
                    **_efforts("none low medium high max"),
                    "temperature": "without_reasoning",
                    "task_budget": False,
                },
            ),
            (rf"{_CLAUDE}(3|4(?![-.][6-9]\b))", {"efforts": EFFORTS, "thinking": "budget"}),
            (rf"{_CLAUDE}(3|4(?![-.][5-9]\b))", {"output": "never"}),
            (r"claude-3(?![-.]7)", {"efforts": (), "default_max_tokens": 4096}),
            (r"claude-3[-.]5", {"default_max_tokens": 8192}),
        ),
    ),
    _Family(
        ("gemini", "gemma"),
        "google-genai's types; pydantic-ai; recordings, all of which are of v1beta; reports",
        (
            (r"latest|preview|[-:]exp\b|gemma|learnlm|robotics", {"beta": True}),
            (r":.*gemini-", {"signed_calls": True}),
            (r"gemini-(\d[\d.]*-)?pro|gemini-3\.7-flash", _efforts("low medium high")),
            (r"gemini-3-pro", _efforts("low high")),
            (
                r"gemini-[12]\b",
                {
                    "efforts": EFFORTS,
                    "thinking": "budget",
                    "signed_calls": False,
                    "media_in_results": False,
                    "output": "without_tools",
                },
            ),
            (r"gemini-2\.5-pro", {"efforts": EFFORTS[1:]}),
            (r"gemini-(1|2\.0)", {"efforts": ()}),
            (r"gemma-?[23](?!\d)", {"alternate_roles": True}),
            (r"^gemini .*gemma-?[23](?!\d)", {"system": False, "efforts": (), "output": "never"}),
        ),
    ),
    _Family(
        ("stral", "xtral"),
        "recordings; NousResearch/hermes-agent#20154; vllm-project/vllm#6862",
        (
            (
                r"(mi|magi|mini|code|dev)stral|(mi|pi|vo)xtral",
                {"alternate_roles": True, "call_ids": "nine", "max_tokens_field": "max_tokens"},
            ),
        ),
    ),
    _Family(
        ("deepseek", "kimi"),
        "pydantic-ai; recordings; reports",
        (
            (r"deepseek|kimi", {"bound_reasoning": False}),
            # The makers' own names, without the prefix that other hosts add.
            (r":deepseek-(chat|reasoner|v[4-9])", {"output": "never"}),
            (r":deepseek-(chat|reasoner)", {"media": ()}),
            (r":(deepseek-(reasoner|v[4-9])|kimi-k(2\.[5-9]|2-thinking|3))", {"reasoning_back": "always"}),
            (r":(deepseek-(reasoner|v[4-9])|kimi-)", {"tool_choices": ("none",)}),
        ),
    ),
    _Family(
        ("grok",),
        "pydantic-ai",
        (
            (r"grok-3-mini", _efforts("low high")),
            (r"grok-(4\.3|4-|3$|latest)", _efforts("none low medium high")),
            (r"grok-(4\.5|build-latest)", _efforts("low medium high")),
            (r"grok-(2|code)", {"efforts": ()}),
        ),
    ),
    _Family(
        ("glm-",),
        "pydantic-ai",
        ((r"glm-", {"bound_reasoning": False}), (r"glm-5\.3", _efforts("low high max"))),
    ),
    _Family(
        ("openrouter",),
        "recordings; pydantic-ai",
        (
            # It puts a request into the terms of whichever provider serves it.
            (
                r" openrouter:",
                {
                    "efforts": EFFORTS,
                    "temperature": "always",
                    "max_tokens_field": "max_tokens",
                    "signed_calls": False,
                },
            ),
            (r" openrouter:anthropic/", {"cache_marks": True}),
        ),
    ),
)


def profile_for(wire: str, name: str, overrides: Overrides | None = None) -> Profile:
    """`name` is the model's whole spelling. A user's pattern may leave out its provider."""
    provider, _, model = name.partition(":")
    short = f"{provider.removesuffix('-chat').removesuffix('-responses')}:{model}"  # as it may be written
    own = [
        changes
        for pattern, changes in (overrides or {}).items()
        if any(fnmatchcase(each, pattern) for each in (model, short, name))
    ]
    like = next((changes["like"] for changes in reversed(own) if changes.get("like")), model)
    return changed(_from_table(wire, f"{wire} {provider}:{like}".lower()), own)


@lru_cache(maxsize=256)
def _from_table(wire: str, subject: str) -> Profile:
    fields = dict(_WIRES[wire])
    for family in _FAMILIES:
        if any(word in subject for word in family.words):
            for pattern, changes in family.rows:
                if re.search(pattern, subject):
                    fields |= changes
    return replace(Profile(), **fields)


def stated(profile: Profile) -> dict[str, Any]:
    """The changes that make it from the defaults, which therefore never change."""
    defaults = asdict(Profile())
    return {name: value for name, value in asdict(profile).items() if value != defaults[name]}


def changed(profile: Profile, changes: Iterable[Changes]) -> Profile:
    """Each change replaces fields, but adds to what is left out. It may come from a journal."""
    for each in filter(None, changes):
        fields = {**asdict(profile), **each}
        try:
            new = msgspec.convert(fields, Profile)
        except msgspec.ValidationError as error:
            raise ConfigError(f"A model's profile cannot be read: {error}") from None
        added = {name: getattr(profile, name) + getattr(new, name) for name in {"omit", "withheld"} & {*each}}
        profile = replace(new, **added)
    return profile
