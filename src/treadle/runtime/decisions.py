"""A person's decision on a request, checked and posted to the run that asked."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from treadle.core import edits
from treadle.core.calls import MAX_NESTING
from treadle.core.errors import ConfigError, ToolError
from treadle.core.events import Decided, Woken
from treadle.core.nesting import too_deep
from treadle.core.outcomes import VERBS, Decision, Request
from treadle.runtime.checks import json_in
from treadle.runtime.context import Ask, TreeContext
from treadle.tools.validation import BrokenSchema, validator_for
from treadle.util import words
from treadle.util.text import suggest

_OF_EACH_ARGUMENT = ("$schema", "$defs", "definitions", "properties")  # the keywords of a schema


async def post(tree: TreeContext, request: Request, decision: Decision, ancestors: Sequence[str]) -> None:
    """It also wakes the runs above that one."""
    try:
        decision = _checked(request, decision)
    except ToolError as error:
        raise ConfigError(f"The edit was not taken, so request {request.id} stays open. {error}") from None
    decided = tree.scrub(Decided(request.id, decision, made=tree.clock()))
    await tree.store.post({request.run: decided, **dict.fromkeys(ancestors, Woken())})


async def ask_until_it_fits(ask: Ask, request: Request, tried: list[Decision]) -> Decision | None:
    """An edit that was `tried` before leaves the request open, or a function would be asked for ever."""
    while (decision := await ask(request)) is not None and decision not in tried:
        if isinstance(decision, Decision) and decision.is_edit:
            tried.append(decision)
        try:
            return _checked(request, decision)
        except ToolError as error:
            request = replace(request, edit_error=str(error))
    return None


def answer_text(answer: object) -> str | None:
    """A corrected answer that is given as a value of the output type, as the model would write it."""
    if answer is None or isinstance(answer, str):
        return answer
    return _encoded(answer).decode()


def _checked(request: Request, decision: object) -> Decision:
    """Raises `ToolError` for an edit that does not fit. What an edit leaves as it was is dropped from it."""
    if not isinstance(decision, Decision):
        raise ConfigError(f"Request {request.id} takes a Decision, not {type(decision).__name__}.")
    if decision.verb not in (verbs := VERBS[request.kind]):
        raise ConfigError(
            f"Request {request.id} is of kind '{request.kind}', so it takes {' or '.join(verbs)}, "
            f"not {decision.verb}."
        )
    try:  # one that was stored with the wrong types could not be read back, and its run could never go on
        decision = msgspec.convert(msgspec.structs.asdict(decision), Decision)
    except msgspec.ValidationError as error:
        raise ConfigError(f"The decision on request {request.id}: {str(error).replace('`$.', '`')}") from None
    if any(rule not in request.rules for rule in decision.rules):
        offered = ", ".join(request.rules) or "none"
        raise ConfigError(f"A decision can grant only the rules that request {request.id} offers: {offered}.")
    if not decision.is_edit:
        return decision
    if decision.rules:
        raise ConfigError("The rules were offered for the call as the model made it, so an edit grants none.")
    if decision.verb != "approve":
        raise ConfigError(f"An edit goes with approve, not with {decision.verb}.")
    return (
        _checked_answer(request, decision) if request.kind == "review" else _checked_call(request, decision)
    )


def _checked_answer(request: Request, decision: Decision) -> Decision:
    if decision.answer is None or decision.arguments or decision.unset:
        raise ConfigError(f"Request {request.id} is a review: it has an answer to correct, and no arguments.")
    if not decision.answer.strip():
        raise ToolError("The corrected answer is empty. To deliver none, reject it.")
    if request.schema is not None:
        _validate(request.schema, json_in(decision.answer))
    return replace(decision, answer=None) if decision.answer == request.text else decision


def _checked_call(request: Request, decision: Decision) -> Decision:
    """Only what changes is held to the schema, since a tool may accept more than its schema says."""
    if decision.answer is not None:
        raise ConfigError(f"Request {request.id} is about a call: it has arguments to edit, and no answer.")
    if too_deep(decision.arguments, MAX_NESTING):
        raise ToolError(f"The arguments are nested more than {MAX_NESTING} levels deep.")
    given, schema = msgspec.json.decode(_encoded(decision.arguments)), request.schema or {}
    known = [*schema.get("properties", ()), *request.arguments]
    closed = "properties" in schema and not (
        schema.get("additionalProperties") or "patternProperties" in schema
    )
    for name in (*given, *decision.unset) if closed else ():
        if name not in known:
            raise ToolError(f"{request.tool} has no parameter {name!r}.{suggest(name, known)}")
    kept = {name: value for name, value in request.arguments.items() if name not in decision.unset}
    edit = edits.between(request.arguments, kept | given)
    required = [name for name in edit.unset if name in schema.get("required", ())]
    parts = {key: each for key, each in schema.items() if key in _OF_EACH_ARGUMENT}
    _validate(parts | {"required": required} if required else parts, edit.arguments)
    return replace(decision, arguments=edit.arguments, unset=edit.unset)


def _validate(schema: dict[str, Any], value: object) -> None:
    with suppress(ConfigError, BrokenSchema):  # a server's schema may be broken. The gate decides then.
        validator_for(schema).convert(value)


def _encoded(value: object) -> bytes:
    try:
        return msgspec.json.encode(value, enc_hook=words.model_as_data)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ConfigError(f"An edit must be JSON: {error}.") from None
