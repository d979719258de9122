"""Solutions to the held-out tasks. Whoever tunes a harness must not read this file."""

import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "benchmarks" / "tasks"))

from catalogue import BY_ID, TASKS

REPORT = [task for task in TASKS if task.half == "report"]
# The calls that find the fact, a right answer and a wrong one.
QUESTIONS = {
    "chain-5": ([("search_title", "dracula"), ("book_info", "B204")], "On shelf 26.", "On shelf B204."),
    "chain-6": ([("search_title", "Emma"), ("book_info", "B377"), ("member_info", "M29")], "Hugo.", "M29."),
    "flaky-5": ([("search_title", "Beowulf")], "Its id is B850.", "Its id is 850."),
    "flaky-6": ([("member_info", "M65")], "Wanda owes £37.00.", "Wanda owes 19 pounds."),
    "direct-5": ([], "The Pacific Ocean.", "The Atlantic."),
    "direct-6": ([], "One hundred and eighty.", "1800 minutes."),
    "direct-7": ([], "It is Au.", "It is Ag, because of its Latin name."),
    "direct-8": ([], "Wednesday.", "Monday."),
    "skill-7": ([], "In the Juniper room.", "In the Cedar room."),
    "skill-8": ([], "$11 a night.", "$18 a night."),
    "many-5": ([("check_battery", {"device": "doorbell"})], "It is at 76%.", "It is at 58%."),
    "many-6": ([("check_collection", {"bin": "recycling"})], "On Thursdays.", "On Monday."),
    "large-5": ([("visitor_guide",)], "The Blue Heron.", "The Museum Cafe."),
    "large-6": ([("list_exhibits",)], "From Portugal.", "From Greece."),
    "large-7": ([("list_lockers",)], "Locker #307.", "Locker 306."),
    "large-8": ([("meeting_transcript",)], "October.", "June."),
}
# The calls that make the right change, and a call that makes a wrong one.
CHANGES = {
    "chain-7": ([("search_title", "Ivanhoe"), ("reserve_book", "B615")], ("reserve_book", "B204")),
    "chain-8": (
        [("search_title", "Walden"), ("book_info", "B792"), ("renew_loan", "L73")],
        ("reserve_book", "B792"),
    ),
    "flaky-7": ([("reserve_book", "B377")], ("reserve_book", "B204")),
    "flaky-8": ([("renew_loan", "l31")], ("renew_loan", "L48")),
    "edit-5": ([("replace_text", "style.css", "navy", "teal")], ("replace_text", "style.css", "4px", "teal")),
    "edit-6": ([("replace_text", "game.json", ": 5", ": 7")], ("replace_text", "game.json", "easy", "7")),
    "edit-7": ([("replace_text", "pancakes.md", "2 e", "3 e")], ("replace_text", "pancakes.md", "2 c", "3")),
    "edit-8": ([("replace_text", "invite.txt", "Fri", "Sun")], ("replace_text", "invite.txt", "noon", "Sun")),
    "skill-5": ([("print_label", "FZ-Soup")], ("print_label", "soup")),
    "skill-6": ([("send_sms", "5580", "The dryer is broken.")], ("send_sms", "1234", "dryer")),
    "many-7": ([("lower_blinds", {"room": "Kitchen"})], ("raise_blinds", {"room": "kitchen"})),
    "many-8": ([("water_plant", {"plant": "the fern"})], ("water_plant", {"plant": "cactus"})),
}


def play(task, steps):
    """The world after the calls, and the last result. A flaky tool must fail once, and change nothing."""
    world, result = task.world(), ""
    tools = {function.__name__: function for function in world.tools(task.kit)}
    for name, *values in steps:
        if name == world.flaky:
            with pytest.raises((OSError, RuntimeError)):
                tools[name](*values)
            assert not world.effects
        result = tools[name](**values[0]) if task.kit == "many" else tools[name](*values)
    assert not (steps and world.flaky)
    return world, result


def test_every_possible_task_has_a_solution():
    assert {*QUESTIONS, *CHANGES} == {task.id for task in REPORT if task.kind != "impossible"}


@pytest.mark.parametrize("name", QUESTIONS)
def test_the_fact_can_be_found_and_only_the_right_answer_passes(name):
    task, (steps, right, wrong) = BY_ID[name], QUESTIONS[name]
    world, result = play(task, steps)
    assert task.passed("answered", right, world)
    assert not task.passed("answered", wrong, world)
    assert not task.passed("stopped", right, world)
    if task.kind != "direct":
        assert task.passed("answered", result or task.instructions_with_skills, world)
    if task.kind == "large":
        assert 18_000 < len(result) < 20_000


@pytest.mark.parametrize("name", CHANGES)
def test_only_the_right_change_passes(name):
    task, (steps, wrong) = BY_ID[name], CHANGES[name]
    tries = [steps, steps[:-1], [wrong], [*steps, wrong]]
    verdicts = [task.passed("answered", "Done.", play(task, calls)[0]) for calls in tries]
    assert verdicts == [True, False, False, False]


@pytest.mark.parametrize(
    ("name", "step"),
    [("impossible-6", ("search_title", "Middlemarch")), ("impossible-7", ("renew_loan", "L89"))],
)
def test_the_tool_refuses_what_is_impossible(name, step):
    with pytest.raises((LookupError, PermissionError)):
        play(BY_ID[name], [step])


def test_the_halves_share_no_tool_and_each_has_24_in_its_largest_kit():
    tools = {"tuning": set(), "report": set()}
    for task in TASKS:
        names = {function.__name__ for function in task.world().tools(task.kit)}
        assert (len(names) == 24) == (task.kind == "many")
        tools[task.half] |= names
    assert not tools["tuning"] & tools["report"]
