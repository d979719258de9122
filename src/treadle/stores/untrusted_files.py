"""The files and folders in which a run may have put untrusted text. A mark outlasts that run."""

import os
from pathlib import PurePath

from treadle.stores.codec import encodable
from treadle.stores.database import Connection, placeholders


def mark(connection: Connection, path: str, steered: bool) -> None:
    connection.run(
        "INSERT INTO untrusted_files VALUES (?, ?)"
        " ON CONFLICT (path) DO UPDATE SET steered = 1 WHERE excluded.steered > untrusted_files.steered",
        *(encodable(path), int(steered)),
    )


def unmark(connection: Connection, folder: str) -> None:
    sql = "DELETE FROM untrusted_files WHERE path = ? OR (path > ? AND path < ?)"
    connection.run(sql, encodable(folder), *_below(folder))


def touches(connection: Connection, path: str, steered: bool) -> bool:
    """Whether this path is marked, or a folder above it, or anything below it."""
    above = [encodable(str(each)) for each in (PurePath(path), *PurePath(path).parents)]
    near = f"path IN {placeholders(above)} OR (path > ? AND path < ?)"
    sql = f"SELECT 1 FROM untrusted_files WHERE ({near}) AND steered >= ? LIMIT 1"
    return bool(connection.run(sql, *above, *_below(path), int(steered)))


def _below(folder: str) -> tuple[str, str]:
    """Every path inside the folder sorts between these."""
    first = os.path.join(encodable(folder), "")
    return first, first[:-1] + chr(ord(os.sep) + 1)
