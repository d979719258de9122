import pytest
from support.wire import Wire

from treadle import Agent, export
from treadle.testing import ScriptedModel


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "work"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def wire(own_environment, monkeypatch):
    with Wire() as wire:
        for name, value in wire.env.items():
            monkeypatch.setenv(name, value)
        yield wire
    assert not wire.rejected


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(to: str, amount: int = 1) -> str:
        """Pay someone."""
        paid.append(to)
        return f"Paid {to}."

    return pay


@pytest.fixture
def record(tmp_path):
    """`await record(*script, **fields)` runs an agent, and gives it with its exported file."""

    async def record(*script, ask=None, redact=(), prompt="Go.", **fields):
        agent = Agent(ScriptedModel(*script), **fields)
        outcome = await agent.run(prompt, ask=ask)
        await export(outcome.run, file := tmp_path / f"{outcome.run}.jsonl", redact=redact)
        return agent, file

    return record
