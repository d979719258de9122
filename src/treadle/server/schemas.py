"""The API's bodies, and their place in its OpenAPI document."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from treadle.core.outcomes import Attachment, Origin, RequestKind, Verb
from treadle.service.operations import Delivery
from treadle.service.registry import BrokenFile, Reloaded
from treadle.service.status import AgentStatus
from treadle.service.stranded import Stranded

Name = Annotated[str, Meta(min_length=1, max_length=255)]
NonEmpty = Annotated[str, Meta(min_length=1)]


class NewRun(Struct, forbid_unknown_fields=True):
    agent: Name
    prompt: NonEmpty
    conversation: Name | None = None
    labels: Annotated[dict[Name, Annotated[str, Meta(max_length=1000)]], Meta(max_length=32)] | None = None
    scope: Name | None = None
    history: list[Any] | None = None  # Chat Completions or Anthropic messages
    dry_run: bool = False


class NewMessage(Struct, forbid_unknown_fields=True):
    text: NonEmpty


class NewEvent(Struct, forbid_unknown_fields=True):
    name: Name
    data: Any = None


class NewDecision(Struct, forbid_unknown_fields=True):
    decision: Verb
    text: str | None = None
    to: Name | None = None
    always: bool = False
    arguments: dict[str, Any] | None = None  # these replace the model's
    unset: tuple[str, ...] = ()  # arguments to leave out
    answer: Any = None  # of a review: the corrected text, or a value of the output type


class Accepted(Struct):
    run: str


class Ignored(Struct):
    run: None = None
    challenge: str | None = None


class Started(Struct):
    runs: list[str]
    refused: list[str]


class OpenRequest(Struct):
    id: str
    kind: RequestKind
    run: str
    agent: str
    call: str | None
    tool: str | None
    arguments: dict[str, Any]
    text: str
    preview: str
    diff: str
    rules: list[str]
    reviewer: str | None
    created: float
    expires: float | None
    schema: dict[str, Any] | None
    edit_error: str
    origins: list[Origin]
    dry_run: bool
    attachments: list[Attachment]


class Recorded(Struct, omit_defaults=True):
    run: str
    waits_for: list[OpenRequest] = []  # the model hears the message once these are settled


class WithheldCall(Struct):
    tool: str
    arguments: dict[str, Any]
    agent: str
    preview: str
    needs_approval: bool
    asked_by: str


class Run(Struct):
    run: str
    agent: str
    outcome: str | None
    reason: str | None
    detail: str | None
    output: Any
    attachments: list[Attachment]
    partial: str | None
    turns: int
    usage: dict[str, float | None]
    requests: list[OpenRequest]
    until: float | None  # when its sleep ends, or its wait for an event times out
    retry_at: float | None  # when it tries again, while it waits out an outage
    dry_run: bool
    withheld: list[WithheldCall]
    title: str
    labels: dict[str, str]
    parent: str | None
    created: float
    updated: float


class Agents(Struct):
    agents: list[AgentStatus]
    broken: list[BrokenFile]
    stranded: list[Stranded]


class Paused(Struct):
    agent: str | None  # null for all
    paused: bool


class Deleted(Struct):
    deleted: list[str]  # the root of the tree


class Resumed(Struct):
    runs: list[str]


class Decided(Struct, omit_defaults=True):
    run: str
    warning: str | None = None  # why the run does not go on now


class Health(Struct):
    status: str


class Fault(Struct):
    error: str
    detail: str
    run: str | None = None


_SCHEMAS = (
    NewRun, NewMessage, NewEvent, NewDecision, Accepted, Ignored, Started, Run, Agents, Delivery, Health,
    Fault, Paused, Resumed, Decided, Reloaded, Deleted, Recorded,
)  # fmt: skip
_REFERENCE = "#/components/schemas/{name}"
_MEANINGS = {
    401: "The token or signature is missing or wrong",
    403: "The token may not do this",
    404: "No such thing",
    408: "The body came too slowly",
    409: "Already decided, or otherwise in conflict",
    410: "Expired",
    413: "The body is too large",
    422: "Not valid",
    429: "Admission said no",
    503: "Not now; nothing was recorded",
}


def components() -> dict[str, Any]:
    return msgspec.json.schema_components(_SCHEMAS, ref_template=_REFERENCE)[1]


def content(kind: Any) -> dict[str, Any]:
    schema = msgspec.json.schema_components([kind], ref_template=_REFERENCE)[0][0]
    return {"content": {"application/json": {"schema": schema}}}


def described(gives: Any, *errors: int, takes: Any = None, status: int = 200) -> dict[str, Any]:
    """The arguments of a route's decorator."""
    codes = {401, 403, 422, 503, *errors, *((408, 413) if takes else ())}
    responses = {code: {"description": _MEANINGS[code], **content(Fault)} for code in sorted(codes)}
    return {
        "status_code": status,
        "responses": {status: content(gives) if gives else {}, **responses},
        "openapi_extra": {"requestBody": {"required": True, **content(takes)}} if takes else None,
    }
