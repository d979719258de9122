"""What the holder of a signed link may do: see one request, and decide it."""

from treadle.core.errors import Expired, NotFound
from treadle.core.outcomes import Request
from treadle.service.access import Caller
from treadle.service.context import ServiceContext
from treadle.service.delivery import links, targets
from treadle.service.operations import Operations
from treadle.stores.service import link_keys
from treadle.util import clock

_INVALID = "This link is not valid. Check that all of it was copied. Its run may also have been deleted."


async def admit(service: ServiceContext, token: str) -> tuple[Operations, Request]:
    """The operations are for this request alone. Raises `NotFound` or `Expired`."""
    link, store = links.parse(token), service.store
    try:
        request = await store.request(link.request if link else "")
    except NotFound:
        raise NotFound(_INVALID) from None
    keys = await service.database.read(link_keys.known)
    if link is None or not any(link.is_signed(key, request) for key in keys):
        raise NotFound(_INVALID)
    root = await store.summary((await store.summary(request.run)).root)
    agent = service.registry.specs.get(root.agent)
    notify = agent.service.notify if agent else ()
    target = next((each for each in notify if targets.identity(each) == link.target), None)
    if target is None or (options := target.link_options) is None:
        raise Expired("This link was withdrawn: its agent no longer sends links there. Use the console.")
    if link.expires <= clock.now():
        raise Expired("This link has expired, so it decides nothing. The console shows how the run stands.")
    name = options.name or f"link to {targets.label(target)}"
    return Operations(service, Caller(name, ("decide",), (root.agent,), has_token=False)), request
