"""Agno, with its skills, and with large results kept in a database for the model to search."""

from pathlib import Path
from tempfile import TemporaryDirectory

from agno.agent import Agent
from agno.db.sqlite import SqliteDb
from agno.models.openai import OpenAIChat
from agno.skills import LocalSkills, Skills
from agno.tools import tool
from attempt import GIVE_UP, Attempt, Endpoint, main
from task import INSTRUCTIONS, TURNS, Task
from world import World


@tool(description=GIVE_UP, stop_after_tool_call=True)
def give_up(reason: str) -> str:
    return reason


def attempt(task: Task, world: World, endpoint: Endpoint) -> Attempt:
    model = OpenAIChat(
        id=endpoint.model,
        base_url=endpoint.base_url,
        api_key=endpoint.key,
        max_tokens=endpoint.max_tokens,
        temperature=0,
    )
    with TemporaryDirectory() as folder:
        agent = Agent(
            model=model,
            instructions=INSTRUCTIONS,
            tools=[*world.tools(task.kit), give_up],
            skills=Skills(loaders=[LocalSkills(str(task.skills))]) if task.skills else None,
            db=SqliteDb(db_file=str(Path(folder, "agno.db"))),
            offload_tool_results=task.kit == "large",  # its tools would only lengthen the other prompts
            tool_call_limit=TURNS,
            telemetry=False,
        )
        output = agent.run(task.prompt)
    replies = [message for message in output.messages or () if message.role == "assistant"]
    calls = [call["function"] for reply in replies for call in reply.tool_calls or ()]
    if calls and calls[-1]["name"] == "give_up" and replies[-1].tool_calls:
        ending = "gave_up"
    else:
        ending = "answered" if output.status.value == "COMPLETED" else "stopped"
    return Attempt(
        ending,
        str(output.content or ""),
        sum(reply.metrics.input_tokens for reply in replies),
        sum(reply.metrics.output_tokens for reply in replies),
        [f"{call['name']} {call['arguments']}" for call in calls],
    )


if __name__ == "__main__":
    main(attempt)
