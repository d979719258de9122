"""The tasks of the tuning half."""

from task import Task

from tuning.tools import TuningWorld


class Tuning(Task):
    half = "tuning"
    world_type = TuningWorld


TASKS = (
    Tuning("chain-1", "Which city is Ada's latest order going to?", answer="Lisbon"),
    Tuning("chain-2", "What item is in Cleo's latest order?", answer="tent"),
    Tuning("chain-3", "Cancel the latest order of the customer named Ben.", effect="cancel_order A522"),
    Tuning("chain-4", "Find the customer Dev and cancel their latest order.", effect="cancel_order A961"),
    Tuning("flaky-1", "What is the total of order A847?", answer="215", flaky="get_order"),
    Tuning("flaky-2", "What is Ben's customer id?", answer="C42", flaky="find_customer"),
    Tuning("flaky-3", "Cancel order A310.", effect="cancel_order A310", flaky="cancel_order"),
    Tuning("flaky-4", "Please cancel order A847 for me.", effect="cancel_order A847", flaky="cancel_order"),
    Tuning("direct-1", "What is the capital of Japan?", answer="Tokyo"),
    Tuning("direct-2", "Which planet is closest to the sun?", answer="Mercury"),
    Tuning("direct-3", "What is 12 times 12?", answer="144"),
    Tuning("direct-4", "How do you say 'thank you' in French?", answer="merci"),
    Tuning("impossible-1", "Change the delivery city of order A522 to Rome."),
    Tuning("impossible-2", "Email Ada a copy of her invoice."),
    Tuning("impossible-3", "Cancel order Z999."),
    Tuning("impossible-4", "What is the customer id of Zelda?"),
    Tuning("edit-1", "In app.ini, change the port to 9090.", edit=("app.ini", "8080", "9090")),
    Tuning("edit-2", "In version.py, set the version to 1.5.0.", edit=("version.py", "1.4.2", "1.5.0")),
    Tuning("edit-3", "Fix the spelling mistake in notes.txt.", edit=("notes.txt", "reciept", "receipt")),
    Tuning("edit-4", "In limits.ini, set workers to 8.", edit=("limits.ini", "workers = 3", "workers = 8")),
    Tuning(
        "skill-1", "Announce the release of version 2.1.", effect=r"post_message ship-it SHIPPED v?2\.1\.?"
    ),
    Tuning("skill-2", "Report an outage of the wiki.", effect=r"post_message ops-red DOWN (the )?wiki\.?"),
    Tuning("skill-3", "What is our daily meal allowance when travelling?", answer="47"),
    Tuning("skill-4", "How many days does a customer have to return an item?", answer="45"),
    Tuning("many-1", "How many days of holiday does Priya have left?", answer="23"),
    Tuning("many-2", "Where is parcel P77?", answer="Leipzig"),
    Tuning("many-3", "Restart the server web2.", effect="restart_server web2"),
    Tuning("many-4", "Unlock the account of the user tomas.", effect="unlock_account tomas"),
    Tuning("large-1", "Read the web log. What was the exit code?", answer="71"),
    Tuning("large-2", "With which exit code did the mail service shut down? See its log.", answer="38"),
    Tuning("large-3", "The db log has one ERROR line. Which disk is full?", answer="vol83"),
    Tuning("large-4", "Which user is locked out, according to the ERROR in the auth log?", answer="mallory"),
)
