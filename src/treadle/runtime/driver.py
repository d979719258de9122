"""The driver: ask `decide` for the next step, perform it, record what happened, and go again.

Starting, resuming, streaming, sub-agents, the service and replay are all this one loop, and no other code
records how a run stopped.
"""

import asyncio
import time
from collections import defaultdict
from contextlib import AsyncExitStack, nullcontext, suppress
from functools import partial
from typing import Any, assert_never

from msgspec.structs import replace

from treadle.core import budget, steps, tokens
from treadle.core import events as e
from treadle.core.apply import fold
from treadle.core.decide import decide, has_work, is_unfinished
from treadle.core.errors import (
    AlreadyDecided,
    Expired,
    RunBusy,
    Suspended,
    ToolSourceError,
    TreadleError,
    WorkspaceError,
)
from treadle.core.messages import Call, text_of
from treadle.core.outcomes import Cancelled, Decision, Done, Failed, NotDone, Outcome, Request, Waiting
from treadle.core.setup import Setup
from treadle.core.state import stopped
from treadle.runtime import decisions, outages, repeats, subagents, turns
from treadle.runtime.active_run import ActiveRun
from treadle.runtime.call import perform_call
from treadle.runtime.context import Ask, TreeContext
from treadle.runtime.effects import Effects, OpenEffects
from treadle.runtime.journal import Journal
from treadle.runtime.live_effects import open_live

SHORT_SLEEP = 60.0  # seconds; outside a service, a longer one parks
GATHER_TIME = 0.2  # seconds within which approvals that are given in place are posted together
UNSCREENED = "(Left out, since the run was cancelled before its middleware could see this.)"


async def drive(run: ActiveRun, open_effects: OpenEffects = open_live) -> Outcome[Any]:
    """Until the run ends or parks. Cancelling this cancels the run."""
    return await _Driver(run, open_effects).drive()


async def end(run: ActiveRun, outcome: NotDone) -> Outcome[Any]:
    """Take no step, and stop the run with this outcome if it has work."""
    return await _Driver(run, None, outcome).drive()


async def cancel(tree: TreeContext, run: str, by: str = "") -> None:
    """Tell the run's driver to stop it, or do so here if it has none."""
    await tree.store.post({run: e.CancelRequested(by)})
    with suppress(RunBusy):
        await _Driver(ActiveRun(await Journal.claim(tree, run), None), None).drive()


class _Driver:
    def __init__(
        self, run: ActiveRun, open_effects: OpenEffects | None, ending: NotDone | None = None
    ) -> None:
        """With neither effects nor an ending, it can only cancel the run."""
        self.run, self.journal, self.state, self.supervisor = run, run.journal, run.state, run.supervisor
        self._open_effects, self._ending = open_effects, ending
        self._only_cancels = open_effects is None and ending is None
        self._effects: Effects | None = None
        self._setup: Setup | None = None  # of the effects, as last compared with the journal's
        self._edits: defaultdict[str, list[Decision]] = defaultdict(list)  # tried in place, by request
        self._posted: dict[str, e.Decided] = {}  # by request: made in place, and so screened already

    async def drive(self) -> Outcome[Any]:
        """The loop has a task of its own, so that a cancel tears no write."""
        loop = asyncio.create_task(self._hold())
        try:
            return await asyncio.shield(loop)
        except asyncio.CancelledError:
            self.supervisor.abort()
            with suppress(Suspended, TreadleError):
                await loop
            raise

    async def _hold(self) -> Outcome[Any]:
        """Work until the run has stopped and no mail is left, since nobody else would read it."""
        journal, state, supervisor, tracing = self.journal, self.state, self.supervisor, self.run.tracing
        async with AsyncExitStack() as stack:
            stack.push_async_callback(journal.release)
            stack.enter_context(self.run.tree.store.watch(state.run, supervisor.on_mail))
            needs_work = is_unfinished if self._only_cancels else has_work
            while True:
                if needs_work(state, journal.unread):
                    await self.run.begin_work()
                    outcome = None
                    with tracing.work(journal.unread, journal.record) if tracing else nullcontext():
                        try:
                            outcome = await self._work(stack)
                        finally:
                            await self.run.end_work(outcome)
                        await self._stop(outcome)
                else:
                    await journal.take_mail(self._screen)
                await journal.commit(sync=True, release=True)
                if state.outcome is not None and (
                    not journal.held or supervisor.aborted or self._only_cancels
                ):
                    return state.outcome

    async def _work(self, stack: AsyncExitStack) -> Outcome[Any]:
        journal, state, supervisor = self.journal, self.state, self.supervisor
        await subagents.learn_of_old_ones(self.run)
        while True:
            if self._effects is None and not supervisor.told_to_stop and (ending := await self._open(stack)):
                await journal.take_mail(self._screen)
                return ending
            if (effects := self._effects) is not None:
                if effects.needs_instructions() and (
                    ending := await supervisor.interruptibly(effects.write_instructions())
                ):
                    await journal.take_mail(self._screen)
                    return ending
                self._configure(effects.setup())
            supervisor.woken.clear()
            await journal.take_mail(self._screen)
            if supervisor.aborted and not (state.cancelling or self.run.must_leave()):
                journal.record(e.CancelRequested())
            if not state.stopping and await self._held_back():
                continue
            step = decide(state, effects.before_turn) if effects else decide(state)
            if isinstance(step, steps.Stop):
                return step.outcome
            if isinstance(step, steps.Abandon):
                await self._abandon(step.results)
                continue
            assert effects is not None  # without them the run is stopping, which takes no other step
            if (parked := await self._perform(step, effects)) is not None:
                return parked
            self.run.report_usage()

    async def _held_back(self) -> bool:
        """Whether something other than the journal kept the run from its next step."""
        if self.run.must_leave():
            await self._leave()
        elif self.run.retry_at is not None:
            await self._sleep(self.run.retry_at)
            self.run.retry_at = None
        elif self._effects is None:  # it is here only to cancel, or a cancel cut the opening short
            self.journal.record(e.CancelRequested())
        else:
            return False
        return True

    async def _open(self, stack: AsyncExitStack) -> NotDone | None:
        """Open the effects, or defer the run, or return why it cannot go on."""
        run, source = self.run, outages.tools_of(self.run)
        if self.state.start.own_workspace and run.agent and not self.journal.stored:
            # Its journal is first stored before setup, and must then hold all that a resume needs.
            self._record_origin()
            await self.journal.take_mail(self._screen)
        if self._open_effects is None or self.state.stopping:
            return self._ending
        if run.must_leave() or run.retry_at is not None or await outages.is_known(run, source):
            return None
        try:
            self._effects = await self.supervisor.interruptibly(
                stack.enter_async_context(self._open_effects(run))
            )
        except ToolSourceError as error:
            waits = await outages.wait_out(run, source, "unavailable", str(error))
            return None if waits else Failed("tool_source", str(error))
        except WorkspaceError as error:
            return Failed("workspace", str(error))
        if self._effects is not None:
            await outages.is_over(run, source)
        return None

    def _configure(self, setup: Setup) -> None:
        if setup is not self._setup:
            self._setup = setup
            if (scrubbed := self.run.tree.scrub(setup)) != self.state.setup:
                self._record_setup(scrubbed)

    def _record_setup(self, setup: Setup) -> None:
        is_first = self.state.conversation.briefing is None
        self.journal.record(e.Configured(setup, budget.briefing(setup.limits) if is_first else None))

    def _record_origin(self) -> None:
        """Its tools have not started. Another process must still be able to find its agent."""
        if (agent := self.run.agent) and agent.origin and self.state.setup.origin is None:
            self._record_setup(
                Setup(limits=agent.limits, origin=agent.origin, screened=agent.screens_messages)
            )

    async def _screen(self, mail: e.Event) -> e.Event:
        """A message meets the middleware where it enters. Whoever posts these may have no agent at hand."""
        if isinstance(mail, e.EventReceived):
            text = await self._screened(mail.text)
            return replace(mail, text=text) if isinstance(text, str) else text
        if isinstance(mail, e.Decided) and (decision := mail.decision) is not None:
            if self._posted.pop(mail.request, None) == mail:
                return mail
            for name in ("text", "answer"):
                if given := getattr(decision, name):
                    text = await self._screened(given, is_message=decision.verb == "answer")
                    if not isinstance(text, str):
                        return text
                    decision = replace(decision, **{name: text})
            return replace(mail, decision=decision)
        return mail

    async def _screened(self, text: str, *, is_message: bool = True) -> str | e.Vetoed:
        if self.run.agent is None and self.state.setup.screened:
            return UNSCREENED
        return await self.run.middleware.person_text(text, is_message=is_message)

    async def _perform(self, step: steps.Work, effects: Effects) -> Waiting | None:
        journal, supervisor = self.journal, self.supervisor
        match step:
            case steps.Append(event):
                journal.record(event)
            case steps.Gate(calls):
                for call in calls:
                    if (ruling := await supervisor.interruptibly(self._gate(call, effects))) is not None:
                        journal.record(ruling)
            case steps.GateEdit(call):
                if (ruling := await supervisor.interruptibly(self._gate(call, effects))) is not None:
                    if isinstance(ruling, e.CallFinished):  # it is for the person to hear, not the model
                        ruling = e.Gated(call.id, "deny", text_of(ruling.content), cause="invalid")
                    journal.record(replace(ruling, edit=call))
            case steps.Execute(calls):
                if not self._found_repeats(calls):
                    await self._start(calls, effects)
                    await supervisor.join()
            case steps.Join():
                await journal.commit()
                await supervisor.join()
            case steps.AskModel() | steps.Compact() | steps.SumUp():
                await journal.commit()
                if not journal.mail:
                    await self._ask_model(step, effects)
            case steps.Check(text, is_edit):
                await journal.commit()
                if not journal.mail and (checked := await supervisor.interruptibly(effects.check(text))):
                    journal.record(replace(checked, edit=text if is_edit else None))
            case steps.Wait(outcome):
                if not (
                    await self._ask_person(outcome.requests) or await self._sleep_if_short(outcome.until)
                ):
                    return outcome
            case _:
                assert_never(step)
        return None

    async def _abandon(self, results: list[e.CallFinished]) -> None:
        await self._close_descendants()
        for result in results:
            self.journal.record(result)

    async def _gate(self, call: Call, effects: Effects) -> e.Gated | e.CallFinished:
        ruling = await effects.gate(call)
        if isinstance(ruling, e.Gated) and (earlier := repeats.repeated(self.run, call)):
            return replace(ruling, repeats=earlier)
        return ruling

    def _found_repeats(self, calls: list[Call]) -> bool:
        """The same call may have been lost since these were gated, earlier in the batch or by a sibling."""
        length = self.state.seq
        for slot in (self.state.batch[call.id] for call in calls):
            unchecked = slot.phase == "new" and not (slot.repeats or slot.repeatable)
            if unchecked and slot.ruling and (earlier := repeats.repeated(self.run, slot.call)):
                self.journal.record(replace(slot.ruling, repeats=earlier))
        return self.state.seq > length

    async def _start(self, calls: list[Call], effects: Effects) -> None:
        """A call is on disk as started before its tool runs (rule 9)."""
        for call in calls:
            self.journal.record(e.CallStarted(call.id))
        await self.journal.commit(sync=True)
        for call in calls:
            self.supervisor.start(partial(perform_call, self.run, effects, call, drive))

    async def _ask_model(self, step: turns.ModelStep, effects: Effects) -> None:
        answered = await self.supervisor.interruptibly(self._request(step, effects), self.run.time_left())
        if not answered and not self.supervisor.told_to_stop:
            self.journal.record(e.ModelFailed("time", "The time limit came before the reply."))

    async def _request(self, step: turns.ModelStep, effects: Effects) -> bool:
        """Its cost is its ancestors' before its place in their budgets is given up."""
        state, source = self.state, outages.model_of(self.run)
        async with self.run.reserved(
            effects.priced, tokens.estimate(state), state.setup.settings
        ) as reservation:
            if reservation.spent:
                self.journal.record(e.Capped(reservation.spent))
                return True
            if await outages.is_known(self.run, source):  # last, so that a turn to probe is always used
                return True
            event = await turns.ask(step, self.journal, effects)
            if isinstance(event, e.ModelFailed) and await outages.wait_out(
                self.run, source, event.fault, event.message
            ):
                return True
            self.journal.record(event)
            reservation.used = e.usage_in(event)
            self.run.report_usage()
        if reservation.used is not None and reservation.used.tokens:
            await outages.is_over(self.run, source)
        return True

    async def _sleep_if_short(self, until: float | None) -> bool:
        """A service parks for any sleep, since it will wake the run."""
        tree = self.run.tree
        if until is None or tree.breaker is not None or until - tree.clock() > SHORT_SLEEP:
            return False
        await self._sleep(until, ends_at_mail=True)
        return True

    async def _sleep(self, until: float, *, ends_at_mail: bool = False) -> None:
        await self.journal.commit(sync=True)
        if not (ends_at_mail and self.journal.mail):
            sleep = asyncio.sleep(until - self.run.tree.clock())
            await self.supervisor.interruptibly(sleep, ends_at_mail=ends_at_mail)
        self.journal.record(e.Woken())
        if self.run.parent is not None:
            self.run.parent.discount_wait()

    async def _ask_person(self, requests: tuple[Request, ...]) -> bool:
        """Ask whoever is there. False if that leaves everything as it was."""
        journal, tree = self.journal, self.run.tree
        if tree.ask is None:
            return False
        await journal.commit(sync=True)
        own = [each for each in requests if each.run == self.state.run]
        if own and not journal.mail:
            decided = await self._gather_decisions(tree.ask, own)
            self.run.discount_wait()
            await asyncio.gather(*map(self._post, [await self._screen(each) for each in decided]))
            await journal.commit(fetch=True)
            expired = (each for each in own if each.expires is not None and each.expires <= tree.clock())
            if not journal.mail and (request := next(expired, None)):
                journal.record(e.Decided(request.id))
                return True
        return bool(journal.mail) or self.supervisor.aborted

    async def _gather_decisions(self, ask: Ask, requests: list[Request]) -> list[e.Decided]:
        """Up to one that is slow or may bear on the rest, since each commit writes all the open requests."""
        tree, decided, began = self.run.tree, list[e.Decided](), time.monotonic()

        async def in_turn(request: Request) -> Decision | None:
            async with tree.asking:
                return await decisions.ask_until_it_fits(ask, request, self._edits[request.id])

        for request in requests:
            seconds = None if request.expires is None else request.expires - tree.clock()
            if self.journal.mail or self.supervisor.aborted or (seconds is not None and seconds <= 0):
                break
            if decision := await self.supervisor.interruptibly(in_turn(request), seconds, ends_at_mail=True):
                decided.append(tree.scrub(e.Decided(request.id, decision, made=tree.clock())))
                is_plain = not (decision.always or decision.rules or decision.is_edit)
                if not (is_plain and request.kind == "approval" and time.monotonic() - began < GATHER_TIME):
                    break
        return decided

    async def _post(self, screened: e.Event) -> None:
        """A decision goes through the store, which settles a race with anyone else who decides."""
        if not isinstance(screened, e.Decided):
            self.journal.add_mail(screened)
            return
        self._posted[screened.request] = screened = self.run.tree.scrub(screened)
        with suppress(AlreadyDecided, Expired):
            await self.run.tree.store.post({self.state.run: screened})

    async def _stop(self, outcome: Outcome[Any]) -> None:
        state = self.state
        if self._effects is None and not self._ending:
            self._record_origin()
        if isinstance(outcome, (Cancelled, Done)) and (state.batch or state.charged):
            await self._close_descendants()
        self.journal.record(stopped(state, outcome))
        self.run.report_usage()

    async def _close_descendants(self) -> None:
        """Cancel the parked and the crashed, which nothing will now resume, and count what they had used."""
        state, store = self.state, self.run.tree.store
        for each in reversed(await store.descendants(state.run)):
            if is_unfinished(each):
                await cancel(self.run.tree, each.run, "its parent")
                each = await store.summary(each.run)
            if each.parent == state.run and state.charged.get(each.run) != each.usage:
                self.journal.record(e.Charged(each.run, each.usage))
            child = state.subagents.children.get(each.run)
            if child is not None and each.outcome is not None and child.outcome != each.outcome.name:
                subagents.report_return(self.run, fold(await store.events(each.run)))

    async def _leave(self) -> None:
        """Let running calls finish, unless told to hurry, and leave the rest to the next driver.

        Returns only if a cancel comes meanwhile, which is this driver's to obey.
        """
        supervisor = self.supervisor
        while len(supervisor.calls) > (self.state.idle is not None) and not supervisor.told_to_stop:
            supervisor.woken.clear()
            await self.journal.commit()
            await supervisor.interruptibly(supervisor.woken.wait())
        if self.run.parent is None and self.state.start.agent in self.run.tree.shared.paused:
            self.journal.record(e.Noted(e.PAUSED, "Its agent was paused, so the run took no further step."))
        await self.journal.commit(sync=True)
        if not self.journal.has_cancel():
            raise Suspended(self.state.run)
