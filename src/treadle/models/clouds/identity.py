"""What a cloud's library gives for signing requests, kept fresh for all the runs of a process."""

import asyncio
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial
from importlib import import_module

from msgspec import Struct

from treadle.core.errors import ModelError, ModelFault, TreadleError
from treadle.models import errors
from treadle.models.providers import Cloud, Endpoint
from treadle.util.threads import contained, preload

_EARLY = 300  # seconds before they expire, from which credentials are renewed
_LEAST_LIFE = 5  # seconds that credentials must have left to be sent
_PAUSE = 30  # seconds between early renewals, which may fail or bring credentials with no more life
_LONGEST_WAIT = 60.0  # seconds
# The libraries wrap a failure of the network or of the token's server in the same types as a refusal.
_OUTAGE = (
    r"(?i)max retries exceeded|failed to (establish|resolve)|could not connect|timed out"
    r"|connection (aborted|refused|reset|was closed)|(temporarily|service).?unavailable|throttl"
    r"|(read|connect) timeout|internal.?(failure|error)|server_error"
)


class SignInError(ModelError):
    """No request was sent. The message says what to do."""


class Identity(Struct, frozen=True):
    sign: Callable[[str, dict[str, str], bytes], dict[str, str]]  # from a URL, headers and body, more headers
    lasts: Callable[[float], bool]  # whether it is valid for so many more seconds
    secrets: tuple[str, ...]
    place: str = ""  # the region or the project that came with it

    def __repr__(self) -> str:
        return "Identity()"


class _SignIn:
    """Runs that need new credentials wait for one attempt to get them, whichever event loop they are on."""

    def __init__(self, cloud: Cloud, endpoint: Endpoint) -> None:
        self.identity: Identity | None = None
        self._cloud, self._endpoint = cloud, endpoint
        self._lock = threading.Lock()
        self._attempt: Future[Identity] | None = None
        self._began = 0.0
        self._recent: deque[Identity] = deque(maxlen=16)

    def expired(self) -> set[str]:
        """The secrets of earlier credentials that no server takes any more, even with a slow clock."""
        recent = list(self._recent)
        held = {secret for each in recent if each.lasts(-_EARLY) for secret in each.secrets}
        return {secret for each in recent for secret in each.secrets} - held

    async def current(self, *, rejected: Identity | None = None) -> Identity:
        old = self.identity
        if old is None or old is rejected or not old.lasts(_LEAST_LIFE):
            return await self._renewed(old)
        if old.lasts(_EARLY) or time.monotonic() - self._began < _PAUSE:
            return old
        try:
            return await self._renewed(old)
        except ModelError:
            if old.lasts(_LEAST_LIFE):
                return old
            raise

    async def _renewed(self, old: Identity | None) -> Identity:
        module = f"{__package__}.{self._cloud.extra}"
        try:
            await preload(module)
            attempt = self._join(old, partial(import_module(module).sign_in, self._endpoint))
            return await asyncio.wait_for(asyncio.wrap_future(attempt), _LONGEST_WAIT)
        except Exception as error:  # each library has its own types, and lets those of others through
            raise self._explain(error) from None

    def _join(self, old: Identity | None, sign_in: Callable[[], Identity]) -> Future[Identity]:
        with self._lock:
            attempt, now = self._attempt, time.monotonic()
            failed = attempt is None or (attempt.done() and attempt.exception())
            if attempt and not failed and self.identity is not old:  # another run has just renewed them
                return attempt
            if attempt and not attempt.done() and now - self._began < _LONGEST_WAIT:
                return attempt
            self._attempt, self._began = (attempt := Future()), now
        attempt.set_running_or_notify_cancel()  # so that a run that is cancelled does not cancel it
        threading.Thread(
            target=self._run, args=(sign_in, attempt), name="treadle-sign-in", daemon=True
        ).start()
        return attempt

    def _run(self, sign_in: Callable[[], Identity], attempt: Future[Identity]) -> None:
        try:
            self.identity = identity = sign_in()
            self._recent.append(identity)
            attempt.set_result(identity)
        except BaseException as error:
            attempt.set_exception(contained(error))

    def _explain(self, error: Exception) -> SignInError:
        """A new error for each run, since each adds to its message."""
        if isinstance(error, TreadleError):
            return SignInError(str(error), "auth")
        said = str(error) or ("timed out" if isinstance(error, TimeoutError) else type(error).__name__)
        fault: ModelFault = "auth"
        advice = self._cloud.sign_in
        if re.search(_OUTAGE, said) or getattr(error, "retryable", False):
            fault, advice = "unavailable", "Check the network."
        reason = errors.quote(said, 400).rstrip(".")
        return SignInError(f"could not sign in to {self._cloud.name} ({reason}). {advice}", fault)


_shared: dict[Hashable, _SignIn] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.clear)


def shared(cloud: Cloud, endpoint: Endpoint) -> _SignIn:
    """A program that changes the cloud's variables, such as its profile, is signed in anew."""
    variables = frozenset(each for each in os.environ.items() if each[0].startswith(cloud.variables))
    return _shared.setdefault((cloud, endpoint.base, variables), _SignIn(cloud, endpoint))
