"""One request to the console by someone who is signed in, and the ways to answer it."""

import asyncio
import os
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import quote, urlencode

from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from treadle.core.calls import derive_id
from treadle.core.errors import ConfigError
from treadle.core.outcomes import Verb
from treadle.server.console import auth
from treadle.server.console.render import asset, render
from treadle.service.access import Caller
from treadle.service.context import ServiceContext
from treadle.service.operations import Operations

NOBODY = Caller("", scopes=())
_MOST_COUNTED = 100  # open requests, for the badge

# A redirect names one of these, so that no link can put words of its own on a page.
_NOTICES = {
    "approve": "Approved.",
    "deny": "Denied.",
    "answer": "Answer sent.",
    "reject": "Rejected.",
    "retry": "Sent back to the agent.",
    "escalate": "Escalated.",
    "edit": "Approved with your changes. If they do not pass, the request comes back.",
    "approve_selected": "Approved all that you selected.",
    "deny_selected": "Denied all that you selected.",
    "recorded": "Recorded. This service does not have that agent, so go on with `treadle resume`.",
    "send": "Message sent. The agent hears it at its next turn.",
    "fork": "Forked. The original is untouched.",
    "held": "Recorded. The agent is paused, so its run goes on once it is unpaused.",
    "pause": "Paused. Live runs wait at their next step.",
    "unpause": "Unpaused.",
    "resume": "Resumed.",
    "resume_none": "No failed run could be resumed.",
    "reload": "The agent files were read again.",
    "reload_part": "The agent files were read again, and some are broken.",
    "redeliver": "The delivery will be tried again.",
    "dismiss": "Dismissed. Its run may now be pruned. Until then, you can retry it from the run's page.",
}


@dataclass
class PageContext:
    request: Request
    service: ServiceContext
    caller: Caller = NOBODY
    form: dict[str, str] = field(default_factory=dict)
    waiting: int = 0  # open requests

    @property
    def operations(self) -> Operations:
        return Operations(self.service, self.caller)

    @property
    def sees_inbox(self) -> bool:
        return self.caller.may("read") or self.caller.may("decide")

    @property
    def form_key(self) -> str:
        return auth.form_key(self.request)

    @property
    def notice(self) -> str | None:
        return _NOTICES.get(self.query("did"))

    @property
    def here(self) -> str:
        """This page, as `url` and `back` take it."""
        path = quote(self.request.scope["path"]).removeprefix(auth.base_of(self.request) + "/")
        query = [each for each in self.request.query_params.items() if each[0] not in ("did", "token")]
        return path.lstrip("/") + f"?{urlencode(query)}" * bool(query)

    def url(self, *path: object, **query: object) -> str:
        given = urlencode({name: value for name, value in query.items() if value})
        steps = "/".join(quote(str(step), safe="") for step in path)
        return f"{auth.base_of(self.request)}/{steps}" + f"?{given}" * bool(given)

    def static(self, name: str) -> str:
        return self.url("static", name, v=_version(name))

    def once(self) -> str:
        """An idempotency key, so that a form that is sent twice acts once."""
        return os.urandom(12).hex()

    def path(self, name: str) -> str:
        return str(self.request.path_params[name])

    def query(self, name: str) -> str:
        return self.request.query_params.get(name, "").strip()[:1000]

    def number(self, name: str, default: int = 1) -> int:
        text = self.form.get(name, "").strip() or self.query(name)
        if text and not (text.isdecimal() and len(text) < 10 and int(text) > 0):
            raise ConfigError(f"The {name} must be a whole number from 1, not {text[:40]!r}.")
        return int(text or default)

    def text(self, name: str, needed: str = "") -> str:
        """A field of the form. With `needed`, a blank one is an error in those words."""
        text = self.form.get(name, "").replace("\r\n", "\n").strip()
        if needed and not text:
            raise ConfigError(needed)
        return text

    def decision_text(self, verb: Verb) -> str:
        return self.text("text", "Write an answer, or decline the question." if verb == "answer" else "")

    async def version(self, *facts: object) -> str:
        """Of a page that shows these facts. It changes when they do."""
        if self.sees_inbox:
            self.waiting = len(await self.operations.inbox(_MOST_COUNTED))
        return f'"{derive_id(self.waiting, *facts)}"'

    def has(self, version: str) -> bool:
        return self.request.headers.get("if-none-match") == version

    async def page(self, template: str, *, version: str = "", status: int = 200, **values: Any) -> Response:
        """With a `version`, the page keeps itself fresh."""
        if self.has(version):
            return Response(status_code=304)
        if not version and status == 200:
            await self.version()
        values |= {"ctx": self, "version": version}
        return HTMLResponse(await asyncio.to_thread(render, template, values), status)

    def redirect(self, *path: object, fragment: str = "", **query: object) -> Response:
        return RedirectResponse(self.url(*path, **query) + f"#{fragment}" * bool(fragment), 303)

    def back(self, did: str = "", to: str | None = None) -> Response:
        """To the page that the form was on, which cannot be outside the console."""
        page = (self.form.get("back", "") if to is None else to)[:2000].lstrip("/\\")
        notice = f"{'&' if '?' in page else '?'}did={did}" * bool(did)
        return RedirectResponse(f"{self.url()}{page}{notice}", 303)


@cache
def _version(name: str) -> str:
    return derive_id(asset(name), length=8)
