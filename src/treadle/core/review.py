"""An answer counts only once it has passed its checks and its review (rule 2)."""

from functools import partial

from treadle.core import edits, waits
from treadle.core.events import Noticed
from treadle.core.outcomes import Attachment, Done, Incomplete, Refused
from treadle.core.state import State
from treadle.core.steps import Append, Check, Step, Stop

CORRECTIONS = 3


def settle(state: State, text: str, corrections: int = CORRECTIONS) -> Step:
    check = state.review.check
    if check is None:
        return Check(text)
    if check.failure is not None:
        if state.task.strikes["check"] > corrections:
            return Stop(Incomplete("check_failed", check.failure))
        return Append(
            Noticed("check", f"{check.failure}\nThe task is not done. Fix this, then answer again.")
        )
    done = Stop(Done(text if state.setup.output is None else check.output, check.attachments))
    return (
        (_review(state, text, check.attachments) or done) if check.review or state.review.reviewer else done
    )


def _review(state: State, text: str, files: tuple[Attachment, ...]) -> Step | None:
    ask = partial(
        waits.request,
        state,
        "review",
        text=text,
        reviewer=state.review.reviewer,
        schema=state.setup.output,
        attachments=files,
    )
    if state.review.request is None:
        return ask()
    if state.review.decided is None:
        return waits.expiry(state) or waits.wait(state)
    decision = state.review.decided.decision
    if decision is None:
        return Stop(Refused("review", "Nobody reviewed the answer before the request expired."))
    match decision.verb:
        case "approve" if state.review.edit_error is not None:
            return edits.reopen(state.review.request, state.review.edit_error)
        case "approve" if decision.answer is not None:
            return Check(decision.answer, is_edit=True)
        case "approve":
            return None
        case "retry":
            note = f"A reviewer sent your answer back. {decision.text or 'Improve it.'}"
            # Told only to answer again, a model replies to the note, and that reply is what gets delivered.
            again = "Write your whole answer again with this change. Only the new one will be delivered."
            return Append(Noticed("review", f"{note}\n{again}"))
        case "escalate":
            return ask(preview=decision.text)
        case _:
            return Stop(Refused("review", f"A reviewer rejected the answer. {decision.text}".strip()))
