"""One attempt to send one message to Slack, through its SDK. The outbox does the retrying."""

import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import aiohttp

from treadle.config.service import OnSlack, ToSlack
from treadle.core.closure import Closure
from treadle.core.outcomes import Request
from treadle.core.truncation import shorten
from treadle.models.errors import asked_delay
from treadle.service.delivery import formatting, slack_blocks
from treadle.service.delivery.message import Message, Undelivered
from treadle.service.delivery.slack_blocks import Block
from treadle.service.delivery.splitting import split
from treadle.stores.outbox import ANSWER
from treadle.stores.service import slack_messages
from treadle.stores.store import SqlStore
from treadle.util import clock, words

if TYPE_CHECKING:
    from slack_sdk.web.async_client import AsyncWebClient

UPDATE, REPLY = "slack.update", "slack.reply"  # types of messages: see `sending.py` and `service/slack.py`
CHANNEL, THREAD = "slack_channel", "slack_thread"  # labels of a run that a Slack message started

TIME = 60.0  # seconds for each call, which may be an upload
_LITERAL: dict[str, Any] = {"parse": "none", "link_names": False}
_NO_PREVIEWS: dict[str, Any] = {"mrkdwn": False, "unfurl_links": False, "unfurl_media": False}
_FINAL = ("message_not_found", "cant_update_message", "edit_window_closed", "user_not_in_channel")
_BAD_MESSAGE = ("invalid_blocks", "msg_too_long", "msg_blocks_too_long", "file_type_not_allowed")
_ADVICE = {
    "channel_not_found": "Check the channel's name, and invite the app to it.",
    "not_in_channel": "Invite the app to the channel.",
    "invalid_auth": "The token must be the app's bot token, which starts with xoxb-.",
    "missing_scope": "The app needs the scopes chat:write and files:write.",
}


async def send(store: SqlStore, target: ToSlack, message: Message, url: str | None) -> None:
    """Raises `Undelivered`."""
    from slack_sdk.errors import SlackApiError, SlackClientError
    from slack_sdk.web.async_client import AsyncWebClient

    address = os.environ.get("SLACK_API_URL") or AsyncWebClient.BASE_URL
    try:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIME), trust_env=True) as session:
            client = AsyncWebClient(target.token, address, session=session, retry_handlers=[])
            client.proxy = None  # the session finds it, and unlike the SDK obeys NO_PROXY
            await _Attempt(client, store, target, message, url).make()
    except SlackApiError as error:
        raise _refused(error.response) from None
    except (SlackClientError, aiohttp.ClientError, OSError, TimeoutError) as error:
        raise Undelivered(f"Slack could not be reached: {type(error).__name__}.") from None


def _refused(response: Any) -> Undelivered:
    status, data = getattr(response, "status_code", None), getattr(response, "data", None)
    word = shorten(str(data.get("error", "")), 60) if isinstance(data, dict) else ""
    return Undelivered(
        f"Slack answered {word or status or 'with no JSON'}. {_ADVICE.get(word, '')}".strip(),
        final=word in _FINAL,
        message_at_fault=word in _BAD_MESSAGE,
        retry_after=asked_delay(response.headers),
        throttled=status == 429,
    )


@dataclass
class _Attempt:
    client: "AsyncWebClient"
    store: SqlStore
    target: ToSlack
    message: Message
    url: str | None

    async def make(self) -> None:
        fields = self.message.fields
        if fields["type"] == UPDATE:
            await self._update(fields["message"])
        elif fields["type"] == REPLY:
            await self.client.chat_postEphemeral(
                **fields["to"],
                **_LITERAL,
                **_content(fields["detail"], [slack_blocks.plain(fields["detail"])]),
            )
        else:
            await self._send_parts()

    async def _send_parts(self) -> None:
        """The rest of a long answer, and any files, go into the thread of the first part."""
        fields, sent = self.message.fields, self.message.parts_sent
        parts: list[Callable[[], Awaitable[None]]]
        if fields["type"] == ANSWER:
            text = words.safe_lines(formatting.text(fields)).strip() or "(no text)"
            first, *rest = split(text, slack_blocks.PART, fields["run"])
            parts = [partial(self._post, first, slack_blocks.answer(first))]
            parts += [partial(self._post_in_thread, each) for each in rest]
        elif fields.get("requests"):
            request = await self.store.request(fields["requests"][0]["id"])
            parts = [partial(self._ask, request)]
            if self.target.gets_drafts and slack_blocks.is_long(request):
                whole = formatting.facts(formatting.all_fields(request)).encode()
                parts.append(partial(self._upload, f"{request.kind}-{request.id}.txt", whole))
        else:
            parts = [partial(self._post, formatting.headline(fields), slack_blocks.notice(fields))]
        for name, data in self.message.files.items():  # Slack takes no empty file
            parts.append(
                partial(self._upload, name, data)
                if data
                else partial(self._post_in_thread, f"{name} is empty.")
            )
        for count, part in enumerate(parts[sent:], sent + 1):
            await part()
            if count < len(parts):
                await self.message.on_part(count)

    @property
    def _thread(self) -> dict[str, Any]:
        """Where the conversation is, if this is a reply in one."""
        labels = self.message.fields.get("labels", {})
        is_reply = isinstance(self.target, OnSlack)
        return {"channel": labels[CHANNEL], "thread_ts": labels[THREAD]} if is_reply else {}

    async def _post(
        self, text: str, blocks: list[Block], request: str | None = None, buttons: bool = False
    ) -> None:
        place, delivery = self._thread or {"channel": self.target.slack}, self.message.delivery
        reply = await self.client.chat_postMessage(
            **place, **_LITERAL, **_NO_PREVIEWS, **_content(text, blocks)
        )
        await self.store.database.write(
            lambda connection: slack_messages.add(
                connection, delivery, reply["channel"], reply["ts"], request, buttons
            )
        )

    async def _ask(self, request: Request) -> None:
        text, blocks, is_open = await self._request_message(request)
        await self._post(text, blocks, request.id, is_open)

    async def _update(self, delivery: str) -> None:
        posted = await self._posted(delivery)
        text, blocks, is_open = await self._request_message(await self.store.request(posted.request or ""))
        await self.client.chat_update(
            channel=posted.channel, ts=posted.ts, **_LITERAL, **_content(text, blocks)
        )
        if is_open:
            await self.store.database.write(lambda connection: slack_messages.set_buttons(connection, posted))

    async def _request_message(self, request: Request) -> tuple[str, list[Block], bool]:
        """The text and blocks of its message, and whether it is open."""
        text, closure = formatting.asks(formatting.all_fields(request)), None
        if not await self.store.still_open([request]):
            # A cancelled sub-agent's journal may not say so yet.
            closure = await self.store.closure(request) or Closure("withdrawn", clock.now())
            text = f"{text}: {words.closed(closure)}"
        identity = self.message.delivery.target
        blocks = slack_blocks.request_message(self.target, identity, request, closure, self.url)
        return text, blocks, closure is None

    async def _post_in_thread(self, text: str) -> None:
        content = _content(text, slack_blocks.answer(text))
        await self.client.chat_postMessage(
            **await self._thread_for_parts(), **_LITERAL, **_NO_PREVIEWS, **content
        )

    async def _upload(self, name: str, data: bytes) -> None:
        await self.client.files_upload_v2(**await self._thread_for_parts(), filename=name, file=data)

    async def _thread_for_parts(self) -> dict[str, Any]:
        if self._thread:
            return self._thread
        posted = await self._posted(self.message.delivery.id)
        return {"channel": posted.channel, "thread_ts": posted.ts}

    async def _posted(self, delivery: str) -> slack_messages.Posted:
        target = self.message.delivery.target
        posted = await self.store.database.read(lambda each: slack_messages.get(each, delivery, target))
        if posted is None:
            raise Undelivered("The message that this belongs to is not known.", final=True)
        return posted


def _content(text: str, blocks: list[Block]) -> dict[str, Any]:
    """Slack shows `text` only in a notification."""
    return {"text": slack_blocks.escaped(shorten(text, 300)), "blocks": blocks}
