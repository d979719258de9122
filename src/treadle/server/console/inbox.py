"""The inbox: each request, with what led to it, and the decision on it."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from starlette.responses import Response

from treadle.core import events as e
from treadle.core.closure import Closure, not_recorded
from treadle.core.errors import AlreadyDecided, ConfigError, Expired, TreadleError
from treadle.core.outcomes import VERBS, Decision, Request, Verb
from treadle.core.summary import Summary
from treadle.server.console.edit_form import edit_in
from treadle.server.console.page_context import PageContext
from treadle.server.web import status_of
from treadle.service.request_history import History
from treadle.stores import NewerFormat
from treadle.transcript.projection import CallEntry, Message, Turn, project, text_in

PAGE = 20
_EARLIER = 3  # calls
_READ_AT_ONCE = 200  # requests, while looking for those of one kind


class RequestContext(NamedTuple):
    """What led to a request."""

    task: str
    earlier: list[CallEntry]
    words: str  # the model's, as it made the call
    turn: int
    script: CallEntry | None  # that made the call


class Card(NamedTuple):
    request: Request
    root: Summary
    context: RequestContext | None = None
    history: History = History()
    closure: Closure | None = None
    problem: str = ""  # with the decision that was just sent

    @property
    def place(self) -> int:
        """In its batch, from 1."""
        batch, call = self.history.batch, self.request.call
        return batch.index(call) + 1 if call in batch else 0


async def listing(ctx: PageContext) -> Response:
    if not ctx.sees_inbox and ctx.caller.may("start"):
        return ctx.redirect("agents")
    page, chosen = ctx.number("page"), {name: ctx.query(name) for name in ("agent", "kind")}
    if chosen["kind"] not in ("", *VERBS):
        raise ConfigError(f"There is no such kind of request. Choose from {', '.join(VERBS)}.")
    found = await _open(ctx, chosen["agent"] or None, chosen["kind"], (page - 1) * PAGE)
    stranded = [each for each in await ctx.operations.stranded() if each.ours]
    if ctx.has(version := await ctx.version(stranded, *((each.id, each.edit_error) for each in found))):
        return Response(status_code=304)
    cards = await cards_of(ctx, found[:PAGE], with_context=True)
    served = [*ctx.operations.served("read"), *ctx.operations.served("decide")]
    return await ctx.page(
        "inbox.html",
        version=version,
        cards=cards,
        stranded=stranded,
        chosen=chosen,
        agents=sorted({*served, *(each.root.agent for each in cards), chosen["agent"]} - {""}),
        page=page,
        more=len(found) > PAGE,
    )


async def _open(ctx: PageContext, agent: str | None, kind: str, skip: int) -> list[Request]:
    """A page, and one more. The store cannot tell a request's kind without reading it."""
    if not kind:
        return await ctx.operations.inbox(PAGE + 1, skip, agent)
    found: list[Request] = []
    for offset in count(0, _READ_AT_ONCE):
        some = await ctx.operations.inbox(_READ_AT_ONCE, offset, agent)
        found += [each for each in some if each.kind == kind]
        if len(some) < _READ_AT_ONCE or len(found) > skip + PAGE:
            break
    return found[skip : skip + PAGE + 1]


async def cards_of(ctx: PageContext, requests: Sequence[Request], *, with_context: bool) -> list[Card]:
    """Of open requests. Those of one batch come together, in the order of their calls."""
    by_run: dict[str, list[Request]] = {}
    for request in requests:
        by_run.setdefault(request.run, []).append(request)
    cards = []
    for batch in by_run.values():
        with suppress(NewerFormat):  # of its journal, or of the run at the top of its tree
            first, *rest = sorted(await _cards(ctx, batch), key=lambda card: card.place)
            cards += [await _with_context(ctx, first) if with_context else first, *rest]
    return cards


async def one(ctx: PageContext) -> Response:
    card = await _whole_card(ctx, await ctx.operations.request(ctx.path("request")))
    version = await ctx.version(card.closure, card.request.edit_error, card.root.updated)
    return await ctx.page("request.html", version=version, cards=[card], recorded=0)


async def decide(ctx: PageContext) -> Response:
    ctx.caller.require("decide")
    request, button = await ctx.operations.request(ctx.path("request")), ctx.text("verb")
    verb = _verb("approve" if button in ("always", "rules", "edit") else button)
    try:
        if button == "edit":
            decision = edit_in(request, ctx.form)
        else:
            decision = Decision(
                verb,
                ctx.decision_text(verb),
                always=button == "always",
                rules=request.rules if button == "rules" else (),
                to=ctx.text("to", "Choose the reviewer to escalate to.") if verb == "escalate" else None,
            )
        root = await ctx.operations.decide(request.id, decision)
    except TreadleError as error:
        return await _not_recorded(ctx, [(request, verb, error)], 0)
    return ctx.back(await _delay(ctx, root) or ("edit" if decision.is_edit else verb))


async def decide_selected(ctx: PageContext) -> Response:
    """Each is a decision of its own, so one that comes too late does not hold up the others."""
    ctx.caller.require("decide")
    ids = [name.removeprefix("selected-") for name in ctx.form if name.startswith("selected-")]
    if (button := ctx.text("verb")) not in ("approve", "deny") or not 0 < len(ids) <= PAGE:
        raise ConfigError(f"Select from 1 to {PAGE} requests, and approve or deny them.")
    roots, failed = [], list[tuple[Request, Verb, TreadleError]]()
    for request in [await ctx.operations.request(id) for id in ids]:
        verb = _verb("reject" if (button, request.kind) == ("deny", "review") else button)
        reason = ctx.text(f"text-{request.id}") or ctx.text("text")
        try:
            if request.kind not in ("approval", "review"):
                raise ConfigError("A question or an uncertain call is decided by itself.")
            roots.append(await ctx.operations.decide(request.id, Decision(verb, reason)))
        except TreadleError as error:
            failed.append((request, verb, error))
    if failed:
        return await _not_recorded(ctx, failed, len(roots))
    delays = [await _delay(ctx, root) for root in set(roots)]
    return ctx.back(next(filter(None, delays), f"{button}_selected"))


def _verb(name: str) -> Verb:
    for verb in (verb for verbs in VERBS.values() for verb in verbs if verb == name):
        return verb
    raise ConfigError("Choose a decision with one of the buttons.")


async def _delay(ctx: PageContext, run: str) -> str:
    """The name of the notice, if a decision will not be acted on now."""
    agent = await ctx.operations.agent_of(run)
    if not await ctx.operations.is_served(agent):
        return "recorded"
    return "held" if agent in await ctx.operations.paused() else ""


async def _not_recorded(
    ctx: PageContext, failed: Sequence[tuple[Request, Verb, TreadleError]], recorded: int
) -> Response:
    """The requests again, each with the reason and with what was typed."""
    cards = []
    for request, verb, error in failed:
        card = await _whole_card(ctx, request)
        late = card.closure is not None or isinstance(error, AlreadyDecided | Expired)
        cards.append(
            card._replace(problem=not_recorded(verb) if late else ctx.service.tree.scrub(str(error)))
        )
    return await ctx.page("request.html", status=status_of(failed[0][2])[0], cards=cards, recorded=recorded)


async def _whole_card(ctx: PageContext, request: Request) -> Card:
    card = await _with_context(ctx, *await _cards(ctx, [request]))
    return card._replace(closure=await ctx.operations.closure(request.id))


async def _cards(ctx: PageContext, batch: Sequence[Request]) -> list[Card]:
    root, ids = await ctx.operations.root_of(batch[0].run), [each.id for each in batch]
    histories = await ctx.operations.histories(ids) if ctx.sees_inbox else [History()] * len(batch)
    return [Card(each, root, history=history) for each, history in zip(batch, histories, strict=True)]


async def _with_context(ctx: PageContext, card: Card) -> Card:
    if not ctx.caller.may("read", card.root.agent):
        return card
    journal = await ctx.operations.events(card.request.run)
    return card._replace(context=await asyncio.to_thread(_context, card.request, journal))


def _context(request: Request, journal: Sequence[e.Event]) -> RequestContext:
    asked = (
        n for n, each in enumerate(journal) if isinstance(each, e.Requested) and each.request.id == request.id
    )
    entries = project(journal[: next(asked, len(journal))])
    turns = [each for each in entries if isinstance(each, Turn)]
    task = next((text_in(each.event) for each in reversed(entries) if isinstance(each, Message)), "")
    earlier = [call for turn in turns[-_EARLIER - 1 :] for call in turn.all_calls if call.result]
    said = turns[-1].text if turns and request.call else ""
    calls = turns[-1].calls if turns else []
    script = next((each for each in calls if any(made.call.id == request.call for made in each.inner)), None)
    return RequestContext(task, earlier[-_EARLIER:], said, len(turns), script)
