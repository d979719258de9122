"""What an agent asks of the service: when to run, how often, and where its answers go.

These are declarations. Checking them starts nothing, and only the service acts on them.
"""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, TypeVar
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import asdict

from treadle.config.fields import record
from treadle.core.credentials import secrets_of
from treadle.core.durations import seconds
from treadle.core.errors import ConfigError
from treadle.tools.control import EVENT_NAME
from treadle.util.text import listed, suggest

R = TypeVar("R", bound=Struct)

PLACES = ("run", "agent", "date", "id")  # what a delivered file's path may hold in braces
NAME = r"\w[\w .@-]{0,63}"  # of a token, or of anyone else who decides
_LARGEST_BODY = 25 * 2**20  # bytes; GitHub sends no more
_YEAR = 366 * 86400


class Cron(Struct, frozen=True):
    cron: str
    timezone: str = "UTC"
    prompt: str = "Do your scheduled work."
    missed: Literal["run", "skip"] = "run"  # once, for all the slots that passed while no service was up

    def __post_init__(self) -> None:
        from zoneinfo import ZoneInfo, available_timezones

        from croniter import croniter

        try:
            ZoneInfo(self.timezone)
        except (KeyError, ValueError, OSError):
            hint = suggest(self.timezone, available_timezones()) or " Write it like Europe/Berlin."
            raise ConfigError(f"triggers: there is no time zone {self.timezone!r}.{hint}") from None
        try:
            if len(self.cron.split()) > 6 or re.search(r"(^|[\s,])[RH](\(|/|\s|$)", self.cron, re.I):
                raise ValueError("a year, or a random field, on which two workers would not agree")
            croniter(self.cron, second_at_beginning=True).get_next()
        except (ValueError, KeyError):
            raise ConfigError(
                f"triggers: {self.cron!r} is not a cron schedule that ever comes. "
                "Write minute, hour, day, month and weekday, as in '0 7 * * MON-FRI'."
            ) from None


class Hook(Struct, frozen=True):
    webhook: str
    secret: str
    scheme: Literal["standard", "github", "slack"] = "standard"
    filter: dict[str, Any] = {}
    prompt: str = ""
    max_body: int | str = "1MB"

    @property
    def source(self) -> str:
        """As a prompt and the guard name it."""
        return f"webhook {self.webhook}"

    @property
    def largest_body(self) -> int:
        """In bytes."""
        size = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(?:([km])i?)?b?", str(self.max_body).lower())
        amount = int(float(size[1]) * {None: 1, "k": 2**10, "m": 2**20}[size[2]]) if size else 0
        if not 0 < amount <= _LARGEST_BODY:
            raise ConfigError(f"triggers: max_body is a size like 500KB, up to 25MB, not {self.max_body!r}.")
        return amount

    def __post_init__(self) -> None:
        _ = self.largest_body
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", self.webhook):
            raise ConfigError(
                "triggers: a webhook's name is the NAME in /hooks/NAME: letters, digits, '.', '_' or '-'."
            )
        _check_secret(self.secret, f"triggers: the secret of webhook '{self.webhook}'")
        _check_filter(self.filter)


class OnEvent(Struct, frozen=True):
    event: str
    filter: dict[str, Any] = {}
    prompt: str = ""

    def __post_init__(self) -> None:
        if not re.fullmatch(EVENT_NAME, self.event):
            raise ConfigError(f"triggers: an event has a name like build.failed, not {self.event!r}.")
        _check_filter(self.filter)

    @property
    def source(self) -> str:
        return f"event {self.event}"


class Rate(Struct, frozen=True):
    runs: int | None = None  # in any period of `per` seconds; more are refused
    per: float = 3600.0
    concurrent: int | None = None  # more wait their turn
    queued: int = 10_000  # runs that are working or waiting their turn; more are refused
    daily_cost: float | None = None  # US dollars in one day, by UTC


class LinkOptions(Struct, frozen=True):
    name: str = ""  # under which a decision through the link is recorded
    expires: float | str = "3d"

    @property
    def lifetime(self) -> float:
        return seconds(self.expires)

    def __post_init__(self) -> None:
        if not 0 < self.lifetime <= _YEAR:
            raise ConfigError("link: expires must be above zero, and at most a year.")
        if self.name:
            _check_name(self.name, "link")


class _Target(Struct, frozen=True, kw_only=True):
    attempts: int = 10
    link: bool | dict[str, Any] = False  # each request comes with a link that settles it
    draft: bool | None = None  # and with all that it is about

    @property
    def link_options(self) -> LinkOptions | None:
        if self.link is False:
            return None
        return LinkOptions() if self.link is True else record(LinkOptions, self.link, "link")

    @property
    def gets_drafts(self) -> bool:
        return bool(self.draft)


class ToWebhook(_Target, frozen=True):
    webhook: str
    secret: str | None = None

    def __post_init__(self) -> None:
        try:
            address = urlsplit(self.webhook)
            valid = address.scheme in ("http", "https") and address.hostname and address.port != 0
        except ValueError:
            valid = False
        if not valid:  # not quoted, because such an address often holds a key
            raise ConfigError("A webhook to send to is an http:// or https:// address.")
        if self.secret is not None:
            _check_secret(self.secret, "The secret of a webhook to send to")


class ToFile(_Target, frozen=True):
    file: str

    def __post_init__(self) -> None:
        for name in re.findall(r"\{(\w*)\}", os.path.basename(self.file)):
            if name not in PLACES:
                raise ConfigError(
                    f"A file's path may hold {{{'}, {'.join(PLACES)}}}, but not {{{name}}}."
                    + suggest(name, PLACES)
                )


class ToCommand(_Target, frozen=True):
    command: str


class ToApprise(_Target, frozen=True):
    apprise: str


class ToSlack(_Target, frozen=True):
    slack: str  # a channel's name or id
    token: str
    secret: str | None = None
    approvers: dict[str, str] = {}  # names, by Slack's id for the person

    @property
    def gets_drafts(self) -> bool:
        return bool(self.approvers) if self.draft is None else self.draft

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[!-~]+", self.token.strip()):
            raise ConfigError("slack: the token is the app's bot token, which starts with xoxb-.")
        if self.link is not False:
            raise ConfigError("slack: anyone in the channel could use a link. List approvers instead.")
        if self.approvers and self.draft is False:
            raise ConfigError("slack: approvers must see what they decide. Remove them, or draft: false.")
        if self.approvers or self.secret is not None:
            _check_secret(self.secret or "", "slack: the app's signing secret ('secret')")
        _check_slack_users(self.approvers, "approvers")
        for name in self.approvers.values():
            _check_name(name, "slack: approvers")


class OnSlack(ToSlack, frozen=True):
    """A trigger, and the target for what its runs have to say. `slack` is a channel's id, or "*"."""

    users: tuple[str, ...] | str = ()  # who may talk to the agent; "*" is anyone

    source: ClassVar[str] = "slack"  # as the guard names the words of those who are not listed by id

    def lets_in(self, user: str) -> bool:
        return not {user, "*"}.isdisjoint(listed(self.users))

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_secret(self.secret or "", "triggers: the Slack app's signing secret ('secret')")
        if not re.fullmatch(r"\*|[CDG][A-Z0-9]+", self.slack):
            raise ConfigError(
                "triggers: Slack's events name a channel by its id, so write that, as in C0123ABCD "
                '(it is at the end of the channel\'s link), or "*" for wherever the app is.'
            )
        if not self.users:
            raise ConfigError('triggers: say who may talk to the agent: users: [U0123ABCD], or users: "*".')
        _check_slack_users([user for user in listed(self.users) if user != "*"], "users")


Target = ToWebhook | ToFile | ToCommand | ToApprise | ToSlack
Trigger = Cron | Hook | OnEvent | OnSlack


class NextRun(Struct, frozen=True):
    """How soon and how late an agent may ask to run again, in seconds, and how many times in a row."""

    min: float = 300.0
    max: float = 7 * 86400.0
    times: int = 100


class ServiceSettings(Struct, frozen=True):
    triggers: tuple[Trigger, ...] = ()
    rate: Rate = Rate()
    deliver: tuple[Target, ...] = ()
    notify: tuple[Target, ...] = ()
    next_run: NextRun | None = None

    @property
    def slack(self) -> list[ToSlack]:
        return [each for each in (*self.notify, *self.deliver, *self.triggers) if isinstance(each, ToSlack)]

    @property
    def deciders(self) -> list[str]:
        """The names of those who decide with no token: in Slack, or through a link."""
        linked = [options.name for each in self.notify if (options := each.link_options) and options.name]
        return [*(name for each in self.slack for name in each.approvers.values()), *linked]

    def slack_trigger(self, channel: str) -> OnSlack | None:
        """The one that names the channel, or else the one for any."""
        found = {each.slack: each for each in reversed(self.triggers) if isinstance(each, OnSlack)}
        return found.get(channel) or found.get("*")

    @property
    def secrets(self) -> list[str]:
        found: list[str | None] = []
        for each in (*self.triggers, *self.deliver, *self.notify):
            found += [getattr(each, name, None) for name in ("secret", "apprise", "token")]
            if isinstance(each, Hook | OnEvent):
                found += secrets_of("filter", json.dumps(each.filter, default=str))
            elif isinstance(each, ToCommand):
                found += secrets_of("command", each.command)
            elif isinstance(each, ToWebhook):
                found += secrets_of("webhook", each.webhook)
        return [secret for secret in found if secret]


def service_settings(given: Mapping[str, Any]) -> ServiceSettings:
    """From the fields of an `Agent`."""
    return ServiceSettings(
        triggers(given["triggers"]),
        rate(given["rate"]),
        targets(given["deliver"], "deliver"),
        targets(given["notify"], "notify"),
        next_run(given["next_run"]),
    )


def triggers(value: object) -> tuple[Trigger, ...]:
    kinds: dict[str, type[Trigger]] = {"cron": Cron, "webhook": Hook, "event": OnEvent, "slack": OnSlack}
    found = tuple(_one_of(kinds, each, "triggers") for each in listed(value))
    names = Counter(each.webhook for each in found if isinstance(each, Hook))
    if twice := [name for name, count in names.items() if count > 1]:
        raise ConfigError(f"triggers: two webhooks are named '{twice[0]}'. Rename one.")
    return found


def targets(value: object, key: str) -> tuple[Target, ...]:
    kinds: dict[str, type[Target]] = {
        "webhook": ToWebhook,
        "file": ToFile,
        "command": ToCommand,
        "apprise": ToApprise,
        "slack": ToSlack,
    }
    found = tuple(_above_zero(_one_of(kinds, each, key), key) for each in listed(value))
    for each in found:
        if (each.link_options or each.gets_drafts) and key == "deliver":
            raise ConfigError("deliver: link, draft and approvers are for requests, so they go under notify.")
    return found


def rate(value: object) -> Rate:
    if value is None:
        return Rate()
    checked = _above_zero(record(Rate, _in_seconds(value, "per"), "rate"), "rate")
    if isinstance(value, Mapping) and "per" in value and checked.runs is None:
        raise ConfigError("rate: 'per' needs 'runs', as in {runs: 20, per: 1h}.")
    return checked


def next_run(value: object) -> NextRun | None:
    if value is None or value is False:
        return None
    given = {} if value is True else _in_seconds(value, "min", "max")
    checked = _above_zero(record(NextRun, given, "next_run"), "next_run")
    if not checked.min <= checked.max <= _YEAR:
        raise ConfigError("next_run: min must not be above max, nor max above a year.")
    return checked


def _one_of(kinds: Mapping[str, type[R]], entry: object, key: str) -> R:
    """The record that an entry's keys name. No message quotes a value, which may be a secret."""
    for kind in kinds.values():
        if isinstance(entry, kind):
            return entry
    given = dict(entry) if isinstance(entry, Mapping) else {}
    named = [name for name in kinds if name in given]
    if len(named) != 1:
        hint = "" if named else next(filter(None, (suggest(str(name), kinds) for name in given)), "")
        raise ConfigError(f"{key}: each entry is a mapping with exactly one of {', '.join(kinds)}.{hint}")
    if isinstance(given[named[0]], os.PathLike):
        given[named[0]] = os.fspath(given[named[0]])
    if given[named[0]] in (None, ""):
        hint = ' A channel\'s name needs quotes: "#approvals".' if named[0] == "slack" else ""
        raise ConfigError(f"{key}: '{named[0]}' is empty.{hint}")
    return record(kinds[named[0]], given, key)


def _in_seconds(value: object, *names: str) -> object:
    if not isinstance(value, Mapping):
        return value
    return {name: seconds(each) if name in names else each for name, each in value.items()}


def _above_zero(checked: R, key: str) -> R:
    for name, amount in asdict(checked).items():
        if type(amount) in (int, float) and not 0 < amount < 2**31:
            bound = "below 2147483648" if 0 < amount < math.inf else "above zero"
            raise ConfigError(f"{key}: {name} must be {bound}, not {amount}.")
    return checked


def _check_secret(secret: str, which: str) -> None:
    if not secret.removeprefix("whsec_").strip():
        raise ConfigError(f"{which} is empty, so anyone could sign with it. Set one.")
    if re.search("[\ud800-\udfff]", secret):
        raise ConfigError(f"{which} is not valid UTF-8. Copy it again.")


def _check_name(name: str, key: str) -> None:
    if not re.fullmatch(NAME, name):
        raise ConfigError(f"{key}: a name is 1 to 64 letters, digits or '.@_-', not {name!r}.")


def _check_slack_users(users: Iterable[str], key: str) -> None:
    for user in users:
        if not re.fullmatch(r"[UW][A-Z0-9_]+", user):
            raise ConfigError(
                f"slack: {key} takes Slack's ids for people, as in U0123ABCD, not {user!r}. "
                "A person's profile has it, under Copy member ID."
            )


def _check_filter(tests: Mapping[str, Any]) -> None:
    for path, wanted in tests.items():
        if not all(isinstance(each, str | int | float | None) for each in listed(wanted)):
            raise ConfigError(
                f"triggers: the filter on '{path}' takes a value or a list of values. "
                "Reach into a payload with dots, as in issue.state: open."
            )
