import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support.postgres import postgres, postgres_url  # noqa: F401

from treadle import Runs


def fill_postgres(url, store):
    """Make the schema as the store's release did, and put the store's rows in it. No code of today's runs."""
    import psycopg

    schema = Path(__file__).with_name(f"{Path(store).stem}.postgres.sql")
    with closing(sqlite3.connect(store)) as source, psycopg.connect(url) as target:
        target.execute(schema.read_text())
        for (table,) in source.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            if rows := source.execute(f"SELECT * FROM {table}").fetchall():
                places = ", ".join(["%s"] * len(rows[0]))
                target.cursor().executemany(f"INSERT INTO treadle.{table} VALUES ({places})", rows)
        target.execute("UPDATE treadle.runs SET token = NULL")  # a lease means nothing in another store


@pytest.fixture(params=["sqlite", "postgresql"])
def open_copy(request, tmp_path, monkeypatch):
    """`open_copy(path)` gives the `Runs` of a copy of a released store, in each kind of database.

    It also becomes the default store.
    """
    url = request.getfixturevalue("postgres_url") if request.param == "postgresql" else None
    opened = []

    def open_copy(store, read_only=False):
        copy = shutil.copy(store, tmp_path)
        if url:
            fill_postgres(url, copy)
        if read_only:
            Path(copy).chmod(0o400)
        options = "?options=-c%20default_transaction_read_only%3Don" if read_only else ""
        monkeypatch.setenv("TREADLE_STORE", url + options if url else copy)
        opened.append(Runs())
        return opened[-1]

    yield open_copy
    for runs in opened:
        runs.store.close()
