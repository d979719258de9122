"""A message as it leaves. The outbox holds only what any target may see, and the rest is added here."""

import mimetypes
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec

from treadle.config.service import Target
from treadle.core import attachments
from treadle.core.outcomes import Attachment, Request
from treadle.service.delivery import formatting, links
from treadle.stores.outbox import Delivery
from treadle.stores.service import link_keys
from treadle.stores.store import SqlStore
from treadle.util import clock


class Undelivered(Exception):
    """The attempt failed. The message holds no address, since one may be a secret."""

    def __init__(
        self,
        message: str,
        *,
        final: bool = False,
        message_at_fault: bool = False,
        retry_after: float | None = None,
        throttled: bool = False,  # the target is well, and only wants it later, so the attempt does not count
    ) -> None:
        super().__init__(message)
        self.final, self.retry_after, self.throttled = final, retry_after, throttled
        self.message_at_fault = final or message_at_fault  # so the target may still take other messages


@dataclass(frozen=True)
class Message:
    delivery: Delivery
    fields: dict[str, Any]
    folder: Path  # the agent file's
    parts_sent: int
    on_part: Callable[[int], Awaitable[None]]  # is told how many parts have been sent

    @property
    def files(self) -> dict[str, bytes]:
        """By name, for a target that takes them side by side."""
        drafts = [each for each in self.fields.get("requests", ()) if each.get("attachments")]
        found = {each["name"]: each["data"] for each in self.fields.get("attachments", ())}
        for request in drafts:
            prefix = f"{request['id']}-" if len(drafts) > 1 else ""
            found |= {prefix + each["name"]: each["data"] for each in request["attachments"]}
        return found


async def complete(
    store: SqlStore, target: Target, identity: str, fields: dict[str, Any], url: str | None
) -> None:
    """Add the bytes of an answer's files, and the drafts and links that this target asked for."""
    if listed := fields.get("attachments"):
        fields["attachments"] = await _files(store, fields["run"], msgspec.convert(listed, list[Attachment]))
    for brief in fields.get("requests", ()) if target.gets_drafts or target.link else ():
        request = await store.request(brief["id"])
        if target.gets_drafts:
            brief |= formatting.draft_fields(request)
            brief["attachments"] = await _files(store, request.run, request.attachments)
        if url and (link := await _link(store, target, identity, request)):
            brief |= {"link": f"{url}/{links.PATH}/{link}", "link_expires": link.expires}


async def _link(store: SqlStore, target: Target, identity: str, request: Request) -> links.Link | None:
    if (options := target.link_options) is None or not await store.still_open([request]):
        return None
    if request.reviewer and request.reviewer.lower() != options.name.lower():
        return None
    expires = min(clock.now() + options.lifetime, request.expires or float("inf"))
    return links.signed(
        await store.database.write(link_keys.for_signing), request, identity, int(expires) + 1
    )


async def _files(store: SqlStore, run: str, files: Sequence[Attachment]) -> list[dict[str, Any]]:
    contents = attachments.read(await store.events(run), files) if files else {}
    return [
        {
            "name": name,
            "media_type": media_type(name),
            "size": len(data),
            "sha256": sha256(data).hexdigest(),
            "data": data,
        }
        for name, data in contents.items()
    ]


def media_type(name: str) -> str:
    """Not one that a mail reader would take apart, nor that of what is inside an archive."""
    kind, packed = mimetypes.guess_type(name)
    plain = kind is not None and not packed and not kind.startswith(("message/", "multipart/"))
    return kind if kind and plain else "application/octet-stream"
