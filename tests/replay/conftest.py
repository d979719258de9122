import pytest

from treadle import Agent, export
from treadle.testing import ScriptedModel


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "work"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def record(tmp_path):
    """`await record(*script, **fields)` runs an agent, and gives it with its exported file."""

    async def record(*script, ask=None, redact=(), prompt="Go.", **fields):
        agent = Agent(ScriptedModel(*script), **fields)
        outcome = await agent.run(prompt, ask=ask)
        await export(outcome.run, file := tmp_path / f"{outcome.run}.jsonl", redact=redact)
        return agent, file

    return record
