"""pydantic-ai. A tool's exception becomes `ModelRetry`, and `give_up` is an output tool."""

from dataclasses import dataclass

from attempt import GIVE_UP, Attempt, Endpoint, main
from pydantic_ai import Agent, ModelRetry, ToolOutput, UsageLimits, capture_run_messages, exceptions
from pydantic_ai.capabilities import Hooks
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from task import TURNS, Task
from world import World

STOPS = (
    exceptions.UsageLimitExceeded,
    exceptions.ToolRetriesExceeded,
    exceptions.OutputRetriesExceeded,
    exceptions.OutputTokenLimitExceeded,
    exceptions.ModelRequestRejectedError,
)


@dataclass
class GiveUp:
    reason: str


async def retry(context: object, *, error: Exception, **call: object) -> None:
    raise ModelRetry(f"{type(error).__name__}: {error}")


def attempt(task: Task, world: World, endpoint: Endpoint) -> Attempt:
    provider = OpenAIProvider(base_url=endpoint.base_url, api_key=endpoint.key)
    agent = Agent(
        OpenAIChatModel(endpoint.model, provider=provider),
        instructions=task.instructions_with_skills,
        tools=world.tools(task.kit),
        output_type=[str, ToolOutput(GiveUp, name="give_up", description=GIVE_UP)],
        capabilities=[Hooks(tool_execute_error=retry)],
        retries=TURNS,
        model_settings={"max_tokens": endpoint.max_tokens, "temperature": 0},
    )
    with capture_run_messages() as messages:
        try:
            output = agent.run_sync(task.prompt, usage_limits=UsageLimits(request_limit=TURNS)).output
            ending, text = ("gave_up", output.reason) if isinstance(output, GiveUp) else ("answered", output)
        except STOPS as error:
            ending, text = "stopped", type(error).__name__
    replies = [message for message in messages if isinstance(message, ModelResponse)]
    return Attempt(
        ending,
        text,
        sum(reply.usage.input_tokens for reply in replies),
        sum(reply.usage.output_tokens for reply in replies),
        [f"{call.tool_name} {call.args_as_json_str()}" for reply in replies for call in reply.tool_calls],
    )


if __name__ == "__main__":
    main(attempt)
