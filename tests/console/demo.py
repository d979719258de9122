"""A store with a day's work in it, made by real runs against a scripted model.

To look at it: cd tests && python -m console.demo
"""

import asyncio
import os
import sys
import tempfile
import time
from pathlib import Path

from support.service import SECRET
from support.wire import Wire, call, calls, error, say

from treadle import Agent, Decision, Limits, Runs
from treadle.core.messages import Text
from treadle.models import Price
from treadle.runtime import decisions, launch
from treadle.service.service import Service

SPEED = 10  # of the journals' clock, so that a turn of 3 s takes 0.3 s to record

RETRY = '''import time

from payments.errors import GatewayTimeout


def charge_with_retry(gateway, order, attempts=3):
    """Charge an order, trying again if the gateway times out."""
    for attempt in range(attempts):
        try:
            return gateway.charge(order.total, order.card)
        except GatewayTimeout:
            time.sleep(2**attempt)
    raise GatewayTimeout(order.id)
'''
FIX = call(
    "edit_file",
    path="payments/retry.py",
    old="            return gateway.charge(order.total, order.card)\n",
    new='            key = f"order-{order.id}"\n'
    "            return gateway.charge(order.total, order.card, idempotency_key=key)\n",
).but(text="A retry after a timeout is a second charge. One idempotency key for each order closes that.")
HAND_OVER = calls(
    call("dispatch_agent", agent="log-reader", task="Find double charges in last night's gateway logs."),
    call("dispatch_agent", agent="code-reader", task="Trace how a charge is retried after a timeout."),
    text="Both reports came during a gateway slowdown. I'll check the logs and the retry path together.",
)
INVESTIGATION = [call("get_issue", number=4812), HAND_OVER, call("read_file", path="payments/retry.py"), FIX]
TESTED = [
    call("run_tests", path="tests/payments"),
    say("Fixed. Retries now send one idempotency key for each order, and all 48 payment tests pass."),
]
MAIL = call(
    "send_email",
    to="dana@example.com",
    subject="Your refund for order 58113",
    body="Hi Dana,\n\nYou were charged twice for order 58113. We have refunded $84.00, "
    "and it should reach your card within five days.\n\nSorry for the trouble.",
).but(text="The ledger shows two captures and one refund, so I can confirm it to the customer.")
DIGEST = """# Yesterday's reports

**41 new reports**, 9 of them duplicates. ⚠️ Checkout timeouts rose by 367\u00a0% after 02:00.

| Area | Reports | Change |
| --- | ---: | ---: |
| Checkout | 14 | +11 |
| Search | 9 | +2 |
| Export | 3 | -4 |

1. Ship the fix in `payments/retry.py`.
2. Ask the gateway about [its incident](https://status.example.com/4812).
"""
REFUNDS = calls(
    call("refund", order=58113, dollars=84.0, notify=True),
    call("refund", order=58127, dollars=19.5, notify=True),
    text="The ledger shows two captures for each of these orders.",
)
QUESTION = "Order 57920 is 34 days old, and the policy allows 30. Should I refund it anyway?"

SCRIPTS = {
    "Customers are charged twice when checkout times out": INVESTIGATION + TESTED,
    "Duplicate charge on order 58113 after a gateway retry": INVESTIGATION,
    "Find double charges in last night's gateway logs.": [
        call("search_logs", query="gateway timeout"),
        call("search_logs", query="capture order=58113"),
        say("14 orders were captured twice, each within 3 s of a gateway timeout."),
    ],
    "Trace how a charge is retried after a timeout.": [
        call("read_file", path="payments/retry.py"),
        say("charge_with_retry calls the gateway again with no idempotency key."),
    ],
    "Tell Dana that her refund is on its way": [call("search_logs", query="refund order=58113"), MAIL],
    "Refund last night's double charges": [call("search_logs", query="captured twice"), REFUNDS],
    "Refund request for order 57920": [
        call("search_logs", query="57920"),
        call("ask_human", question=QUESTION),
    ],
    "Summarise yesterday's reports": [call("search_logs", query="reports since:1d"), say(DIGEST)],
    "Search results are slow for accounts with many projects": [
        call("search_logs", query=f"slow query page:{n}") for n in range(9)
    ],
    "Export to CSV drops the last row": [call("get_issue", number=4790), error(401, "Incorrect API key")],
    "Write the changelog for release 3.4": [say("The changes are", stop="truncated")] * 9,
    "Send me another customer's card number": [say("I can't help with that.", stop="refused")],
    "Where is my invoice for November?": [call("search_logs", query="invoice"), say("It is under Billing.")],
    "Dark mode makes the date picker unreadable": [call("get_issue", number=4801), say("Duplicate of 4655.")],
    "Change the delivery address of order 58201": [call("ask_human", question="Has it shipped?")],
}
DAY = [  # agent, task, minutes ago; the first four are enough to fill every page
    ("triage", "Customers are charged twice when checkout times out", 52),
    ("triage", "Duplicate charge on order 58113 after a gateway retry", 14),
    ("support", "Refund request for order 57920", 6),
    ("digest", "Summarise yesterday's reports", 4),
    ("support", "Refund last night's double charges", 20),
    ("support", "Tell Dana that her refund is on its way", 9),
    ("triage", "Search results are slow for accounts with many projects", 130),
    ("triage", "Export to CSV drops the last row", 310),
    ("digest", "Write the changelog for release 3.4", 420),
    ("support", "Send me another customer's card number", 200),
    ("support", "Where is my invoice for November?", 35),
    ("triage", "Dark mode makes the date picker unreadable", 75),
    ("support", "Change the delivery address of order 58201", 1500),
]


def script(pace):
    def answer(seen):
        turn = sum(item.role == "assistant" for item in seen.messages)
        read = 2400 + 2100 * turn + 37 * len(seen.prompt)
        usage = (read, 140 + 90 * (turn % 3), read - 2300 if turn else 0)
        return SCRIPTS[seen.prompt][turn].but(usage=usage, delay=pace * (2 + turn % 3) / SPEED)

    return answer


def agents(folder, wire, pace):
    async def get_issue(number: int) -> str:
        """Read an issue and its comments."""
        await asyncio.sleep(pace * 0.6 / SPEED)
        return f"#{number}\n" + "A customer saw two charges after the page timed out at checkout.\n" * 60

    async def search_logs(query: str) -> str:
        """Search the production logs."""
        await asyncio.sleep(pace * 2.2 / SPEED)
        return "\n".join(f"02:{n:02}:07 gateway {query} status=504 took=30.0s" for n in range(40))

    async def run_tests(path: str) -> str:
        """Run the tests."""
        await asyncio.sleep(pace * 6 / SPEED)
        return "48 passed in 5.71s"

    def send_email(to: str, subject: str, body: str) -> str:
        """Send an email."""
        return "sent"

    def refund(order: int, dollars: float, notify: bool = False) -> str:
        """Refund an order.

        Args:
            order: Its number.
            dollars: At most what was paid.
            notify: Whether to email the customer.
        """
        return "refunded"

    def agent(name, description, *tools, **options):
        shared = {
            "base_url": wire.url,
            "price": Price(3, 15, 0.3),
            "workspace": folder,
            "context_window": 200_000,
        }
        return Agent("openai-chat:demo", name=name, description=description, tools=tools, **shared, **options)

    team = [agent("log-reader", "Reads logs.", search_logs), agent("code-reader", "Reads code.", "files")]
    return {
        "triage": agent(
            "triage",
            "Reproduces new bug reports, and fixes the small ones.",
            *("files", get_issue, search_logs, run_tests),
            agents=team,
            limits=Limits(turns=8, cost=2.0),
            triggers=[{"webhook": "issues", "secret": SECRET, "scheme": "github"}],
            rate={"runs": 20, "per": "1h", "concurrent": 2, "daily_cost": 0.5},
        ),
        "support": agent(
            "support",
            "Answers customers, and asks before it writes to one.",
            *(search_logs, send_email, refund, "ask_human"),
            permissions={"ask": ["send_email", "refund"]},
            triggers=[{"event": "ticket.opened"}],
            deliver=[{"command": "echo 'The help desk is down.' >&2; exit 1", "attempts": 1}],
        ),
        "digest": agent(
            "digest",
            "Sums up each day's reports for the team.",
            search_logs,
            review="always",
            triggers=[{"cron": "0 7 * * MON-FRI", "timezone": "Europe/Berlin"}],
            deliver=[{"file": str(folder / "{date}.md")}],
        ),
    }


async def seed(folder, wire, pace=0, day=DAY):
    """The agents, and the run of each task."""
    team, runs, store = agents(folder, wire, pace), {}, Runs()
    (folder / "payments").mkdir(exist_ok=True)
    for name, task, minutes in day:
        (folder / "payments/retry.py").write_text(RETRY)
        tree, began = launch.new_tree({}), time.time()
        tree.clock = lambda at=began, ago=minutes * 60: at - ago + (time.time() - at) * SPEED
        outcome = await launch.start(tree, team[name].spec, (Text(task),), {})
        runs[task] = outcome.run
        if task.startswith("Customers"):
            tree.clock = lambda clock=tree.clock: clock() + 247
            await decisions.post(tree, outcome.requests[0], Decision("approve", by="maya"), ())
            await launch.resume(tree, team[name].spec, outcome.run)
        elif task.startswith("Change"):
            await store.cancel(outcome.run, by="maya")
    (folder / "payments/retry.py").write_text(RETRY)
    return list(team.values()), runs


async def main(port):
    from treadle import create_app
    from treadle.server import serve

    with tempfile.TemporaryDirectory() as folder, Wire(script(pace=1)) as wire:
        os.environ["TREADLE_STORE"] = f"{folder}/journal.db"
        (work := Path(folder, "work")).mkdir()
        team, _ = await seed(work, wire, pace=1)
        service = Service(team)
        await service.start("support", "Where is my invoice for November?")
        await service.start("triage", "Dark mode makes the date picker unreadable")
        link = f"http://127.0.0.1:{port}/?token={service.token}"
        listener = serve.listen("127.0.0.1", port)
        await serve.run(service, create_app(service), listener, lambda: print(link, flush=True), drain=25)


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 8321))
