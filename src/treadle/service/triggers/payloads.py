"""A trigger's payload: read it, filter it, and put it into a prompt as data."""

import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from treadle.core import untrusted
from treadle.core.errors import ConfigError
from treadle.core.nesting import DEEPEST, too_deep
from treadle.stores import codec
from treadle.util.text import listed

_FIELD = re.compile(r"\{([A-Za-z_][\w.*-]*)\}")


def parse(body: bytes, content_type: str) -> Any:
    """JSON, a form (whose lone `payload` field GitHub and Slack fill with JSON), or else text."""
    text = body.decode("utf-8-sig", "replace")
    try:
        # `json` takes NaN and half of an emoji, as senders write them. Encoding turns both into sound JSON.
        return msgspec.json.decode(codec.encode(shallow(json.loads(text))))
    except RecursionError:
        raise _too_deep() from None
    except ValueError:
        if not content_type.lower().startswith("application/x-www-form-urlencoded"):
            return text
    form = dict(parse_qsl(text, keep_blank_values=True))
    return parse(form["payload"].encode(), "") if list(form) == ["payload"] else form


def shallow(payload: Any) -> Any:
    if too_deep(payload):
        raise _too_deep()
    return payload


def passes(conditions: Mapping[str, Any], payload: Any, headers: Mapping[str, str]) -> bool:
    """Every path must lead to its value, or to one of its list. `*` stands for any item of a list."""
    for path, wanted in conditions.items():
        found = {_as_text(each) for each in at(path, payload, headers)}
        if found.isdisjoint(map(_as_text, [None] if wanted is None else listed(wanted))):
            return False
    return True


def prompt(template: str, source: str, payload: Any, headers: Mapping[str, str]) -> str:
    """The template with its `{fields}` filled in, or else followed by the whole payload."""
    values = {path: _shown(at(path, payload, headers)) for path in _FIELD.findall(template)}
    whole = "" if values else _shown([payload])
    tag = untrusted.tag_for(whole, *values.values())
    text = _FIELD.sub(
        lambda field: f"<{tag}>{values[field[1]]}</{tag}>", template or f"Handle this {source}."
    )
    return text + untrusted.warning(tag, source) + ("" if values else f"\n<{tag}>\n{whole}\n</{tag}>")


def at(path: str, payload: Any, headers: Mapping[str, str]) -> list[Any]:
    first, _, rest = path.partition(".")
    if first == "headers" and rest.lower() in headers:
        return [headers[rest.lower()]]
    if first == "payload" and not (isinstance(payload, dict) and first in payload):
        path = rest
    found = [payload]
    for step in filter(None, path.split(".")):
        found = [child for each in found for child in _children(each, step)]
    return found


def _children(value: Any, step: str) -> list[Any]:
    if isinstance(value, dict):
        return [value[step]] if step in value else []
    if isinstance(value, list):
        is_index = step.isdecimal() and len(step) < 20  # `int` raises at a few thousand digits
        return value if step == "*" else value[int(step) : int(step) + 1] if is_index else []
    return []


def _as_text(value: Any) -> str:
    """As text, so that `5` in a file matches "5" in a form."""
    return value if isinstance(value, str) else codec.encode(value).decode()


def _shown(found: list[Any]) -> str:
    return _as_text(found[0] if len(found) == 1 else found) if found else "(missing)"


def _too_deep() -> ConfigError:
    return ConfigError(f"The payload is nested more than {DEEPEST} levels deep. Send a flatter one.")
