"""Searching runs, and bringing the index up to date.

A search looks its words up in the index, and reads the entries that the index lacks. Both that and indexing
go in short steps, each a transaction of its own, so they stop with their caller and hold nothing for long.
"""

import bisect
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from treadle.core.errors import StoreError
from treadle.core.ports.store import Query
from treadle.core.summary import Summary
from treadle.stores import codec, listing, search_index
from treadle.stores.database import Connection, Database, Work, batches, bounded
from treadle.stores.search_index import Span, Tree
from treadle.stores.search_text import plain, words_in
from treadle.stores.threads import Threads

T = TypeVar("T")

_PAGE = 85  # spans, or matching runs, read in one step
_SEGMENTS = 8  # looked up in one step
_WORTH_INDEXING = 4  # steps spent reading entries, from which a search indexes what it read


class _Step(NamedTuple):
    newest: float  # it finds no tree that is newer
    find: Callable[[Connection], list[tuple[Tree, str]] | None]
    spans: Sequence[Span] = ()


class _Matches:
    """Collects the words found in each tree, and gives out the trees that have them all."""

    def __init__(self, words: list[str]) -> None:
        self._bits = {word: 1 << place for place, word in enumerate(words)}
        self._all = sum(self._bits.values())
        self._missing: dict[Tree, int] = {}
        self._complete: list[Tree] = []

    def add(self, tree: Tree, word: str) -> None:
        if missing := self._missing.get(tree, self._all):
            self._missing[tree] = missing & ~self._bits[word]
            if not self._missing[tree]:
                bisect.insort(self._complete, tree)

    def take(self, newer_than: float) -> list[str]:
        """The roots of some of the newest."""
        roots: list[str] = []
        while self._complete and self._complete[-1][0] > newer_than and len(roots) < _PAGE:
            roots.append(self._complete.pop()[1])
        return roots


class Search:
    """All the searches of a store share one thread, which drivers never wait for."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._thread = Threads(1)
        self._rest_until = 0.0
        self._indexing = 0  # how many callers are at it

    async def runs(self, query: Query) -> list[Summary]:
        while (result := await self._search(query)) is None:
            pass  # a segment was deleted meanwhile, and after a rebuild its trees are elsewhere
        found, read = result
        if len(read) >= _WORTH_INDEXING and not self._indexing:
            with suppress(StoreError):  # a store that is read-only or full can still be searched
                await self._index(read[::-1])
        return found

    async def update_index(self) -> None:
        spans = await self._read(
            lambda connection: search_index.unindexed(connection, *listing.filters(Query()))
        )
        await self._index(list(_grouped(spans)))

    async def _search(self, query: Query) -> tuple[list[Summary], list[Sequence[Span]]] | None:
        """The page of runs, and the spans that were read for it, newest first."""
        words = list(set(plain(codec.as_journalled(query.search or "")).split()))
        start, end = bounded(query.offset), bounded(query.offset) + bounded(query.limit)
        steps = await self._read(partial(_plan, query=query, words=words))
        matches = _Matches(words)
        found: list[Summary] = []
        read: list[Sequence[Span]] = []
        for place, step in enumerate(steps, 1):
            if len(found) >= end:
                break
            if (pairs := await self._read(step.find)) is None:
                return None
            for tree, word in pairs:
                matches.add(tree, word)
            if step.spans:
                read.append(step.spans)
            # No later step can add a tree that is newer than this, so the order of those is settled.
            settled = steps[place].newest if place < len(steps) else -math.inf
            while len(found) < end and (roots := matches.take(settled)):
                found += await self._read(partial(listing.runs_among, roots=roots, query=query))
        return found[start:end], read

    async def _index(self, groups: Sequence[Sequence[Span]]) -> None:
        self._indexing += 1
        try:
            for spans in groups:
                if words := await self._read(partial(search_index.read_words, spans=spans)):
                    # Unsynced: what a power cut loses is still listed as unindexed.
                    add = partial(search_index.add, words=words)
                    await self._database.write(partial(self._timed, add), sync=False)
        finally:
            self._indexing -= 1

    async def _read(self, work: Work[T]) -> T:
        return await self._thread.run(partial(self._read_paced, work))

    def _read_paced(self, work: Work[T], cancelled: threading.Event) -> T:
        """A busy thread slows the event loop through the GIL. Beside drivers, it rests half the time."""
        if self._database.leases.held:
            cancelled.wait(self._rest_until - time.monotonic())
        return self._database.read_blocking(partial(self._timed, work), cancelled)

    def _timed(self, work: Work[T], connection: Connection) -> T:
        began = time.thread_time()
        result = work(connection)
        self._rest_until = time.monotonic() + time.thread_time() - began
        return result


def _plan(connection: Connection, query: Query, words: list[str]) -> list[_Step]:
    """Steps that cover every entry of this snapshot, however far indexing gets while they are taken."""
    segments = [each for each in search_index.segments(connection) if each[0] >= (query.since or -math.inf)]
    steps = [
        _Step(some[0][0], partial(search_index.look_up, ids=[id for _, id in some], words=words))
        for some in batches(segments, _SEGMENTS)
    ]
    steps += [
        _Step(spans[-1].tree[0], partial(_scan, spans=spans, words=words), spans)
        for spans in _grouped(search_index.unindexed(connection, *listing.filters(query)))
    ]
    # Reversed afterwards, so that the spans of one run stay in order when the steps are indexed.
    return sorted(steps, key=lambda step: step.newest)[::-1]


def _grouped(spans: Sequence[Span]) -> Iterator[list[Span]]:
    """As many as suit one step. Two spans of one run are never together, because the first is full."""
    group: list[Span] = []
    events = 0
    for span in spans:
        group.append(span)
        events += span.until - span.after
        if len(group) >= _PAGE or events >= search_index.SPAN_EVENTS:
            yield group
            group, events = [], 0
    if group:
        yield group


def _scan(connection: Connection, spans: Sequence[Span], words: list[str]) -> list[tuple[Tree, str]]:
    missing = dict.fromkeys((span.tree for span in spans), words)
    for span, body in search_index.entries(connection, spans):
        if (wanted := missing[span.tree]) and (found := words_in(codec.unpack(connection, body), wanted)):
            missing[span.tree] = [word for word in wanted if word not in found]
    return [(tree, word) for tree in missing for word in set(words).difference(missing[tree])]
