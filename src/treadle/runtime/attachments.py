"""Attaching files to an answer. The bytes are journalled, so no later change to a file reaches anyone."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.core import attachments
from treadle.core.errors import ToolError
from treadle.core.events import Attached
from treadle.core.outcomes import Attachment, Done
from treadle.core.secrets import MARK
from treadle.middleware.chain import Veto
from treadle.runtime.active_run import ActiveRun
from treadle.runtime.site import files_of
from treadle.util.threads import in_thread

if TYPE_CHECKING:  # a run that attaches nothing does not load the file tools
    from treadle.tools.builtin.files.folder import Folder

Captured = dict[str, bytes]  # by the path in the workspace
TOOL = "attach"  # as which middleware is given a file's text


def capture(run: ActiveRun, path: str | Path, earlier: Captured) -> Captured:
    """`earlier`, and this file as it is now. Raises `ToolError`. Safe from any thread."""
    from treadle.tools.builtin.files.reading import open_regular

    folder = files_of(run)
    real = folder.resolve(os.fspath(path))
    name = folder.relative(real)
    with open_regular(real, name) as file:
        size, data = os.fstat(file.fileno()).st_size, file.read(attachments.MOST_BYTES + 1)
    if len(data) > attachments.MOST_BYTES:
        raise attachments.too_large(f"{name} has", size)
    captured = earlier | {run.tree.scrub(name): _without_secrets(data, name, run.tree.scrub.secrets)}
    _with(run, captured)
    return captured


async def screened(run: ActiveRun, captured: Captured) -> Captured:
    """Each file as the run's middleware leaves it. Raises `ToolError`."""
    kept = captured.copy()
    for name, data in captured.items() if run.middleware.screens_results else ():
        try:
            kept[name] = await _screened(run, name, data)
        except Veto as veto:
            raise ToolError(f"{name}: {veto}") from None
    return kept


async def _screened(run: ActiveRun, name: str, data: bytes) -> bytes:
    """Middleware can refuse a file that is not text, by a line about it, but cannot change it."""
    if (decoded := await in_thread(_decoded, data)) is not None:
        text, codec = decoded
        new = await run.middleware.tool_text(TOOL, text)
        return data if new == text else new.encode(codec, "replace")
    await run.middleware.tool_text(TOOL, f"[{name} is not text. It has {len(data):,} bytes.]")
    run.journal.warn(f"attach: {name} is not text, so middleware could not look inside it.")
    return data


def record(run: ActiveRun, captured: Captured) -> None:
    """They stay attached until the run has an answer. Raises `ToolError`, and records none, past a limit."""
    state = run.state.files
    for each in _with(run, captured):
        if each.path in captured and state.attached.get(each.path) != each.sha256:
            data = b"" if each.sha256 in state.contents else captured[each.path]
            run.journal.record(Attached(each.sha256, data, each.path))


def pass_up(child: ActiveRun, done: Done[object], parent: ActiveRun) -> None:
    """The files of a sub-agent's answer go with its parent's."""
    apart = child.state.start.workspace != parent.state.start.workspace
    prefix, contents = f"{child.state.run}/" if apart else "", child.state.files.contents
    record(parent, {prefix + each.path: contents[each.sha256] for each in done.attachments})


async def for_answer(run: ActiveRun) -> tuple[Attachment, ...]:
    """What was attached, and what the agent's `attach` matches now. Raises `ToolError`."""
    captured: Captured = {}
    for pattern in run.agents[0].attach:
        if not (paths := await in_thread(_first_matches, run, pattern)):
            run.journal.warn(f"attach: no file in the workspace matches {pattern}.")
        for path in paths:
            captured = await in_thread(capture, run, path, captured)
    captured = await screened(run, captured)
    found = _with(run, captured)
    for each in found:
        if each.sha256 not in run.state.files.contents:
            run.journal.record(Attached(each.sha256, captured[each.path]))
    return found


def _with(run: ActiveRun, captured: Mapping[str, bytes]) -> tuple[Attachment, ...]:
    state = run.state.files
    digests = {path: sha256(data).hexdigest() for path, data in captured.items()}
    contents = state.contents | {digest: captured[path] for path, digest in digests.items()}
    return attachments.listed(state.attached | digests, contents)


def _first_matches(run: ActiveRun, pattern: str) -> list[str]:
    """Enough of them to tell that there are too many."""
    return sorted(islice(_matches(files_of(run), pattern), attachments.MOST_FILES + 1))


def _matches(folder: "Folder", pattern: str) -> Iterator[str]:
    """Not what is hidden, or is no regular file, or is reached by a link that leaves the workspace."""
    from wcmatch import glob

    for path in glob.iglob(pattern, flags=glob.GLOBSTAR | glob.BRACE | glob.NODIR, root_dir=folder.root):
        with suppress(ToolError):
            if folder.resolve(f"./{path}").is_file():
                yield f"./{path}"


def _without_secrets(data: bytes, name: str, secrets: list[str]) -> bytes:
    """A secret is masked in text. A mask would corrupt any other file, so that is refused."""
    spellings = [secret.encode(codec) for secret in secrets for codec in ("utf-8", "utf-16-le", "utf-16-be")]
    if any(each in data for each in spellings) and (decoded := _decoded(data)) is not None:
        text, codec = decoded
        for secret in secrets:
            text = text.replace(secret, MARK)
        data = text.encode(codec, "replace")
    if any(each in data for each in spellings):
        raise ToolError(f"{name} holds a secret, so it cannot be attached. Make it again without that.")
    return data


def _decoded(data: bytes) -> tuple[str, str] | None:
    """A text file's text, with its line ends and byte order mark, and its codec."""
    from treadle.tools.results import media_type
    from treadle.util.encoding import detect_file

    if media_type(data) is None and (encoding := detect_file(io.BytesIO(data))) is not None:
        with suppress(UnicodeDecodeError):
            return None if "\0" in (text := data.decode(encoding.name)) else (text, encoding.name)
    return None
