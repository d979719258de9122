"""Small reads that the service makes often."""

import time
from collections.abc import Sequence

from treadle.core.outcomes import Request
from treadle.stores import codec, journal
from treadle.stores.database import Connection, marks
from treadle.stores.listing import bounded
from treadle.stores.requests import OPEN


def standing(connection: Connection, run: str) -> tuple[int, bool]:
    """The length of a run's journal, and whether the run is at rest: it has an outcome, and no mail."""
    sql = "SELECT seq, outcome, EXISTS (SELECT 1 FROM mail WHERE run = runs.id) FROM runs WHERE id = ?"
    for length, outcome, has_mail in connection.run(sql, run):
        return length, outcome != journal.RUNNING and not has_mail
    raise journal.unknown(run)


def open_requests(connection: Connection) -> int:
    return int(connection.run(f"SELECT count(*) FROM requests WHERE {OPEN}", time.time())[0][0])


def inbox_of(connection: Connection, agents: Sequence[str], limit: int, offset: int) -> list[Request]:
    """The open requests in the trees of these agents' runs, oldest first."""
    rows = connection.run(
        f"SELECT body FROM requests CROSS JOIN runs CROSS JOIN runs AS top WHERE {OPEN}"
        " AND runs.id = requests.run AND top.id = coalesce(runs.root, runs.id)"
        f" AND top.agent IN {marks(agents)} ORDER BY requests.created, requests.id LIMIT ? OFFSET ?",
        *(time.time(), *agents, bounded(limit), bounded(offset)),
    )
    return [codec.load(connection, body, Request) for (body,) in rows]
