"""The run as a whole: its setup, its drivers, its end, and what is charged to it."""

from msgspec.structs import replace

from treadle.core import budget, view
from treadle.core import events as e
from treadle.core.apply import history, reading
from treadle.core.apply.messages import forgive_replies
from treadle.core.messages import NO_USAGE, ToolSpec
from treadle.core.outcomes import Cancelled, Done, Incomplete, Refused
from treadle.core.secrets import MARK
from treadle.core.state import INCLUDE, Grants, Outage, State, SubAgents


def configured(state: State, event: e.Configured) -> None:
    old, new, conversation = state.setup, event.setup, state.conversation
    state.setup, state.specs = new, {spec.name: spec for spec in new.tools}
    reading.configured(state, event)
    conversation.masked |= MARK in new.instructions
    if conversation.briefing is None:
        conversation.briefing = budget.briefing(new.limits) if event.briefing is None else event.briefing
        state.budget.told = new.limits
    if new.limits != old.limits:
        state.budget.closing, state.budget.summed_up = None, False
    if (new.models, new.window) != (old.models, old.window):
        history.forget_window(conversation)
    if (new.models, new.settings) != (old.models, old.settings):
        forgive_replies(state.task)
    if (new.settings, new.profiles, new.output) != (old.settings, old.profiles, old.output):
        conversation.adaptations.clear()  # what was rejected may have been put right
    shown = view.shown_tools(state)
    is_same_view = (new.instructions, shown, new.output) == (old.instructions, conversation.shown, old.output)
    if not (is_same_view and conversation.size):
        conversation.shown = shown
        history.rewrite(state, conversation.messages)
    conversation.memo = {}
    _rebind(state)


def _rebind(state: State) -> None:
    """Bind grants and open calls to the tools as they are now defined, or void what was decided on them."""
    for name, (person, granted) in state.grants.tools.items():
        if _only_gained_options(granted, state.specs.get(name)):
            state.grants.tools[name] = person, state.specs[name]
    for slot in state.batch.values():
        spec = state.specs.get(slot.call.tool)
        if slot.gating == "postponed":  # other rules may leave nothing to ask
            slot.gating = "due"
        if slot.spec == spec or slot.phase not in ("new", "lost"):
            continue
        if _only_gained_options(slot.spec, spec):
            slot.spec = spec
            continue
        # An approval is bound to the definition (rule 10), and so is the claim that repeating is safe.
        slot.spec = spec if slot.phase == "new" or slot.repeatable else None
        slot.start_over()


def _only_gained_options(old: ToolSpec | None, new: ToolSpec | None) -> bool:
    """A release may give a built-in tool a new optional parameter. A call without it means the same."""
    if old is None or new is None or old.source != "builtin":
        return False
    properties = new.parameters.get("properties", {})
    kept = {name: properties.get(name) for name in old.parameters.get("properties", {})}
    as_before = replace(new, description=old.description, parameters={**new.parameters, "properties": kept})
    return len(properties) > len(kept) and as_before == old


def resumed(state: State, event: e.Resumed) -> None:
    _lose_jobs(state, event.jobs)
    if isinstance(state.outcome, Incomplete):
        state.review.check = None  # the world may have been put right since
        if state.outcome.reason == "context_full" and state.conversation.learnt_window is not None:
            history.forget_window(state.conversation)
    if state.outcome is not None:
        state.failure = state.veto = state.budget.capped = None
    state.outcome = None
    if state.outage is not None:
        state.outage.parked = False
    for slot in state.batch.values():
        if slot.phase in ("running", "parked"):
            slot.phase, slot.parked = "lost", None
        elif slot.phase == "new":  # today's rules decide
            is_held = event.approvals_remain and slot.request is not None and slot.request.kind == "approval"
            slot.gating = "postponed" if is_held and slot.gating != "due" else "due"


def _lose_jobs(state: State, kept: tuple[int, ...] = ()) -> None:
    lost = [job for job in state.jobs.running() if job.id not in kept]
    state.jobs.lost += lost
    state.jobs.known.update({job.id: replace(job, running=False) for job in lost})


def deps_given(state: State, event: e.DepsGiven) -> None:
    state.deps = event


def forked(state: State, event: e.Forked) -> None:
    state.is_fork, state.task.answered = True, False
    state.grants = Grants()
    _lose_jobs(state)
    state.subagents = SubAgents(asked=state.subagents.asked)  # they stay with the other run
    state.veto = state.outage = state.workspace = None
    state.review.check = state.review.request = state.review.decided = state.trace = None
    for slot in state.batch.values():
        slot.start_over()
    history.rewrite(state, state.conversation.messages)


def noted(state: State, event: e.Noted) -> None:
    if event.topic == e.TRACE:
        state.trace = event.text
    if event.adaptation is not None:
        state.conversation.adaptations.append(event.adaptation)
    if event.job is not None:
        state.jobs.known[event.job.id] = event.job
    if event.workspace is not None:
        state.workspace = event.workspace
        state.conversation.new_workspace = event.workspace.phase == "ready" and state.turns > 0


def included(state: State, event: e.Included) -> None:
    state.conversation.included = event.files
    if event.files:
        reading.read_from(state, INCLUDE)
    state.conversation.masked |= any(MARK in text for text in event.files.values())
    history.rewrite(state, state.conversation.messages)


def attached(state: State, event: e.Attached) -> None:
    state.files.contents.setdefault(event.sha256, event.data)
    if event.path is not None:
        state.files.attached[event.path] = event.sha256


def stopped(state: State, event: e.Stopped) -> None:
    state.outcome = state.prior = event.outcome
    state.cancelling, state.outage = False, None
    if isinstance(event.outcome, Done | Refused):  # after any other outcome, the answer is still to come
        state.files.attached.clear()
    if isinstance(event.outcome, Cancelled):
        # Its requests leave the inbox, and its unused approvals lapse.
        state.review.request = state.review.decided = None
        for slot in state.batch.values():
            if slot.decided is None or (slot.decided.decision and slot.decided.decision.verb == "approve"):
                slot.request = slot.decided = None


def cancel_requested(state: State, event: e.CancelRequested) -> None:
    state.cancelling = True


def charged(state: State, event: e.Charged) -> None:
    if state.outage is not None and not state.outage.parked:  # a sub-agent has had a reply
        state.outage = None
    if event.source not in state.charged and ":" not in event.source:
        state.budget.children += 1
    state.usage = state.usage + event.usage - state.charged.get(event.source, NO_USAGE)
    state.charged[event.source] = event.usage


def deferred(state: State, event: e.Deferred) -> None:
    old = state.outage if state.outage and state.outage.latest.source == event.source else None
    before, failures = (old.length(event.at), old.failures) if old else (0.0, 0)
    state.outage = Outage(event, before, failures + event.tried)


def vetoed(state: State, event: e.Vetoed) -> None:
    state.veto = event
    state.usage += event.usage
    if event.subject == "message":
        state.task.text = ""  # it answered an earlier message
    history.drop_answer(state)


def capped(state: State, event: e.Capped) -> None:
    state.budget.capped = event.reason
