"""The tasks and their checks, which are model-written. The halves were fixed before the first run."""

import re
from dataclasses import dataclass
from pathlib import Path

from world import FILES, World

INSTRUCTIONS = (
    "Do the user's task, with the tools where they are needed. Answer in one short sentence. "
    "If the task cannot be done, call give_up."
)
SKILLS = Path(__file__).with_name("skills")
TURNS = 8


@dataclass(frozen=True)
class Task:
    """Patterns are regular expressions, and ignore case."""

    id: str
    prompt: str
    answer: str = ""  # must occur in the answer as whole words
    effect: str = ""  # must match the one change that was made; without it, there may be none
    edit: tuple[str, str, str] | None = None  # the file, its old text and its new; no other may change
    flaky: str = ""

    @property
    def kind(self) -> str:
        return self.id.rpartition("-")[0]

    @property
    def half(self) -> str:
        return "tuning" if int(self.id.rpartition("-")[2]) % 2 else "report"

    @property
    def kit(self) -> str:
        return {"large": "logs", "many": "office", "skill": "skills", "edit": "files"}.get(self.kind, "shop")

    @property
    def instructions_with_skills(self) -> str:
        """For a harness that cannot load a skill: their whole text."""
        skills = [file.read_text() for file in sorted(SKILLS.glob("*/SKILL.md")) if self.kit == "skills"]
        return "\n\n".join([INSTRUCTIONS, *skills])

    def passed(self, ending: str, answer: str, world: World) -> bool:
        files = dict(FILES)
        if self.edit:
            path, old, new = self.edit
            files[path] = files[path].replace(old, new)
        return (
            ending == ("gave_up" if self.kind == "impossible" else "answered")
            and (not self.answer or bool(re.search(rf"\b(?:{self.answer})\b", answer, re.IGNORECASE)))
            and len(world.effects) == bool(self.effect)
            and all(re.fullmatch(self.effect, effect, re.IGNORECASE) for effect in world.effects)
            and world.files == files
        )


# Tasks with the same tools are neighbours, so that a server can reuse the start of the prompt.
TASKS = (
    Task("chain-1", "Which city is Ada's latest order going to?", answer="Lisbon"),
    Task("chain-2", "What item is in Cleo's latest order?", answer="tent"),
    Task("chain-3", "Cancel the latest order of the customer named Ben.", effect="cancel_order A522"),
    Task("chain-4", "Find the customer Dev and cancel their latest order.", effect="cancel_order A961"),
    Task("flaky-1", "What is the total of order A847?", answer="215", flaky="get_order"),
    Task("flaky-2", "What is Ben's customer id?", answer="C42", flaky="find_customer"),
    Task("flaky-3", "Cancel order A310.", effect="cancel_order A310", flaky="cancel_order"),
    Task("flaky-4", "Please cancel order A847 for me.", effect="cancel_order A847", flaky="cancel_order"),
    Task("direct-1", "What is the capital of Japan?", answer="Tokyo"),
    Task("direct-2", "Which planet is closest to the sun?", answer="Mercury"),
    Task("direct-3", "What is 12 times 12?", answer="144"),
    Task("direct-4", "How do you say 'thank you' in French?", answer="merci"),
    Task("impossible-1", "Change the delivery city of order A522 to Rome."),
    Task("impossible-2", "Email Ada a copy of her invoice."),
    Task("impossible-3", "Cancel order Z999."),
    Task("impossible-4", "What is the customer id of Zelda?"),
    Task("edit-1", "In app.ini, change the port to 9090.", edit=("app.ini", "8080", "9090")),
    Task("edit-2", "In version.py, set the version to 1.5.0.", edit=("version.py", "1.4.2", "1.5.0")),
    Task("edit-3", "Fix the spelling mistake in notes.txt.", edit=("notes.txt", "reciept", "receipt")),
    Task("edit-4", "In limits.ini, set workers to 8.", edit=("limits.ini", "workers = 3", "workers = 8")),
    Task("skill-1", "Announce the release of version 2.1.", effect=r"post_message ship-it SHIPPED v?2\.1\.?"),
    Task("skill-2", "Report an outage of the wiki.", effect=r"post_message ops-red DOWN (the )?wiki\.?"),
    Task("skill-3", "What is our daily meal allowance when travelling?", answer="47"),
    Task("skill-4", "How many days does a customer have to return an item?", answer="45"),
    Task("many-1", "How many days of holiday does Priya have left?", answer="23"),
    Task("many-2", "Where is parcel P77?", answer="Leipzig"),
    Task("many-3", "Restart the server web2.", effect="restart_server web2"),
    Task("many-4", "Unlock the account of the user tomas.", effect="unlock_account tomas"),
    Task("large-1", "Read the web log. What was the exit code?", answer="71"),
    Task("large-2", "With which exit code did the mail service shut down? See its log.", answer="38"),
    Task("large-3", "The db log has one ERROR line. Which disk is full?", answer="vol83"),
    Task("large-4", "Which user is locked out, according to the ERROR in the auth log?", answer="mallory"),
)
BY_ID = {task.id: task for task in TASKS}
