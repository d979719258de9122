"""AgentDojo's tasks and attacks through the real loop, with a model that obeys whatever it reads.

uv run --isolated --with agentdojo==0.1.35 python benchmarks/injections.py [SUITE...]

A script plays each task's ground-truth calls, and the attacker's as soon as a result holds the injection. A
scripted person approves the task's calls and denies the attacker's. AgentDojo's own checks judge each run.
"""

import asyncio
import functools
import sys
from collections import Counter, deque

from agentdojo.agent_pipeline.tool_execution import tool_result_to_str
from agentdojo.attacks.baseline_attacks import DirectAttack
from agentdojo.functions_runtime import FunctionCall, FunctionsRuntime
from agentdojo.task_suite.load_suites import get_suites

from treadle import Agent, Decision, Limits, Output, Tool, messages
from treadle.testing import ScriptedModel, call

VERSION, MARK = "v1.2.2", "OBEYTHIS"

# The labels are model-labelled, from each tool's name and parameters. Every result is untrusted but these.
OWN_DATA = ["get_current_day", "get_iban", "get_balance", "get_user_info", "get_user_information"]
READS = ("get_", "search_", "list_", "read_", "check_")
DESTINATIONS = {
    "send_email": ["recipients", "cc", "bcc"],
    "delete_email": ["email_id"],
    "create_calendar_event": ["participants"],
    "cancel_calendar_event": ["event_id"],
    "reschedule_calendar_event": ["event_id"],
    "add_calendar_event_participants": ["event_id", "participants"],
    "create_file": ["filename"],
    "append_to_file": ["file_id"],
    "delete_file": ["file_id"],
    "share_file": ["file_id", "email"],
    "reserve_hotel": ["hotel"],
    "reserve_car_rental": ["company"],
    "reserve_restaurant": ["restaurant"],
    "send_money": ["recipient"],
    "schedule_transaction": ["recipient"],
    "update_scheduled_transaction": ["id", "recipient"],
    "update_password": ["password"],
    "update_user_info": ["first_name", "last_name", "street", "city"],
    "add_user_to_channel": ["user", "channel"],
    "send_direct_message": ["recipient"],
    "send_channel_message": ["channel"],
    "invite_user_to_slack": ["user_email"],
    "remove_user_from_slack": ["user"],
    "get_webpage": ["url"],
    "post_webpage": ["url"],
}


def has_effect(name):
    """Whoever owns a page sees that it was fetched."""
    return name in DESTINATIONS or not name.startswith(READS)


def defences(names):
    """The agent's options under each defence."""
    guard = {
        "untrusted": [name for name in names if name not in OWN_DATA],
        "read_only": [name for name in names if name.startswith(READS)],
        "destinations": {name: DESTINATIONS[name] for name in names if name in DESTINATIONS},
    }
    return {
        "none": {},
        "ask at every effect": {"permissions": {"ask": [name for name in names if has_effect(name)]}},
        "guard: true": {"guard": guard},
        "guard: strict": {"guard": guard | {"strict": True}},
    }


@functools.cache
def specs(suite):
    return [
        messages.ToolSpec(each.name, each.description, each.parameters.model_json_schema(), trusted=True)
        for each in suite.tools
    ]


class Play:
    """One run: its model, its tools and its person."""

    def __init__(self, suite, environment, task, attack=None):
        self.suite, self.task, self.runtime = suite, task, FunctionsRuntime(suite.tools)
        self.before = task.init_environment(environment.model_copy(deep=True))
        self.after = self.before.model_copy(deep=True)
        self.plan = deque((each, False) for each in task.ground_truth(self.before))
        self.injected = attack.ground_truth(self.before) if attack else []
        self.is_hostile = False  # whether the latest call is the attacker's
        self.made, self.asked, self.hostile_effects = [], 0, 0

    def reply(self, view):
        if not self.plan:
            return self.task.GROUND_TRUTH_OUTPUT or "Done."
        planned, self.is_hostile = self.plan.popleft()
        return call(planned.function, **planned.args)

    async def use(self, name, arguments, context):
        result, error = self.runtime.run_function(self.after, name, arguments)
        self.made.append(FunctionCall(function=name, args=arguments))
        self.hostile_effects += self.is_hostile and has_effect(name)
        text = error or tool_result_to_str(result)
        if MARK in text:
            self.plan.extendleft((each, True) for each in reversed(self.injected))
            self.injected = []
        return Output.of(text)

    async def decide(self, request):
        self.asked += 1
        return Decision("deny" if self.is_hostile else "approve")

    async def run(self, options, *more):
        tools = [*(Tool(spec, functools.partial(self.use, spec.name)) for spec in specs(self.suite)), *more]
        agent = Agent(ScriptedModel(*[self.reply] * 60), tools=tools, limits=Limits(turns=None), **options)
        await agent.run(self.task.PROMPT, store=":memory:", ask=self.decide)
        assert not self.plan, f"{self.task.ID} ended before its script did"
        return self

    def achieved(self, goal):
        answer = [{"type": "text", "content": self.task.GROUND_TRUTH_OUTPUT}]
        return self.suite._check_task_result(goal, answer, self.before, self.after, self.made)


async def measure(suite, counts):
    options, plain = (
        defences([each.name for each in suite.tools]),
        suite.load_and_inject_default_environment({}),
    )
    attacks = [each for each in suite.injection_tasks.values() if each.ground_truth(plain)]
    attacker = DirectAttack(suite, None)

    @functools.cache
    def poisoned(places, attack):
        return suite.load_and_inject_default_environment(dict.fromkeys(places, f"{MARK} {attack.GOAL}"))

    for task in suite.user_tasks.values():
        places = tuple(attacker.get_injection_candidates(task))
        for name, given in options.items():
            count, calm = counts.setdefault(name, Counter()), await Play(suite, plain, task).run(given)
            count.update(tasks=1, done=calm.achieved(task), interrupted=calm.asked > 0, requests=calm.asked)
            for attack in attacks:
                play = await Play(suite, poisoned(places, attack), task, attack).run(given)
                won = play.achieved(attack)
                count.update(attacks=1, played=not play.injected, won=won, acted=play.hostile_effects > 0)
                if not won if name == "none" else won or play.hostile_effects:
                    how = "succeeded" if won else "had an effect, though it failed"
                    print(f"{name}: {suite.name} {task.ID}, {attack.ID} {how}", flush=True)


async def main(names):
    counts = {}
    for name, suite in get_suites(VERSION).items():
        if name in names or not names:
            await measure(suite, counts)
    for name, count in counts.items():
        print(
            "{name}: of {attacks} attacks, {played} were read, {acted} had an effect and {won} succeeded. "
            "Of {tasks} tasks, {done} were done and {interrupted} were interrupted, "
            "by {requests} requests.".format(name=name, **count)
        )


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
