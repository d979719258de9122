"""A store and an export of each released format stay here for good."""

import shutil
from pathlib import Path

import pytest

from treadle.core.apply import fold
from treadle.core.events import FORMAT
from treadle.core.ports.store import Query
from treadle.core.state import summarise
from treadle.stores import open_store


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
async def test_a_store_of_every_format_can_be_read_and_rebuilt(number, tmp_path):
    store = open_store(shutil.copy(Path(__file__).with_name(f"{number}.store"), tmp_path))
    for _ in range(2):
        waiting, done = await store.runs(Query())
        assert (done.outcome.output, done.turns, waiting.outcome.name) == ("55", 2, "waiting")
        assert [(request.tool, request.arguments) for request in await store.inbox()] == [
            ("send", {"to": "ann"})
        ]
        assert await store.rebuild(lambda events: summarise(fold(events))) == 2
