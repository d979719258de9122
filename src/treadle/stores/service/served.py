"""Every agent that was ever served from this store, and the work that is left of one that no longer is."""

from collections.abc import Mapping

from treadle.stores.database import Connection

# A cancelled run is given up, so its notice need not be sent.
_LEFT = """
SELECT count(*) FROM (
    SELECT id FROM runs WHERE root IS NULL AND agent = ? AND outcome || '' IN ('running', 'waiting')
    AND EXISTS (SELECT 1 FROM tended WHERE run = runs.id)
    UNION
    SELECT run FROM endings CROSS JOIN runs
    WHERE endings.agent = ? AND runs.id = endings.run AND outcome || '' <> 'cancelled'
    UNION
    SELECT run FROM queued_messages CROSS JOIN runs WHERE after IS NULL AND runs.id = run AND agent = ?
    UNION
    SELECT run FROM outbox WHERE state = 'pending' AND agent = ?
) AS unfinished"""


def record(connection: Connection, files: Mapping[str, str]) -> None:
    connection.run_many(
        "INSERT INTO served VALUES (?, ?) ON CONFLICT (agent) DO UPDATE SET file = excluded.file",
        sorted(files.items()),
    )


def files(connection: Connection) -> dict[str, str]:
    """By agent, the file that it was last served from. That is '' if it had none, or if it is not known."""
    return dict(
        connection.run("SELECT agent, file FROM served ORDER BY agent") if connection.has("served") else ()
    )


def has_unfinished(connection: Connection, agent: str) -> bool:
    sql = "SELECT 1 FROM runs WHERE root IS NULL AND outcome = ? AND agent = ? LIMIT 1"
    return any(connection.run(sql, outcome, agent) for outcome in ("running", "waiting"))


def runs_left(connection: Connection, agent: str) -> int:
    """How many of the runs that a service took on are unfinished, or have something to deliver."""
    return int(connection.run(_LEFT, *[agent] * 4)[0][0])
