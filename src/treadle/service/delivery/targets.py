"""One attempt to send one message: to a webhook, a file, a command, Slack, or chat and email by Apprise."""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from datetime import UTC, datetime
from functools import partial
from importlib import import_module
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, assert_never
from urllib.parse import urlsplit

import aiohttp
import msgspec

from treadle.config.service import PLACES, Target, ToApprise, ToCommand, ToFile, ToSlack, ToWebhook
from treadle.core.calls import derive_id
from treadle.core.errors import ConfigError
from treadle.core.truncation import shorten
from treadle.models.errors import asked_delay
from treadle.service import signatures
from treadle.service.delivery import formatting, slack
from treadle.service.delivery.message import Message, Undelivered, media_type
from treadle.service.delivery.splitting import split
from treadle.stores import codec
from treadle.stores.outbox import Delivery
from treadle.stores.store import SqlStore
from treadle.util.files import save
from treadle.util.process import run_command
from treadle.util.tasks import call_within
from treadle.util.threads import in_thread

WEB_TIME = 15.0  # seconds
_SLOWEST = 200_000  # bytes a second, at which attached files get more time
_COMMAND_TIME = 120.0  # also for a file, or a part of a chat message
_BAD_MESSAGE = (400, 413, 415, 422)  # statuses of a receiver that is up
_MARKUP = 30  # characters that a part's number, and the markup of its title, may take


def identity(target: Target) -> str:
    """Stays the same when a secret is rotated, or the list is put in another order."""
    return derive_id(type(target).__name__, msgspec.structs.astuple(target)[0])


def label(target: Target) -> str:
    """Fit to show and to store, which an undecodable file name is not."""
    return codec.encodable(_label(target))


def _label(target: Target) -> str:
    match target:
        case ToWebhook():
            return f"webhook {urlsplit(target.webhook).netloc.rpartition('@')[2]}"
        case ToFile():
            return f"file {target.file}"
        case ToCommand():
            return f"command {shorten(' '.join(target.command.split()[:1]).partition('=')[0], 60)}"
        case ToApprise():
            return f"apprise {target.apprise.partition('://')[0]}"
        case ToSlack():
            return f"slack {target.slack}"
        case _:
            assert_never(target)


def check(target: Target) -> None:
    if isinstance(target, ToSlack):  # now, since later it would hold up every run
        import_module("slack_sdk.web.async_client")
    if isinstance(target, ToApprise) and not _apprise(target):
        raise ConfigError(
            "Apprise cannot read the address of an 'apprise' target. Write it like slack://TOKEN/#channel "
            "or mailto://USER:PASSWORD@example.org."
        )


async def send(store: SqlStore, target: Target, message: Message, url: str | None) -> None:
    """Raises `Undelivered`. `url` is the console's."""
    match target:
        case ToWebhook():
            await _post(target, message.delivery, codec.encode(message.fields))
        case ToFile():
            await call_within(_COMMAND_TIME, _write, _path(target, message.delivery), message)
        case ToCommand():
            await _run(target, message)
        case ToApprise():
            await _notify(target, message)
        case ToSlack():
            await slack.send(store, target, message, url)
        case _:
            assert_never(target)


async def _post(target: ToWebhook, delivery: Delivery, body: bytes) -> None:
    headers = {"content-type": "application/json", **signatures.sign(target.secret, delivery.id, body)}
    seconds = WEB_TIME + len(body) / _SLOWEST
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(seconds), trust_env=True) as session,
            session.post(
                target.webhook, data=BytesIO(body), headers=headers, allow_redirects=False
            ) as response,
        ):
            if not 200 <= response.status < 300:
                raise Undelivered(
                    f"The receiver answered {response.status}.",
                    final=response.status == 410,  # how a receiver says "never again"
                    message_at_fault=response.status in _BAD_MESSAGE,
                    retry_after=asked_delay(response.headers),
                )
    except TimeoutError:
        raise Undelivered(f"The receiver did not answer within {seconds:.0f} seconds.") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        why = str(error) if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
        raise Undelivered(f"The receiver could not be reached: {why}") from None


def _path(target: ToFile, delivery: Delivery) -> Path:
    """Ids and agent names hold no separator and begin with no dot, so none can lead out of the folder."""
    date = datetime.fromtimestamp(delivery.created, UTC).date().isoformat()
    values = dict(zip(PLACES, (delivery.run, delivery.agent, date, delivery.id), strict=True))
    return Path(re.sub(r"\{(\w+)\}", lambda name: values.get(name[1], name[0]), target.file))


def _write(path: Path, message: Message) -> None:
    """A message that failed before goes beside a newer file, which may be the only copy of a later answer."""
    delivery = message.delivery
    late = delivery.error is not None
    try:
        if late and path.is_file() and path.stat().st_mtime > delivery.created:
            path = path.with_stem(f"{path.stem}.{delivery.id}")
        # The files come first, so that whoever sees the text finds them all.
        _write_files(path.with_name(f"{path.name}.attachments"), message.files)
        save(path, formatting.text(message.fields).encode())
        if late:  # so that a later answer that is late too replaces it
            with suppress(OSError):
                os.utime(path, (delivery.created, delivery.created))
    except (OSError, ValueError) as error:
        raise Undelivered(f"Cannot write {path}: {getattr(error, 'strerror', error)}.") from None


def _write_files(folder: Path, files: dict[str, bytes]) -> None:
    """They take the place of an earlier answer's, as the text does."""
    if folder.is_symlink():
        raise Undelivered(f"Cannot write in {folder}: it is a link.")
    for old in folder.iterdir() if folder.is_dir() else ():
        old.unlink()
    for name, data in files.items():
        save(folder / name, data)


async def _run(target: ToCommand, message: Message) -> None:
    delivery, text = message.delivery, formatting.text(message.fields)
    env = {
        "TREADLE_RUN": delivery.run,
        "TREADLE_AGENT": delivery.agent,
        "TREADLE_DELIVERY": delivery.id,
        "TREADLE_TYPE": delivery.type,
    }
    with ExitStack() as stack:
        if message.files:
            env["TREADLE_ATTACHMENTS"] = folder = stack.enter_context(TemporaryDirectory())
            await in_thread(_write_files, Path(folder), message.files)
        code, output = await run_command(
            target.command, message.folder, _COMMAND_TIME, stdin=text.encode(), env=env, limit=2000
        )
    if code:
        raise Undelivered(f"The command ended with exit code {code}. {output}".strip())


async def _notify(target: ToApprise, message: Message) -> None:
    """Apprise can split a text, but a later attempt would send all of its parts again."""
    with TemporaryDirectory() if message.files else nullcontext("") as folder:
        parts = await in_thread(_parts, target, message, Path(folder))
        for count, send_part in enumerate(parts[message.parts_sent :], message.parts_sent + 1):
            if not await call_within(_COMMAND_TIME, send_part):
                raise Undelivered(
                    "Apprise could not send it. Try the address with: apprise -vv -b test ADDRESS"
                )
            if count < len(parts):
                await message.on_part(count)


def _parts(target: ToApprise, message: Message, folder: Path) -> list[Callable[[], object]]:
    import apprise
    from apprise.attachment.file import AttachFile
    from apprise.plugins.email import NotifyEmail

    from treadle.service.delivery import mail

    delivery, files = message.delivery, []
    for number, (name, data) in enumerate(message.files.items()):
        (path := folder / str(number)).write_bytes(data)  # Apprise would expand a `$` in its own name
        files.append(AttachFile(str(path), name=name, mimetype=media_type(name)))  # type: ignore[no-untyped-call]
    title = formatting.title(message.fields)
    parts: list[Callable[[], object]] = []
    for service in _apprise(target):
        notify = apprise.Apprise(service).notify
        if isinstance(service, NotifyEmail) and service.resolve_format("text") == "html":  # its address asks
            parts.append(partial(notify, mail.html(message.fields), title, body_format="html", attach=files))
            continue
        text = formatting.text(message.fields).strip() or "(no text)"
        if files and not service.attachment_support:
            text += f"\n\nThis service takes no files, so these are left out: {', '.join(message.files)}"
        texts, limit = [text], service.body_maxlen
        has_limit = limit != apprise.NotifyBase.body_maxlen  # email, for one, leaves it at the default
        if service.overflow_mode == "split" or (has_limit and "overflow=" not in target.apprise):
            service.overflow_mode = apprise.OverflowMode.SPLIT  # in case escaping makes a part too long
            texts = split(text, max(limit - len(title) - _MARKUP, limit // 2, 2), delivery.run)
        for number, each in enumerate(texts, 1):
            numbered = f"{title} ({number}/{len(texts)})" if len(texts) > 1 else title
            attach = files if files and service.attachment_support and number == len(texts) else None
            parts.append(partial(notify, each, numbered, body_format="text", attach=attach))
    return parts


def _apprise(target: ToApprise) -> Any:
    import apprise

    apprise.logger.propagate = False  # its warnings quote addresses, and those hold keys
    return apprise.Apprise(target.apprise)
