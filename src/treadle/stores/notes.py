"""Notes that outlast a run."""

import re
from collections.abc import Callable

from msgspec import Struct

from treadle.core.errors import ToolError
from treadle.stores.codec import encodable
from treadle.stores.database import Connection, Database, bounded
from treadle.stores.search_text import plain
from treadle.util import bm25, clock

_MAX_KEY = 200  # characters
_MAX_NOTE = 20_000
MAX_NOTES = 10_000  # in one scope
_MAX_WORDS = 32  # of a query

_MARK = "INSERT INTO untrusted_notes VALUES (?, ?) ON CONFLICT DO NOTHING"
_UNMARK = "DELETE FROM untrusted_notes WHERE scope = ? AND key = ?"
_IS_MARKED = "SELECT 1 FROM untrusted_notes WHERE scope = ? AND key = ?"


class Notes(Struct, frozen=True):
    """The notes of one scope. Their limits are told as `ToolError`, because a model must act on them."""

    database: Database
    scope: str
    source: Callable[[], str]  # of the untrusted text that whoever saves has read, if any
    warn: Callable[[], None] | None  # told when a search finds a note that such a writer saved

    async def save(self, key: str, text: str) -> None:
        if not key.strip() or len(key) > _MAX_KEY:
            raise ToolError(f"A note needs a key of 1 to {_MAX_KEY} characters.")
        if len(text) > _MAX_NOTE:
            raise ToolError(
                f"A note holds at most {_MAX_NOTE} characters, and this has {len(text)}. Shorten or split it."
            )

        source = self.source()

        def save(connection: Connection) -> None:
            name = (self.scope, encodable(key))
            [(others,)] = connection.run("SELECT count(*) FROM notes WHERE scope = ? AND key <> ?", *name)
            if others >= MAX_NOTES:
                raise ToolError(f"Memory is full, at {MAX_NOTES} notes. Forget or replace one.")
            connection.run(
                "INSERT INTO notes VALUES (?, ?, ?, ?)"
                " ON CONFLICT (scope, key) DO UPDATE SET saved = excluded.saved, note = excluded.note",
                *name,
                clock.now(),
                encodable(text),
            )
            connection.run(_MARK if source else _UNMARK, *name)

        await self.database.write(save)

    async def search(self, query: str, limit: int = 10) -> list[tuple[str, str]]:
        def search(connection: Connection) -> list[tuple[str, str]]:
            sql = "SELECT key, note FROM notes WHERE scope = ? ORDER BY saved DESC, key"
            if not query.strip():
                return connection.run(f"{sql} LIMIT ?", self.scope, bounded(limit))
            return _ranked(connection.run(sql, self.scope), query)[: bounded(limit)]

        def checked(connection: Connection) -> list[tuple[str, str]]:
            found = search(connection)
            if self.warn is not None and any(connection.run(_IS_MARKED, self.scope, key) for key, _ in found):
                self.warn()
            return found

        return await self.database.read(checked)

    async def forget(self, key: str) -> bool:
        def forget(connection: Connection) -> bool:
            name = (self.scope, encodable(key))
            connection.run(_UNMARK, *name)
            return bool(connection.run("DELETE FROM notes WHERE scope = ? AND key = ? RETURNING 1", *name))

        return await self.database.write(forget)


def remove_all(connection: Connection, scope: str) -> int:
    connection.run("DELETE FROM untrusted_notes WHERE scope = ?", scope)
    return len(connection.run("DELETE FROM notes WHERE scope = ? RETURNING 1", scope))


def _ranked(notes: list[tuple[str, str]], query: str) -> list[tuple[str, str]]:
    """A word of a note's key counts twice."""
    texts = [plain(f"{key} {key} {note}") for key, note in notes]
    words = re.findall(r"[^\W_]+", plain(query)) or plain(query).split()
    terms = (_occurrences(word, texts) for word in list(dict.fromkeys(words))[:_MAX_WORDS])
    return [notes[index] for index in bm25.best_first(bm25.scores([len(text) for text in texts], terms))]


def _occurrences(word: str, texts: list[str]) -> dict[int, int]:
    # An ASCII word matches the start of a word. Other scripts may not put spaces between words.
    pattern = re.compile((r"(?<![a-z0-9])" if word.isascii() else "") + re.escape(word))
    return {
        index: n for index, text in enumerate(texts) if word in text and (n := len(pattern.findall(text)))
    }
