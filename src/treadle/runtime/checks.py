"""What an answer must pass: its type, `done_when`, and the condition for a person's review."""

import inspect
import re
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from treadle.config.fields import Review
from treadle.config.spec import AgentSpec
from treadle.core.errors import ConfigError, ToolError, describe_error
from treadle.core.events import Checked
from treadle.core.nesting import DEEPEST, too_deep
from treadle.core.outcomes import Done, Outcome
from treadle.core.ports.tool import Site
from treadle.util.tasks import call_within

OUTPUT_SHOWN = 4000  # bytes of a failing command's output

_TOO_DEEP = f"It is nested more than {DEEPEST} levels deep. Give a flatter one."
_FENCED = re.compile(r"\s*```[a-zA-Z]*\n(.*)```\s*", re.DOTALL)


def instructions(agent: AgentSpec) -> str:
    if agent.output is None:
        return ""
    schema = msgspec.json.encode(agent.output.schema).decode()
    return f"Your final answer must be JSON alone, with no other text, and must match this schema: {schema}"


def runs_commands(agent: AgentSpec) -> bool:
    return isinstance(agent.done_when, str) or (
        isinstance(agent.review, Review) and bool(agent.review.unless)
    )


async def check(agent: AgentSpec, text: str, site: Site) -> Checked:
    try:
        output, answer = parse(agent, text)
    except ToolError as error:
        return Checked(f"The answer does not match the output schema. {error}", cause="output")
    seconds, failure = agent.limits.tool_time, None
    if isinstance(agent.done_when, str):
        failure = await _command(agent.done_when, text, site, seconds)
    elif agent.done_when:
        name = getattr(agent.done_when, "__name__", "done_when")
        failure = await failure_of(name, _call(agent.done_when, answer, seconds))
    if failure:
        return Checked(failure, cause="done_when")
    return Checked(None, output, await _needs_review(agent, text, answer, site))


def parse(agent: AgentSpec, text: str) -> tuple[Any, Any]:
    """The answer as the journal keeps it (None for plain text), and as the caller gets it."""
    if agent.output is None:
        return None, text
    output = json_in(text)
    try:
        return output, agent.output.convert(output)
    except ToolError:
        raise
    except Exception as error:  # a validator of the user's own
        raise ToolError(describe_error(error)) from None


def json_in(text: str) -> Any:
    fenced = _FENCED.fullmatch(text)
    try:
        output = msgspec.json.decode(fenced[1] if fenced else text)
    except msgspec.DecodeError as error:
        raise ToolError(f"It is not JSON alone: {error}") from None
    except RecursionError:
        raise ToolError(_TOO_DEEP) from None
    if too_deep(output):
        raise ToolError(_TOO_DEEP)
    return output


def typed(agent: AgentSpec, outcome: Outcome[Any]) -> Outcome[Any]:
    """The journal holds JSON; the caller gets the type that they asked for."""
    if not isinstance(outcome, Done) or agent.output is None:
        return outcome
    try:
        return msgspec.structs.replace(outcome, output=agent.output.convert(outcome.output))
    except ToolError as error:
        raise ConfigError(
            f"Run {outcome.run} is done, but not with this agent's output type. {error}"
        ) from None


async def _command(command: str, text: str, site: Site, seconds: float | None) -> str | None:
    from treadle.tools import sandbox
    from treadle.util.process import shell_argv

    try:
        code, output = await sandbox.run(
            site, shell_argv(command), seconds, stdin=text.encode(), limit=OUTPUT_SHOWN
        )
    except (ToolError, OSError) as error:
        return f"The check `{command}` could not run: {error}"
    return None if code == 0 else f"The check `{command}` failed with exit code {code}:\n{output}".strip()


async def failure_of(name: str, verdict: Awaitable[Any]) -> str | None:
    """A string or an exception says what is wrong. Otherwise the result must be true."""
    try:
        found = await verdict
    except Exception as error:
        return f"The check {name} failed. {describe_error(error)}"
    if isinstance(found, str) and found:
        return f"The check {name} failed: {found}"
    return None if found else f"The check {name} failed: it returned {found!r}."


async def _needs_review(agent: AgentSpec, text: str, answer: Any, site: Site) -> bool:
    review = agent.review
    if isinstance(review, Review):
        if review.matches is not None and re.search(review.matches, text):
            return True
        return bool(review.unless and await _command(review.unless, text, site, agent.limits.tool_time))
    if not callable(review):
        return review in (True, "always")
    try:
        return bool(await _call(review, answer, agent.limits.tool_time))
    except Exception:
        return True  # when the condition breaks, a person looks


async def _call(function: Callable[..., Any], answer: Any, seconds: float | None) -> Any:
    arguments = [answer] if inspect.signature(function).parameters else []
    return await call_within(seconds, function, *arguments)
