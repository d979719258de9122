"""The tables. A store's format is the number of migrations that it has had."""

from collections.abc import Mapping

from treadle.core.errors import StoreError
from treadle.stores.database import Connection

# A released migration never changes. Column types are {text}, {int}, {real} and {bytes}.
# Every table has a primary key, which `copy_store` pages by.
MIGRATIONS: list[tuple[str, ...]] = [
    (
        # One row for each append. `seq` is the journal's length after it.
        """CREATE TABLE entries (
            run {text} NOT NULL, seq {int} NOT NULL, format {int} NOT NULL, body {bytes} NOT NULL,
            PRIMARY KEY (run, seq))""",
        "CREATE TABLE blobs (hash {text} NOT NULL PRIMARY KEY, body {bytes} NOT NULL)",
        "CREATE TABLE blob_uses (run {text} NOT NULL, hash {text} NOT NULL, PRIMARY KEY (run, hash))",
        "CREATE INDEX blob_users ON blob_uses (hash)",
        # `root` is null for a root. `posted` counts all mail ever left. `asking` digests the open requests.
        """CREATE TABLE runs (
            id {text} NOT NULL PRIMARY KEY, root {text}, agent {text} NOT NULL, created {real} NOT NULL,
            updated {real} NOT NULL, outcome {text} NOT NULL, seq {int} NOT NULL, token {text},
            posted {int} NOT NULL, asking {text} NOT NULL, summary {bytes} NOT NULL)""",
        "CREATE INDEX roots ON runs (created, id) WHERE root IS NULL",
        "CREATE INDEX roots_by_agent ON runs (agent, created, id, outcome) WHERE root IS NULL",
        "CREATE INDEX roots_by_outcome ON runs (outcome, created, id, agent) WHERE root IS NULL",
        "CREATE INDEX descendants ON runs (root) WHERE root IS NOT NULL",
        """CREATE TABLE mail (
            run {text} NOT NULL, id {int} NOT NULL, format {int} NOT NULL, body {bytes} NOT NULL,
            PRIMARY KEY (run, id))""",
        """CREATE TABLE requests (
            id {text} NOT NULL PRIMARY KEY, run {text} NOT NULL, state {text} NOT NULL,
            created {real} NOT NULL, expires {real}, body {bytes} NOT NULL)""",
        "CREATE INDEX requests_by_run ON requests (run)",
        "CREATE INDEX inbox ON requests (created, id, expires) WHERE state = 'open'",
        "CREATE INDEX expiring ON requests (expires) WHERE state = 'open' AND expires IS NOT NULL",
        """CREATE TABLE notes (
            scope {text} NOT NULL, key {text} NOT NULL, saved {real} NOT NULL, note {text} NOT NULL,
            PRIMARY KEY (scope, key))""",
    ),
]


def check_format(found: int, store: str) -> None:
    if found > len(MIGRATIONS):
        raise StoreError(
            f"The store {store} has a newer format ({found}) than this Treadle reads ({len(MIGRATIONS)}). "
            "Upgrade Treadle, or name another store."
        )


def migrate(connection: Connection, found: int, types: Mapping[str, str]) -> None:
    for migration in MIGRATIONS[found:]:
        for statement in migration:
            connection.run(statement.format_map(types))
