"""The page behind a signed link. It needs no session, and opening it decides nothing."""

from starlette.responses import Response

from treadle.core.closure import not_recorded
from treadle.core.errors import ConfigError, NotFound, TreadleError
from treadle.core.outcomes import Decision, Request
from treadle.server.console.page_context import PageContext
from treadle.server.web import download, status_of
from treadle.service import link_holders
from treadle.service.delivery import formatting, links
from treadle.service.operations import Operations


async def show(ctx: PageContext) -> Response:
    return await _page(ctx, *await link_holders.admit(ctx.service, ctx.path("link")))


async def decide(ctx: PageContext) -> Response:
    """Nothing that reaches past this request is offered: no "always", and no escalation."""
    operations, request = await link_holders.admit(ctx.service, ctx.path("link"))
    verb = next((each for each in formatting.BUTTONS[request.kind] if each == ctx.text("verb")), None)
    if verb is None:
        raise ConfigError("Choose a decision with one of the buttons.")
    try:
        await operations.decide(request.id, Decision(verb, ctx.decision_text(verb)))
    except TreadleError as error:
        is_open = await operations.still_open([request])
        problem = ctx.service.tree.scrub(str(error)) if is_open else not_recorded(verb)
        return await _page(ctx, operations, request, problem, status_of(error)[0])
    return ctx.redirect(links.PATH, ctx.path("link"))


async def attachment(ctx: PageContext) -> Response:
    operations, request = await link_holders.admit(ctx.service, ctx.path("link"))
    wanted = ctx.path("sha256"), ctx.path("name")
    listed = any((each.sha256, each.name) == wanted for each in request.attachments)
    if not listed or not await operations.still_open([request]):
        raise NotFound("This link gives only the files of its own request, while that is open.")
    return download(await operations.attachment(request.run, *wanted), ctx.path("name"))


async def _page(
    ctx: PageContext, operations: Operations, request: Request, problem: str = "", status: int = 200
) -> Response:
    response = await ctx.page(
        "link.html",
        status=status,
        request=request,
        title=formatting.asks(formatting.all_fields(request)),
        address=ctx.url(links.PATH, ctx.path("link")),
        closure=await operations.closure(request.id),
        history=(await operations.histories([request.id]))[0],
        name=operations.caller.name,
        problem=problem,
    )
    response.headers["x-robots-tag"] = "noindex"
    return response
