import subprocess
import sys
from pathlib import Path

import pytest
from support.postgres import postgres, postgres_url  # noqa: F401

from treadle.stores import open_store
from treadle.stores.sqlite import SQLite
from treadle.stores.store import SqlStore


def place(request, tmp_path):
    return (
        request.getfixturevalue("postgres_url") if request.param == "postgres" else str(tmp_path / "store.db")
    )


@pytest.fixture(params=["file", "memory", "postgres"])
def store(request, tmp_path):
    # `:memory:` is one store for the whole process, and each test needs an empty one.
    opened = SqlStore(SQLite(None)) if request.param == "memory" else open_store(place(request, tmp_path))
    yield opened
    opened.close()


@pytest.fixture(params=["file", "postgres"])
def shared(request, tmp_path):
    """The location of a store that other processes can open."""
    location = place(request, tmp_path)
    yield location
    open_store(location).close()


class Process(subprocess.Popen):
    def hear(self):
        return self.stdout.readline().strip()

    def say(self, line=""):
        print(line, file=self.stdin, flush=True)


@pytest.fixture
def spawn():
    """Start one of the roles in roles.py in a process of its own."""
    started = []

    def start(*arguments):
        command = [sys.executable, Path(__file__).with_name("roles.py"), *map(str, arguments)]
        started.append(Process(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
