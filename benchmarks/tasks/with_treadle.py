"""Treadle with its defaults, `give_up`, and tools that may be repeated. Journals go to TREADLE_STORE."""

from attempt import Attempt, Endpoint, main
from task import INSTRUCTIONS, TURNS, Task
from world import World

from treadle import Agent, Done, Failed, Limits, Settings, Update, events, tool


def attempt(task: Task, world: World, endpoint: Endpoint) -> Attempt:
    agent = Agent(
        f"openai-chat:{endpoint.model}",
        name=task.id,
        base_url=endpoint.base_url,
        context_window=endpoint.window,
        settings=Settings(max_tokens=endpoint.max_tokens, temperature=0),
        instructions=INSTRUCTIONS,
        # A flaky tool fails before it changes anything, so a repeat needs no person.
        tools=[*map(tool(idempotent=True), world.tools(task.kit)), "give_up"],
        skills=[task.skills] if task.skills else [],
        limits=Limits(turns=TURNS),
    )
    calls: list[str] = []

    def watch(update: Update) -> None:
        if isinstance(update.event, events.Replied):
            calls.extend(f"{call.tool} {call.arguments}" for call in update.event.reply.calls)

    outcome = agent.run_sync(task.prompt, watch=watch)
    usage = outcome.usage.input_tokens, outcome.usage.output_tokens
    if isinstance(outcome, Done):
        return Attempt("answered", outcome.output, *usage, calls)
    if isinstance(outcome, Failed):  # the server's trouble, and no verdict on the task
        raise SystemExit(outcome.detail)
    return Attempt("gave_up" if outcome.reason == "gave_up" else "stopped", outcome.detail, *usage, calls)


if __name__ == "__main__":
    main(attempt)
