"""The loop: given what has happened, what happens next."""

from collections.abc import Callable, Sequence
from typing import assert_never

from treadle.core import batch, budget, compaction, flow, giving_up, loop_detection, review
from treadle.core.events import JOB, CancelRequested, Event, ModelFailed, Noticed, Said, Vetoed
from treadle.core.messages import Reply, text_of
from treadle.core.outcomes import Cancelled, Done, Failed, Incomplete, Refused, Waiting
from treadle.core.state import State
from treadle.core.steps import Append, AskModel, Step, Stop
from treadle.core.summary import Summary

SECOND_CHANCES = 2  # after a reply that is neither an answer nor a call
PAUSES = 8

TRUNCATED = (
    "Your reply was cut off by the output limit, and none of its tool calls ran. "
    "Give the whole reply again, shorter, or do the work in smaller steps."
)
EMPTY = "Your reply was empty. Call a tool, or give your answer."
CALL_AS_TEXT = (
    "Your reply held a tool call written as text, so nothing ran. Call the tool properly, or give your "
    "answer. To quote such markup in an answer, put it in backticks."
)
MALFORMED = (
    "The provider threw your last reply away as malformed, so nothing ran: {detail}\n"
    "Call only the tools that are listed, with arguments that meet their schemas, or give your answer."
)
NEW_WORKSPACE = (
    "Your workspace was set up anew, at {path}. Work only there. It has none of the changes of earlier "
    "turns, so look at the files before you rely on them."
)
LOST_JOBS = (
    "These background jobs are gone, with their output, since no job outlasts a pause in the run:\n"
    "{jobs}\nCheck what they did, and start again any that you still need."
)


# What to do before a turn that depends on the size or words of the view, such as making room in it.
# It is one of a driver's effects, since replay takes it from the recording.
BeforeTurn = Callable[[State], Step | None]


def is_unfinished(run: State | Summary, mail: Sequence[Event] = ()) -> bool:
    """Whether there is anything to cancel."""
    return run.outcome is None or isinstance(run.outcome, Waiting) or bool(run.requests) or _has_message(mail)


def _has_message(mail: Sequence[Event]) -> bool:
    return any(isinstance(each, Said | Vetoed) for each in mail)


def has_work(state: State, mail: Sequence[Event]) -> bool:
    """Whether a driver that has just taken this run should go on with it."""
    outcome = state.outcome
    if outcome is None or isinstance(outcome, Waiting) or _has_message(mail):
        return True
    if isinstance(outcome, Done | Refused) or any(isinstance(each, CancelRequested) for each in mail):
        return False
    return state.veto is None or state.veto.subject != "message"  # that message has to be sent again


def decide(state: State, before_turn: BeforeTurn = compaction.check) -> Step:
    if state.outcome is not None:
        return Stop(state.outcome)
    if state.cancelling:
        return Stop(Cancelled(detail="The run was cancelled."))
    if state.failure is not None:
        return _after_failure(state.failure)
    if state.batch:
        return batch.advance(state)
    if state.veto is not None:
        return Stop(state.veto.outcome)
    if state.setup.flow is not None:
        return flow.advance(state, state.setup.flow)
    if (signal := state.task.signal) is not None:
        text = text_of(signal.content)
        return Stop(Done(text) if signal.signal == "accept" else Incomplete("gave_up", text))
    if state.conversation.reply is not None:
        return _after_reply(state, state.conversation.reply, before_turn)
    return _next_turn(state, before_turn)


def _after_reply(state: State, reply: Reply, before_turn: BeforeTurn) -> Step:
    """A reply that left no calls to run. Only its stop reason is a signal, never its prose (rule 1)."""
    match reply.stop:
        case "end" | "tools" if state.conversation.flaw == "empty":
            return _try_again(state, "empty", EMPTY, "The model gave neither an answer nor a call.")
        case "end" | "tools" if state.conversation.flaw == "call_as_text":
            detail = "The model wrote its calls as text. Check that its server is set up to parse tool calls."
            return _try_again(state, "call_as_text", CALL_AS_TEXT, detail)
        case "end" | "tools":
            return review.settle(state, state.task.text)
        case "truncated":
            detail = "The output limit cut the model's reply. Raise max_tokens in the agent's settings."
            return _try_again(state, "truncated", TRUNCATED, detail)
        case "malformed":
            why = reply.detail or reply.raw_stop
            detail = f"The provider kept throwing the model's replies away as malformed: {why}"
            return _try_again(state, "malformed", MALFORMED.format(detail=why), detail)
        case "paused" if state.task.strikes["paused"] > PAUSES:
            return Stop(Incomplete("paused", f"The model was still pausing after {PAUSES} continuations."))
        case "paused":
            return budget.stop(state) or before_turn(state) or AskModel(giving_up.tool_choice(state))
        case "context_full":
            return _next_turn(state, before_turn)
        case "refused":
            return Stop(Refused("model", f"The model or its provider refused ({reply.raw_stop})."))
        case "unknown":
            detail = f"The model stopped for a reason that Treadle does not know: {reply.raw_stop!r}."
            return Stop(Incomplete("unknown_stop", detail))
        case _:
            assert_never(reply.stop)


def _try_again(state: State, reason: str, notice: str, detail: str) -> Step:
    if state.task.strikes[reason] > SECOND_CHANCES:
        return Stop(Incomplete(reason, detail))
    return Append(Noticed(reason, notice))


def _after_failure(failure: ModelFailed) -> Step:
    reason = failure.fault if failure.fault in ("auth", "quota") else "model_error"
    return Stop(Failed(reason, failure.message))


def _new_workspace(state: State) -> Step | None:
    if not state.conversation.new_workspace:
        return None
    return Append(Noticed("workspace", NEW_WORKSPACE.format(path=state.start.workspace)))


def _lost_jobs(state: State) -> Step | None:
    if not state.jobs.lost:
        return None
    jobs = "\n".join(f"- job {job.id}: {job.command}" for job in state.jobs.lost)
    return Append(Noticed(JOB, LOST_JOBS.format(jobs=jobs)))


def _next_turn(state: State, before_turn: BeforeTurn) -> Step:
    """Each concern may step in before the model is asked."""
    return (
        budget.stop(state)
        or _new_workspace(state)
        or loop_detection.check(state)
        or _lost_jobs(state)
        or before_turn(state)
        or budget.notice(state)
        or AskModel(giving_up.tool_choice(state))
    )
