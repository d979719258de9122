"""The batches that have not come to an end: the names that were chosen for them, and their budgets."""

from treadle.core.messages import Usage
from treadle.core.setup import Limits
from treadle.stores.database import Connection


def open(connection: Connection, digest: str, new: str) -> str:
    [(name,)] = connection.run(
        "INSERT INTO open_batches VALUES (?, ?)"
        " ON CONFLICT (digest) DO UPDATE SET digest = excluded.digest RETURNING name",
        *(digest, new),
    )
    return str(name)


def close(connection: Connection, digest: str, name: str) -> None:
    connection.run("DELETE FROM open_batches WHERE digest = ? AND name = ?", digest, name)


def set_budget(connection: Connection, key: str, limits: Limits | None, used: Usage) -> None:
    if limits is None:
        connection.run("DELETE FROM batch_budgets WHERE id = ?", key)
    else:
        connection.run(
            "INSERT INTO batch_budgets VALUES (?, ?, ?, ?, ?)"
            " ON CONFLICT (id) DO UPDATE SET tokens = excluded.tokens, cost = excluded.cost,"
            " used_tokens = excluded.used_tokens, used_cost = excluded.used_cost",
            *(key, limits.tokens, limits.cost, used.tokens, used.cost),
        )


def budget(connection: Connection, key: str) -> Limits | None:
    for tokens, cost in connection.run("SELECT tokens, cost FROM batch_budgets WHERE id = ?", key):
        return Limits(tokens=tokens and int(tokens), cost=cost)
    return None


def charge(connection: Connection, key: str, usage: Usage) -> Usage | None:
    sql = (
        "UPDATE batch_budgets SET used_tokens = used_tokens + ?, used_cost = used_cost + ? WHERE id = ?"
        " RETURNING used_tokens, used_cost"
    )
    for tokens, cost in connection.run(sql, usage.tokens, usage.cost, key):
        return Usage(int(tokens), cost=cost)
    return None
