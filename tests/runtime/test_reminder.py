"""A skill that a message names is pointed out."""

import pytest
from support.wire import MODELS, call

from treadle import Agent


@pytest.fixture
def skills(tmp_path):
    for name in ("release-notes", "travel", "pdf", "how-to-write-well"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "SKILL.md").write_text(f"---\nname: {name}\ndescription: Helps.\n---\nBody.")
    return [tmp_path]


def reminders(seen):
    return [text.partition("The skill ")[2].partition(" may")[0] for text in seen.said if "may fit" in text]


@pytest.mark.parametrize(
    ("prompt", "named"),
    [
        ("What may I spend when TRAVELLING?", ["travel"]),
        ("Put the releases into these PDFs.", ["pdf or release-notes"]),
        ("Write to Ada.", []),
        ("Hello.", []),
    ],
)
async def test_a_skill_is_pointed_out_when_a_message_has_half_of_its_name(model, skills, prompt, named):
    wire = model("Done.")
    await Agent(skills=skills).run(prompt)
    assert reminders(wire.seen[0]) == named


@pytest.mark.parametrize("spelling", MODELS.values())
async def test_it_is_said_once_and_not_of_a_skill_that_is_loaded(model, skills, spelling):
    wire = model(call("load_skill", name="pdf"), "Done.", "Done again.")
    agent = Agent(spelling, skills=skills)
    outcome = await agent.run("Read the PDF.")
    await agent.send(outcome.run, "Now the travel PDF.")
    assert [reminders(seen) for seen in wire.seen] == [["pdf"], ["pdf"], ["pdf", "travel"]]
