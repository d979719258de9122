"""What a provider's error means: whether to try again, and what to tell the user."""

import json
import math
import re
import time
from collections.abc import Mapping
from contextvars import ContextVar
from email.utils import parsedate_to_datetime

from treadle.core.errors import ModelError
from treadle.core.secrets import MARK
from treadle.core.truncation import shorten

# Not compiled here: most runs meet no error, and start-up would pay for it.
_QUOTA = (
    r"insufficient.(quota|balance|credits|funds)|credit_balance_exhausted|spend_limit_(exceeded|reached)"
    r"|billing_(error|hard_limit|not_active)|organization_usage_limit_exceeded|credit balance is too low"
    r"|quotaid\W+\w{0,80}perday|reached your specified (\w+ )?api usage limit|used all available credits"
    r"|monthly spending limit|key limit exceeded|budget (has been )?exceeded|budget_exceeded"
    r"|exceeded_current_quota|blocked_api_access|arrearage"
    r"|servicequotaexceeded|too many tokens per day|billing_disabled"
)
_AUTH = (
    r"authentication_error|permission_error|(invalid|incorrect).api.key|api_key_invalid"
    r"|api key (not valid|expired|is invalid)|organization (has been|is) (disabled|restricted)"
)
_RATE = r"rate_limit|resource_exhausted"
_INVALID = r"invalid_(request|prompt|image|argument)|not_found|badrequest"
_NO_MODEL = (
    r"model_not_found|(invalid|not a valid|unknown) model\b|model identifier is invalid|on-demand throughput"
)
_OVERFLOW = (
    r"context_length_exceeded|exceed_context_size|prompt (is )?too long|input is too long"
    r"|maximum (context|prompt|model) length|input token count.{0,40}exceeds|too many total text bytes"
    r"|(exceeds?|greater than|longer than|larger than).{0,40}context (window|size|length|limit)"
    r"|context (window|size|length).{0,30}exceeded|context the overflows|max_new_tokens. must be <="
    r"|too.many.(prompt|input).tokens|length of all messages is too long|reduce the length of the messages"
    r"|exceeded model token limit|range of input length|prompt exceeds max length|context_window_exceeded"
    r"|input tokens exceed"
)
# The model's own reply, which the server could not parse or which broke a schema.
_MALFORMED = (
    r"tool_use_failed|(output_parse|json_validate)_failed|malformed_function_call|unexpected_tool_call"
    r"|error parsing tool call|failed to parse (input at pos|tool call arguments)"
)
ROLE_ORDER = (
    r"(must|should|requests) alternate|unexpected role|expected last role|successive user|message_order"
    r"|cannot be provided in the same turn"
)
NO_SYSTEM_ROLE = (
    r"system (role|message|prompt)s?\b.{0,20}not |support 'system'"
    r"|developer instruction|only user and assistant roles"
)
# Servers that run a model themselves answer 500 when its template or its encoder rejects a request.
_REJECTED_AS_500 = (
    rf"{ROLE_ORDER}|{NO_SYSTEM_ROLE}|call ids should be|unsupported content\[\]\.type|unknown part type"
    r"|image input is not supported|required for image input|failed to (load|process|decode) (the )?image"
)
# A content filter or a firewall answers 403 for what a request holds, though the key is good.
_REJECTED_AS_403 = r"input was flagged|content violates|sorry, you have been blocked"
# Rejections that come as a 404, which otherwise means that there is no such model.
_REJECTED_AS_404 = r"no endpoints found that|only supported in v1/responses|item with id"
_WINDOWS = (
    r'"n_ctx": ?(\d+)',
    r"(?:\d|tokens) (?:>|\\u003e) (\d+)",
    r"maximum (?:context|prompt|model) length (?:is|of) \(?(\d+)",
    r"tokens allowed \(?(\d+)",
    r"context (?:window|size|length) (?:of only |of |is |\()(\d+)",
    r"(?:limit of|token limit:|must be <=|length should be \[1,) (\d+)",
    r"with (\d+) maximum context length",
)
_GOOGLE_DELAY = r'"retrydelay": ?"(\d{1,9}(?:\.\d+)?)s"'
_LONGEST_PAGE = 2**16  # bytes of a web page that are searched for its title

# The credentials of the request that this task is making. Servers quote a key that they reject.
secrets: ContextVar[tuple[str, ...]] = ContextVar("treadle_request_secrets", default=())


class RateLimited(ModelError):
    """The provider wants fewer requests, from every run of this process."""


class NotServed(ModelError):
    """The server knows no such model or path, so no change to the request would help."""


class BadRequest(ModelError):
    """The server will not take the request as it is."""

    said = ""  # its reason in lower case, with the parameter that it names
    streamed = False  # part of a reply may have come first


class Malformed(ModelError):
    """The server threw away the model's reply."""


def from_response(status: int, headers: Mapping[str, str], body: bytes) -> ModelError:
    text = body.decode(errors="replace")
    if 300 <= status < 400:  # following it could hand the key to another host
        where = quote(headers.get("location", "").partition("?")[0], 200)
        return ModelError(f"HTTP {status}: it redirects to {where}. Set that address, if you trust it.")
    try:
        document = json.loads(text)
        said, text = _message(document), _own_words(document)
    except (ValueError, RecursionError):
        said = _page_title(text)
    delay = asked_delay(headers)
    text += headers.get("x-amzn-errortype", "")  # the only place where AWS names the kind
    error = _classify(status, f"HTTP {status}: {_sentence(said)}", text.lower(), delay)
    match headers.get("x-should-retry"):
        case "false":
            error.retry_after = math.inf
        case "true" if error.fault == "rejected":
            error.fault, error.retry_after = "unavailable", delay
    return error


def from_stream(error: object) -> ModelError:
    """An error inside a 200 response. With no sign of its kind, it is taken for an outage."""
    text = _own_words(error).lower()
    if code := re.search(r'"(?:code|status|status_code)": "?([45]\d\d)\b', text):
        status = int(code[1])
    else:
        status = 429 if re.search(_RATE, text) else 400 if re.search(_INVALID, text) else 500
    found = _classify(status, _sentence(_message(error)), text, None)
    if isinstance(found, BadRequest):
        found.streamed = True
    return found


def from_page(page: bytes) -> ModelError:
    """A web page where a reply should be."""
    title = quote(_page_title(page[:_LONGEST_PAGE].decode(errors="replace")), 100)
    return ModelError(f"the server sent a web page ({title}). Check the base URL.", "unavailable")


def quote(said: str, limit: int) -> str:
    """A server's words, for a message. Secrets go first, since one that was cut could not be found."""
    return shorten(without_secrets(said), limit)


def without_secrets(text: str) -> str:
    for secret in secrets.get():
        text = text.replace(secret, MARK)
    return text


def _page_title(page: str) -> str:
    title = re.search(r"<title[^>]{0,100}>([^<]*)", page, re.IGNORECASE)
    return title[1] if title else re.sub(r"<[^<>]*>", " ", page)


def _own_words(error: object) -> str:
    """Without the fields that quote the request, since a tool's result may read like any fault."""
    return json.dumps(json.loads(json.dumps(error), object_hook=_without_input))


def _without_input(fields: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if name not in ("input", "flagged_input")}


def _classify(status: int, message: str, text: str, delay: float | None) -> ModelError:
    if re.search(_MALFORMED, text):  # first, as the text may hold any words that the model wrote
        return Malformed(message)
    if status == 402 or re.search(_QUOTA, text):
        return ModelError(message, "quota")
    if status == 403 and re.search(_REJECTED_AS_403, text):
        return _rejected(BadRequest(message), text)
    if status in (401, 403) or re.search(_AUTH, text):
        return ModelError(message, "auth")
    if status == 429:
        if delay is None and (named := re.search(_GOOGLE_DELAY, text)):
            delay = float(named[1])
        return RateLimited(message, "unavailable", retry_after=delay)
    if status == 413 and "token" not in text:  # too many bytes, so attachments may be the cause
        return _rejected(BadRequest(message, "overflow", window=_window(text)), text)
    if status == 413 or re.search(_OVERFLOW, text):
        return ModelError(message, "overflow", window=_window(text))
    if status in (408, 409, 424) or (status >= 500 and not re.search(_REJECTED_AS_500, text)):
        return ModelError(message, "unavailable", retry_after=delay)
    if re.search(_NO_MODEL, text) or (status in (404, 405) and not re.search(_REJECTED_AS_404, text)):
        return NotServed(message)
    return _rejected(BadRequest(message), text)


def _rejected(error: BadRequest, text: str) -> BadRequest:
    parameter = re.search(r'"param": ?"([^"]{1,100})"', text)
    error.said = f"{str(error).lower()} {parameter[1] if parameter else ''}"
    return error


def _window(text: str) -> int | None:
    text = re.sub(r"(?<=\d),(?=\d{3})", "", text)
    found = (match[1] for pattern in _WINDOWS if (match := re.search(pattern, text)))
    return next((int(digits) for digits in found if 2 < len(digits) < 10), None)


def _message(error: object) -> str:
    """The words of an error, however a server or a gateway has wrapped them."""
    for _ in range(8):
        if isinstance(error, list) and error:
            error = error[0]
        elif isinstance(error, dict):
            metadata = error.get("metadata")
            if isinstance(metadata, dict) and metadata.get("raw"):  # OpenRouter's upstream provider
                return f"{error.get('message')}: {metadata['raw']}"
            key = next((key for key in ("message", "Message", "error", "detail") if error.get(key)), None)
            if key is None:
                break
            error = error[key]
    return error if isinstance(error, str) else json.dumps(error)


def _sentence(text: str) -> str:
    line = quote(text.encode(errors="replace").decode(), 600) or "no reason was given"
    return line if line.endswith((".", "!", "?", "…")) else line + "."


def asked_delay(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        try:
            if (seconds := float(headers.get(name, "")) * unit) >= 0:
                return seconds
        except ValueError:
            continue
    try:
        return max(0.0, parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None
