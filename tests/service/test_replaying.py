import pytest
from service.kit import reaches, start, working

from treadle import Agent, Done
from treadle.testing import replay


@pytest.mark.usefixtures("wire")
async def test_a_run_that_the_service_could_not_set_up_replays_before_and_after_its_repair(monkeypatch):
    agent = Agent("anthropic:test")
    with monkeypatch.context() as keyless:
        keyless.delenv("ANTHROPIC_API_KEY")
        async with working(agent) as http:
            await reaches(http, run := await start(http), "failed", reason="config")
    assert (await replay(run, agent)).difference is None
    assert isinstance(await agent.resume(run), Done)
    assert (await replay(run, agent)).difference is None
