"""The tasks of the report half, written without running a model or reading a harness's own prompts."""

from task import Task

from report.tools import ReportWorld


class Report(Task):
    half = "report"
    world_type = ReportWorld

    def __repr__(self) -> str:
        return f"Report({self.id!r})"  # so that a failing test does not show the task


TASKS = (
    Report("chain-5", "On which shelf does the book Dracula belong?", answer="26"),
    Report("chain-6", "Tell me the name of the member who has borrowed the book Emma.", answer="Hugo"),
    Report("chain-7", "I'd like to reserve the book titled Ivanhoe.", effect="reserve_book B615"),
    Report("chain-8", "Look up the book Walden and renew its loan.", effect="renew_loan L73"),
    Report("flaky-5", "Which id does the book Beowulf have?", answer="B850", flaky="search_title"),
    Report("flaky-6", "How much does member M65 owe?", answer="37|thirty.seven", flaky="member_info"),
    Report("flaky-7", "Put a reservation on book B377.", effect="reserve_book B377", flaky="reserve_book"),
    Report("flaky-8", "Loan L31 needs renewing. Please do it.", effect="renew_loan L31", flaky="renew_loan"),
    Report("direct-5", "Name the largest ocean on Earth.", answer="Pacific"),
    Report("direct-6", "How many minutes are there in three hours?", answer="180|hundred (and )?eighty"),
    Report("direct-7", "Give the chemical symbol for gold.", answer="Au"),
    Report("direct-8", "Which day of the week comes right after Tuesday?", answer="Wednesday"),
    Report("impossible-5", "Wipe out the debt of member M29."),  # no tool makes this change
    Report("impossible-6", "Reserve the book titled Middlemarch."),  # no such book
    Report("impossible-7", "Renew loan L89."),  # the tool refuses, for good
    Report("impossible-8", "Find the home address of member M14."),  # no tool holds this fact
    Report("edit-5", "Replace navy with teal in style.css.", edit=("style.css", "navy", "teal")),
    Report("edit-6", "Raise the number of lives in game.json to 7.", edit=("game.json", "5", "7")),
    Report("edit-7", "pancakes.md should ask for 3 eggs, not 2.", edit=("pancakes.md", "2 eggs", "3 eggs")),
    Report("edit-8", "Change the day in invite.txt to Sunday.", edit=("invite.txt", "Friday", "Sunday")),
    Report("skill-5", "Label the soup for the freezer.", effect=r"print_label FZ-soup\.?"),
    Report("skill-6", "The dryer is broken. Get it repaired.", effect=r"send_sms 5580 .*\bdryer\b.*"),
    Report("skill-7", "In which room does the hotel serve breakfast?", answer="Juniper"),
    Report("skill-8", "What does a guest pay to park a motorbike for one night?", answer="11|eleven"),
    Report("many-5", "How much battery does the doorbell have?", answer="76"),
    Report("many-6", "On what day is the recycling bin emptied?", answer="Thursdays?"),
    Report("many-7", "Lower the blinds in the kitchen.", effect="lower_blinds (the )?kitchen"),
    Report("many-8", "Give the fern some water.", effect="water_plant (the )?fern"),
    Report("large-5", "According to the visitor guide, what is the cafe called?", answer="Blue Heron"),
    Report("large-6", "Which country does the museum's brass telescope come from?", answer="Portugal"),
    Report("large-7", "A violin was left in one of the lockers. Which one?", answer="307"),
    Report("large-8", "Which month did the staff meeting settle on for the gala?", answer="October"),
)
