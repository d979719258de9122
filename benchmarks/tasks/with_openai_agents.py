"""The OpenAI Agents SDK, which hands a tool's exception to the model by default. It stops at `give_up`."""

from agents import (
    Agent,
    ModelSettings,
    OpenAIChatCompletionsModel,
    RunHooks,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from agents.exceptions import AgentsException
from attempt import GIVE_UP, Attempt, Endpoint, main
from openai import AsyncOpenAI, BadRequestError
from task import TURNS, Task
from world import World


@function_tool(description_override=GIVE_UP)
def give_up(reason: str) -> str:
    return reason


def attempt(task: Task, world: World, endpoint: Endpoint) -> Attempt:
    set_tracing_disabled(True)
    client = AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.key)
    agent = Agent(
        name="agent",
        instructions=task.instructions_with_skills,
        model=OpenAIChatCompletionsModel(endpoint.model, client),
        model_settings=ModelSettings(max_tokens=endpoint.max_tokens, temperature=0),
        tools=[*map(function_tool, world.tools(task.kit)), give_up],
        tool_use_behavior={"stop_at_tool_names": ["give_up"]},
    )
    replies = []

    class Watch(RunHooks):
        async def on_llm_end(self, context: object, agent: object, response: object) -> None:
            replies.append(response)

    try:
        text = Runner.run_sync(agent, task.prompt, max_turns=TURNS, hooks=Watch()).final_output
        gave_up = any(getattr(item, "name", "") == "give_up" for item in replies[-1].output)
        ending = "gave_up" if gave_up else "answered"
    except (AgentsException, BadRequestError) as error:
        ending, text = "stopped", type(error).__name__
    calls = [item for reply in replies for item in reply.output if item.type == "function_call"]
    return Attempt(
        ending,
        text,
        sum(reply.usage.input_tokens for reply in replies),
        sum(reply.usage.output_tokens for reply in replies),
        [f"{call.name} {call.arguments}" for call in calls],
    )


if __name__ == "__main__":
    main(attempt)
