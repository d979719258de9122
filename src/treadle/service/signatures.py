"""Webhook signatures: the Standard Webhooks, GitHub and Slack ways. Each is over the body's exact bytes."""

import base64
import hashlib
import hmac
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import assert_never

from standardwebhooks import Webhook, WebhookVerificationError

from treadle.config.service import Hook
from treadle.service.errors import Unauthenticated

_WINDOW = 300  # seconds by which a signed time may differ from ours


def verify(hook: Hook, headers: Mapping[str, str], body: bytes) -> str | None:
    """The sender's id for this delivery, if a header gives one. Header names are in lower case."""
    match hook.scheme:
        case "standard":
            for key in _keys(hook.secret):
                with suppress(WebhookVerificationError, ValueError):
                    Webhook(key).verify(body, dict(headers), json_parse=False)
                    return headers["webhook-id"]
            raise _refusal("webhook-signature", "the secret and the sender's clock")
        case "github":
            if not _same(headers.get("x-hub-signature-256", ""), "sha256=", hook.secret, body):
                raise _refusal("X-Hub-Signature-256", "the secret")
            return headers.get("x-github-delivery")
        case "slack":
            if not is_from_slack(hook.secret, headers, body):
                raise _refusal("X-Slack-Signature", "the secret and the sender's clock")
            return None
        case _:
            assert_never(hook.scheme)


def is_from_slack(secret: str, headers: Mapping[str, str], body: bytes) -> bool:
    stamp = headers.get("x-slack-request-timestamp", "")
    fresh = re.fullmatch(r"[0-9]{1,12}", stamp) and abs(time.time() - int(stamp)) <= _WINDOW
    signed = b"v0:%b:%b" % (stamp.encode(errors="replace"), body)
    return bool(fresh) and _same(headers.get("x-slack-signature", ""), "v0=", secret, signed)


def sign(secret: str | None, id: str, body: bytes) -> dict[str, str]:
    """The Standard Webhooks headers for a message that leaves now."""
    now = datetime.now(UTC)
    headers = {"webhook-id": id, "webhook-timestamp": str(int(now.timestamp()))}
    if secret:
        headers["webhook-signature"] = " ".join(Webhook(key).sign(id, now, body) for key in _keys(secret))
    return headers


def _keys(secret: str) -> list[bytes]:
    """The specification's secrets are base64, and other text is its own key. `hunter22` could be either."""
    encoded = secret.removeprefix("whsec_").rstrip("=")
    try:
        decoded = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        decoded = b""
    if decoded and secret.startswith("whsec_"):
        return [decoded]
    return [key for key in (secret.encode(), decoded) if key]


def _same(shown: str, prefix: str, secret: str, signed: bytes) -> bool:
    expected = prefix + hmac.new(secret.encode(), signed, hashlib.sha256).hexdigest()
    return hmac.compare_digest(shown.encode(errors="replace"), expected.encode())


def _refusal(header: str, what: str) -> Unauthenticated:
    return Unauthenticated(f"The {header} header is missing or does not fit this body. Check {what}.")
