"""Instructions that a function writes. They stay the same throughout a task, so that prompt caches hit."""

from treadle.core.errors import describe_error
from treadle.core.events import Said
from treadle.core.outcomes import Failed
from treadle.runtime.active_run import ActiveRun
from treadle.util.tasks import call_within


def are_due(run: ActiveRun, *, just_opened: bool) -> bool:
    """A later driver of the same task, in any process, has them from the journal."""
    state = run.state
    unused = state.setup.written is None or not state.task.answered
    begins_a_task = state.task_is_over and any(isinstance(each, Said) for each in run.journal.unread)
    return (just_opened and unused) or begins_a_task


async def write(run: ActiveRun) -> str | Failed:
    agent, state = run.agents[0], run.state
    assert callable(agent.instructions)
    try:
        # On the loop's thread, as a policy is.
        text = await call_within(agent.limits.tool_time, agent.instructions, run.context, on_loop=True)
    except Exception as error:
        if state.is_fork and run.tree.deps is None and state.setup.written is not None:
            run.journal.warn(
                "This fork has no deps to write its instructions from, so it keeps the old ones."
            )
            return state.setup.written
        fault = f"raised {describe_error(error)}"
    else:
        if isinstance(text, str):
            return text
        fault = f"returned {type(text).__name__}, and not text"
    return Failed("instructions", f"The function for the instructions of agent {agent.name} {fault}")
