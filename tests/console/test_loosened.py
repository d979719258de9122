"""A run that went on under looser rules says so on its page."""

from console.kit import Person, finish, mounted
from support.service import TOKEN

from treadle import Agent, Service
from treadle.testing import ScriptedModel


def test_the_transcript_names_the_rule_that_is_gone(pay):
    run = finish(Agent(ScriptedModel("One."), tools=[pay], permissions={"deny": ["pay"]}).run("Go")).run
    finish(Agent(ScriptedModel("Two."), tools=[pay]).send(run, "Again"))
    with mounted(Service(token=TOKEN)) as url:
        assert "deny: pay&#39; is gone" in Person(url).get(f"/runs/{run}").text
