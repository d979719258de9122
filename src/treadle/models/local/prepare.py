"""Gets a model ready to load: download, convert, and move into place in one step."""

import os
import shutil
from pathlib import Path

from filelock import FileLock, Timeout

from treadle.core.events import Progress
from treadle.models.local.protocol import Send
from treadle.models.local.source import (
    CONVERTED,
    CONVERTED_SHARE,
    LocalFolder,
    Repo,
    Source,
    model_dir,
    require_space,
)


def prepare(source: Source, send: Send) -> Path:
    """The folder of the converted model. It appears whole or not at all."""
    target = model_dir(source)
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{target}.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        send(Progress("Waiting for another process that is preparing the model"))
        lock.acquire()
    try:
        if not target.exists():
            _build(source, target, send)
    finally:
        lock.release()
    return target


def _build(source: Source, target: Path, send: Send) -> None:
    from treadle.models.local.convert import convert

    work = Path(f"{target}.partial")  # a killed process leaves this, and its finished downloads are reused
    output = work / "converted"
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir(parents=True)
    match source:
        case LocalFolder(name):
            weights = Path(name)
        case Repo(name):
            from treadle.models.local.download import download

            weights = download(source, work / "download", send)
    if (weights / CONVERTED).exists():
        for file in filter(Path.is_file, weights.iterdir()):
            file.rename(output / file.name)
    else:
        size = sum(file.stat().st_size for file in weights.glob("*.safetensors"))
        require_space(work, CONVERTED_SHARE * size)
        convert(weights, output, name, lambda done, total: send(Progress(f"Converting {name}", done, total)))
    for file in output.iterdir():  # or a power cut could leave the folder in place and its files empty
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())
    output.rename(target)
    shutil.rmtree(work, ignore_errors=True)
