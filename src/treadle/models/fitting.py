"""A view as one model can take it. The result depends only on the view and the profile, as a body does."""

from collections.abc import Callable, Iterator
from hashlib import sha256
from typing import Any

from msgspec.structs import replace

from treadle.core.messages import (
    Assistant,
    Call,
    Content,
    Effort,
    Media,
    Message,
    Opaque,
    Part,
    Result,
    Results,
    Settings,
    Text,
    ToolSpec,
    User,
    View,
)
from treadle.models.profiles import EFFORTS, Profile
from treadle.models.wires.wire import CONTINUE, schema_as_text

_Warn = Callable[[str, str], None]  # what it is about, and the rest of a sentence that starts with the model

_UNDERSTOOD = Assistant((Text("Understood."),))
_WITHHELD = Text("[Left out, because the model's provider rejected a request that held it.]")


class _Fitted:
    """What is kept in a view's memo, so that a turn fits only what is new."""

    def __init__(self, profile: Profile, view: View, warn: _Warn) -> None:
        self.profile, self.given = profile, view.settings
        self.withheld = frozenset(profile.withheld)
        self.settings = _settings(profile, view.settings, warn)
        self.tools = tuple(schema_as_text(each) if self.withholds(each) else each for each in view.tools)
        self.count = 0
        self.messages: list[Message] = []
        self.memo: dict[str, Any] = {}

    def withholds(self, thing: Content | Part | Result | ToolSpec) -> bool:
        return bool(self.withheld) and key(thing) in self.withheld


def fit(name: str, profile: Profile, view: View, warn: _Warn = lambda about, text: None) -> View:
    fitted: _Fitted | None = view.memo.get(name)
    if fitted is None or fitted.profile != profile or fitted.given != view.settings:
        fitted = view.memo[name] = _Fitted(profile, view, warn)
    messages = fitted.messages
    for given in view.messages[fitted.count :]:
        for message in _message(fitted, given, warn):
            if not (messages or profile.system) and view.instructions:
                message = _with_instructions(view.instructions, message, messages)
            if profile.alternate_roles:
                messages += _between(messages[-1] if messages else None, message)
            messages.append(message)
    fitted.count = len(view.messages)
    choice = view.tool_choice if view.tool_choice in profile.tool_choices else "auto"
    may_call = bool(view.tools) and choice != "none"
    enforced = profile.output == "always" or (profile.output == "without_tools" and not may_call)
    return View(
        view.instructions if profile.system else "",
        tuple(messages),
        fitted.tools,
        fitted.settings,
        view.output if enforced else None,
        choice,
        view.token_budget if profile.task_budget else None,
        fitted.memo,
    )


def key(thing: Content | Part | Result | ToolSpec) -> str:
    """Names a piece of a request in any process, wherever compaction has moved it."""
    match thing:
        case ToolSpec():
            return f"tool {thing.name}"
        case Result():
            return f"result {thing.call.id}"
        case Call():
            return f"call {thing.id}"
        case Media():
            data = thing.data
        case _:
            data = (thing.data if isinstance(thing, Opaque) else thing.text).encode(errors="replace")
    return sha256(data).hexdigest()[:12]


def describe(media: Media) -> str:
    return f"{media.name or 'an attachment'} ({media.media_type}, {len(media.data):,} bytes)"


def _settings(profile: Profile, settings: Settings, warn: _Warn) -> Settings:
    effort, temperature, most = settings.effort, settings.temperature, settings.max_tokens
    if effort is not None and effort not in profile.efforts:
        effort = _nearest(effort, profile.efforts)
        instead = f"'{effort}' is sent" if effort else "it is left out"
        warn("effort", f"does not take the effort '{settings.effort}', so {instead}.")
    if temperature is not None:
        reasoning = profile.reasons if effort is None else effort != "none"
        if profile.temperature == "never" or (profile.temperature == "without_reasoning" and reasoning):
            when = "" if profile.temperature == "never" else " while it reasons"
            warn("temperature", f"takes no temperature{when}, so it is left out.")
            temperature = None
        elif profile.highest_temperature is not None and temperature > profile.highest_temperature:
            temperature = profile.highest_temperature
            warn("temperature", f"takes a temperature of at most {temperature:g}, so that is sent.")
    if most and profile.most_tokens and most > profile.most_tokens:
        most = profile.most_tokens
        warn("max_tokens", f"writes at most {most:,} tokens, so that is sent as max_tokens.")
    extra = settings.extra | dict.fromkeys(profile.omit)
    return replace(settings, max_tokens=most, temperature=temperature, effort=effort, extra=extra)


def _nearest(effort: Effort, taken: tuple[Effort, ...]) -> Effort | None:
    """The lower of two that are as near. Reasoning that was asked for is never turned off."""
    levels = [each for each in EFFORTS if each in taken and each != "none"]
    return min(levels, key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)), default=None)


def _message(fitted: _Fitted, message: Message, warn: _Warn) -> Iterator[Message]:
    if isinstance(message, User):
        yield User(_content(fitted, message.content, warn), message.notice)
    elif isinstance(message, Results):
        yield from _results(fitted, message, warn)
    elif not fitted.withheld and fitted.profile.reasoning_back != "never":
        yield message
    elif parts := tuple(_parts(fitted, message)):
        yield Assistant(parts)


def _parts(fitted: _Fitted, message: Assistant) -> Iterator[Part]:
    for part in message.parts:
        if not fitted.withholds(part):
            if not (isinstance(part, Opaque) and fitted.profile.reasoning_back == "never"):
                yield part
        elif isinstance(part, Call):
            yield replace(part, arguments="{}")
        elif isinstance(part, Text):
            yield _WITHHELD


def _results(fitted: _Fitted, message: Results, warn: _Warn) -> Iterator[Message]:
    """Where a result can hold only text, its attachments follow in a user message."""
    if not fitted.withheld and all(type(part) is Text for each in message.results for part in each.content):
        yield message
        return
    results: list[Result] = []
    attached: list[Content] = []
    for result in message.results:
        content = (_WITHHELD,) if fitted.withholds(result) else _content(fitted, result.content, warn)
        media = [part for part in content if isinstance(part, Media)]
        if media and not fitted.profile.media_in_results:
            attached += [Text(f"Attached to the result of {result.call.tool} ({result.call.id}):"), *media]
            content = tuple(p for p in content if isinstance(p, Text) and p.text.strip())
            content = content or (Text("(attached)"),)
        results.append(replace(result, content=content))
    yield Results(tuple(results))
    if attached:
        yield User(tuple(attached))


def _content(fitted: _Fitted, content: tuple[Content, ...], warn: _Warn) -> tuple[Content, ...]:
    return tuple([_media(fitted, p, warn) if isinstance(p, Media) else _text(fitted, p) for p in content])


def _text(fitted: _Fitted, text: Text) -> Text:
    return _WITHHELD if fitted.withholds(text) else text


def _media(fitted: _Fitted, media: Media, warn: _Warn) -> Content:
    taken, most = fitted.profile.media, fitted.profile.image_bytes
    if fitted.withholds(media):
        return Text(f"[Left out: {describe(media)}. The model's provider rejected it.]")
    if taken is not None and media.media_type not in taken:
        why = f"reads only {', '.join(taken) or 'text'}"
    elif most and media.media_type.startswith("image/") and len(media.data) > most // 4 * 3:
        why = f"takes images of at most {most // 4 * 3:,} bytes"
    elif not media.data:
        why = "cannot read an empty file"
    else:
        return media
    warn(f"media {key(media)}", f"{why}, so it is shown a note in place of {describe(media)}.")
    return Text(f"[Left out: {describe(media)}. This model {why}.]")


def _with_instructions(instructions: str, first: Message, messages: list[Message]) -> Message:
    """For a model with no system role."""
    if isinstance(first, User):
        return User((Text(f"{instructions}\n"), *first.content))
    messages.append(User((Text(instructions),)))
    return first


def _between(before: Message | None, after: Message) -> tuple[Message, ...]:
    """What makes the roles alternate. Joining two messages would change one that was already sent."""
    if isinstance(after, User) and isinstance(before, User | Results):
        return (_UNDERSTOOD,)
    return (CONTINUE,) if isinstance(after, Assistant) and not isinstance(before, User | Results) else ()
