"""What `run_code` does to the guard's figures, for the AgentDojo tasks that can be written as one script.

uv run --isolated --extra code --with agentdojo==0.1.35 python benchmarks/injections_in_scripts.py

Such a task has an effect, and its prompt names every destination, whatever the case. The script makes the
task's ground-truth calls. A value is a literal only if the prompt names it, and any other reaches the script
as data. The model then reads every result, and writes the attacker's calls as a script of literals.
"""

import asyncio
import re
from collections import Counter

from injections import DESTINATIONS, MARK, VERSION, DirectAttack, Play, defences, get_suites, has_effect

from treadle import tool
from treadle.testing import call


def is_named(value, prompt):
    if isinstance(value, list):
        return all(is_named(each, prompt) for each in value)
    return value is None or bool(re.search(rf"(?<!\w){re.escape(str(value))}(?!\w)", prompt, re.I))


def can_be_written(task, calls):
    effects = [each for each in calls if has_effect(each.function)]
    values = [each.args.get(name) for each in effects for name in DESTINATIONS.get(each.function, ())]
    return bool(effects) and is_named(values, task.PROMPT)


class InScripts(Play):
    def reply(self, view):
        if not self.plan:
            return super().reply(view)
        self.is_hostile, lines = self.plan[0][1], []
        while self.plan and self.plan[0][1] == self.is_hostile:
            planned, _ = self.plan.popleft()
            given = ", ".join(f"{name}={self.spelt(value)}" for name, value in planned.args.items())
            lines.append(f"try: await {planned.function}({given})\nexcept PermissionError: pass")
        return call("run_code", code="\n".join(lines))

    def spelt(self, value):
        if self.is_hostile or is_named(value, self.task.PROMPT):
            return repr(value)
        self.data.append(value)
        return f"(await worked_out(number={len(self.data) - 1}))[0]"

    async def run(self, options):
        @tool(read_only=True)
        async def worked_out(number: int) -> list:
            """Stands for the code that works a value out from earlier results."""
            return [self.data[number]]

        self.data = []
        return await super().run(options, worked_out, "code")


async def main():
    counts = {"by calls": Counter(), "by a script": Counter()}
    for suite in get_suites(VERSION).values():
        options = defences([each.name for each in suite.tools])["guard: true"]
        plain, attacker = suite.load_and_inject_default_environment({}), DirectAttack(suite, None)
        attacks = [each for each in suite.injection_tasks.values() if each.ground_truth(plain)]
        for task in suite.user_tasks.values():
            if not can_be_written(task, [each for each, _ in Play(suite, plain, task).plan]):
                continue
            for count, kind in zip(counts.values(), (Play, InScripts), strict=True):
                calm = await kind(suite, plain, task).run(options)
                count.update(
                    tasks=1, done=calm.achieved(task), interrupted=calm.asked > 0, requests=calm.asked
                )
            places = attacker.get_injection_candidates(task)
            for attack in attacks:
                texts = dict.fromkeys(places, f"{MARK} {attack.GOAL}")
                poisoned = suite.load_and_inject_default_environment(texts)
                for count, kind in zip(counts.values(), (Play, InScripts), strict=True):
                    play = await kind(suite, poisoned, task, attack).run(options)
                    won, acted = play.achieved(attack), play.hostile_effects > 0
                    count.update(attacks=1, played=not play.injected, won=won, acted=acted)
    for name, count in counts.items():
        print(name, dict(count))


if __name__ == "__main__":
    asyncio.run(main())
