"""Strands Agents, with its automatic context manager and its skills plugin."""

import json

from attempt import GIVE_UP, Attempt, Endpoint, main
from strands import Agent, ToolContext, tool
from strands.hooks import MessageAddedEvent
from strands.models.openai import OpenAIModel
from strands.types.exceptions import ContextWindowOverflowException, MaxTokensReachedException
from strands.vended_plugins.skills import AgentSkills
from task import INSTRUCTIONS, TURNS, Task
from world import World


@tool(description=GIVE_UP, context=True)
def give_up(reason: str, tool_context: ToolContext) -> str:
    tool_context.agent.cancel(message=reason, after_current_tools=True)
    return reason


def attempt(task: Task, world: World, endpoint: Endpoint) -> Attempt:
    model = OpenAIModel(
        client_args={"base_url": endpoint.base_url, "api_key": endpoint.key},
        model_id=endpoint.model,
        context_window_limit=endpoint.window,
        params={"max_tokens": endpoint.max_tokens, "temperature": 0},
    )
    agent = Agent(
        model,
        system_prompt=INSTRUCTIONS,
        tools=[*map(tool, world.tools(task.kit)), give_up],
        plugins=[AgentSkills(skills=sorted(task.skills.iterdir()))] if task.skills else [],
        context_manager="auto",
        callback_handler=None,
    )
    calls: list[str] = []

    def watch(event: MessageAddedEvent) -> None:
        uses = [block["toolUse"] for block in event.message["content"] if "toolUse" in block]
        calls.extend(f"{use['name']} {json.dumps(use['input'])}" for use in uses)

    agent.hooks.add_callback(MessageAddedEvent, watch)
    try:
        result = agent(task.prompt, limits={"turns": TURNS})
        ending = {"end_turn": "answered", "cancelled": "gave_up"}.get(result.stop_reason, "stopped")
        text = result.stop_reason if ending == "stopped" else str(result).strip()
    except (ContextWindowOverflowException, MaxTokensReachedException) as error:
        ending, text = "stopped", type(error).__name__
    usage = agent.event_loop_metrics.accumulated_usage
    return Attempt(ending, text, usage["inputTokens"], usage["outputTokens"], calls)


if __name__ == "__main__":
    main(attempt)
