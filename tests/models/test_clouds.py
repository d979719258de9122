"""Signing in to the clouds with their own libraries, and what their errors mean."""

import asyncio
import json
import subprocess
import sys
import threading
import time

import pytest
from support.clouds import ROUTES, SECRET_KEY
from support.ports import reserved_port
from support.wire import call, error, raw, say
from support.wire_formats import chunk, frame
from support.wire_views import ask, question

from treadle import Agent, Limits
from treadle.core.errors import ConfigError, ModelError
from treadle.core.secrets import Scrubber, current
from treadle.models import connect
from treadle.models.errors import BadRequest, NotServed, RateLimited
from treadle.models.factory import connect_each

BEDROCK, CLAUDE, GEMINI, ENTRA = ROUTES.values()
START = chunk({"type": "message_start", "message": {"usage": {"input_tokens": 5}}})

pytestmark = pytest.mark.usefixtures("clouds")


@pytest.fixture(params=[BEDROCK, GEMINI, ENTRA], ids=["aws", "google", "azure"])
def model(request):
    return request.param


@pytest.fixture
def closed_port():
    with reserved_port() as port:
        yield port


def token(seen):
    return seen.headers.get("x-amz-security-token") or seen.headers["authorization"].removeprefix("Bearer ")


async def failure(model):
    with pytest.raises(ModelError) as caught:
        await ask(model)
    return caught.value


async def test_concurrent_runs_share_one_sign_in_that_leaves_the_loop_free(wire, clouds, model):
    wire.add(*["55"] * 6)
    answer, reached, release = clouds.answer, threading.Event(), threading.Event()
    clouds.answer = lambda *request: (reached.set(), release.wait(60), answer(*request))[-1]
    runs = [asyncio.create_task(ask(model)) for _ in range(6)]
    elsewhere = asyncio.create_task(asyncio.to_thread(asyncio.run, ask(model)))  # on a loop of its own
    await asyncio.to_thread(reached.wait, 60)
    runs.pop(0).cancel()  # the one that began it
    release.set()
    assert [reply.text for reply in await asyncio.gather(*runs, elsewhere)] == ["55"] * 6
    assert [token(seen) for seen in wire.seen] == clouds.issued * 6


async def test_credentials_are_renewed_before_they_expire(wire, clouds, model, monkeypatch):
    wire.add("1", "2", "3")
    await ask(model)
    monkeypatch.setattr("treadle.models.clouds.identity._PAUSE", 0)
    await ask(model)
    monkeypatch.setattr("treadle.models.clouds.identity._EARLY", clouds.life + 1)
    await ask(model)
    first, second = clouds.issued
    assert [token(seen) for seen in wire.seen] == [first, first, second]


async def test_a_failed_early_renewal_leaves_valid_credentials_in_use(wire, clouds, model, monkeypatch):
    wire.add("1", "2")
    await ask(model)
    monkeypatch.setattr("treadle.models.clouds.identity._PAUSE", 0)
    monkeypatch.setattr("treadle.models.clouds.identity._EARLY", clouds.life + 1)
    clouds.failure = (400, {"error": "invalid_grant"})
    assert (await ask(model)).text == "2"
    assert len(clouds.forms) > 1
    assert token(wire.seen[1]) == clouds.issued[0]


@pytest.mark.parametrize("model", [GEMINI, ENTRA])
async def test_a_token_at_its_end_is_not_sent_again(wire, clouds, model):
    wire.add("1", "2")
    clouds.life = 3
    await ask(model)
    await ask(model)
    assert [token(seen) for seen in wire.seen] == clouds.issued


async def test_runs_whose_credentials_are_rejected_share_one_renewal(wire, clouds, model):
    wire.add(*[lambda seen: error(401) if token(seen) == clouds.issued[0] else "55"] * 8)
    replies = await asyncio.gather(*(ask(model) for _ in range(4)))
    assert [reply.text for reply in replies] == ["55"] * 4
    assert len(clouds.issued) == 2


async def test_a_second_rejection_is_final_and_quotes_no_token(wire, clouds, model):
    wire.add(*[lambda seen: error(403, f"Not for {' or '.join(clouds.issued)}")] * 2)
    caught = await failure(model)
    assert (caught.fault, len(wire.seen)) == ("auth", 2)
    assert "Not for [secret] or [secret]. Check that the" in str(caught)


def test_a_token_that_is_learnt_during_a_run_is_its_secret(wire, clouds, model, tmp_path):
    def look() -> str:
        """Look around."""
        return f"Found {clouds.issued[-1]}."

    wire.add(call("look"), error(401), lambda seen: say(f"It was {token(seen)}, truly."))
    updates = []
    outcome = Agent(model, tools=[look]).run_sync("Look.", store=str(tmp_path / "j.db"), watch=updates.append)
    assert (outcome.output, wire.seen[1].results) == ("It was [secret], truly.", ["Found [secret]."])
    streamed = "".join(getattr(each.event, "text", "") for each in updates)
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("j.db*")).decode(errors="replace")
    assert "truly" in streamed
    assert "truly" in stored
    assert not [each for each in (*clouds.issued, SECRET_KEY) if each in stored + streamed]


async def test_a_service_does_not_gather_expired_tokens(wire, clouds, monkeypatch):
    wire.add("1", "2")
    current.set(scrubber := Scrubber(["another-secret"]))
    await ask(ENTRA)
    later = time.time() + 2 * clouds.life
    monkeypatch.setattr(time, "time", lambda: later)
    await ask(ENTRA)
    assert scrubber.given == {"another-secret", clouds.issued[1]}


@pytest.mark.parametrize(
    ("model", "variable", "advice"),
    [
        (BEDROCK, "AWS_CONTAINER_CREDENTIALS_FULL_URI", r"AWS \(Unable to locate credentials\). Run `aws"),
        (GEMINI, "GOOGLE_APPLICATION_CREDENTIALS", "Run `gcloud auth application-default login`"),
        (ENTRA, "AZURE_CLIENT_SECRET", "Set AZURE_OPENAI_API_KEY, run `az login`"),
        (BEDROCK, "AWS_REGION", "needs a region. Set AWS_REGION"),
    ],
)
async def test_what_is_lacking_is_named(wire, monkeypatch, model, variable, advice):
    monkeypatch.delenv(variable)
    with pytest.raises(ModelError, match=advice) as caught:
        await ask(model)
    assert (caught.value.fault, wire.seen) == ("auth", [])


@pytest.mark.parametrize("model", [GEMINI, ENTRA])
async def test_a_refused_sign_in_is_not_retried(clouds, model):
    clouds.failure = (400, {"error": "invalid_client", "error_description": "The account is disabled"})
    caught = await failure(model)
    assert (caught.fault, len(clouds.forms)) == ("auth", 1)
    assert "The account is disabled" in str(caught)


async def test_an_unreachable_token_server_is_an_outage(wire, clouds, model, closed_port, monkeypatch, once):
    closed = f"127.0.0.1:{closed_port}"
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"http://{closed}/aws")
    monkeypatch.setenv("AZURE_AUTHORITY_HOST", f"https://{closed}")
    account = json.loads(clouds.account.read_text()) | {"token_uri": f"http://{closed}/google"}
    clouds.account.write_text(json.dumps(account))
    wire.add("55")
    assert (await ask([model, "anthropic:test"])).model == "anthropic:test"


async def test_a_sign_in_that_hangs_is_given_up_and_begun_anew(wire, clouds, monkeypatch, once):
    wire.add("55")
    clouds.delay = 5
    monkeypatch.setattr("treadle.models.clouds.identity._LONGEST_WAIT", 0.3)
    assert (await failure(GEMINI)).fault == "unavailable"
    clouds.delay = 0
    monkeypatch.setattr("treadle.models.clouds.identity._LONGEST_WAIT", 60)
    assert (await ask(GEMINI)).text == "55"


async def test_the_region_may_come_from_the_aws_profile(wire, monkeypatch, tmp_path):
    (tmp_path / "config").write_text("[profile work]\nregion = ap-south-1\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.delenv("AWS_REGION")
    wire.add("55")
    await ask(BEDROCK)
    assert "/ap-south-1/bedrock/aws4_request" in wire.seen[0].headers["authorization"]


async def test_the_project_may_come_from_the_credentials(wire, clouds, monkeypatch):
    wire.add("1", "2")
    await ask(GEMINI)
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "named")
    await ask(GEMINI)
    assert [seen.path.split("/")[3] for seen in wire.seen] == ["own-project", "named"]


async def test_credentials_with_no_project_ask_for_one(wire, clouds):
    clouds.account.write_text(clouds.account.read_text().replace("project_id", "other"))
    assert "needs a project. Set GOOGLE_CLOUD_PROJECT" in str(await failure(CLAUDE))
    assert not wire.seen


@pytest.mark.parametrize(
    ("model", "variables", "advice"),
    [
        (CLAUDE, {"GOOGLE_CLOUD_LOCATION": ""}, "needs a region. Set GOOGLE_CLOUD_LOCATION"),
        (GEMINI, {"GOOGLE_CLOUD_LOCATION": "a.example/"}, "GOOGLE_CLOUD_LOCATION is 'a.example/'"),
        (GEMINI, {"GOOGLE_CLOUD_PROJECT": "My Project"}, "GOOGLE_CLOUD_PROJECT is 'My Project'"),
        (GEMINI, {"CLOUDSDK_AUTH_ACCESS_TOKEN": "given"}, "needs a project"),
        (
            BEDROCK,
            {"AWS_REGION": "a.example/", "ANTHROPIC_BEDROCK_BASE_URL": ""},
            "AWS_REGION is 'a.example/'",
        ),
        ("bedrock:amazon.nova-pro-v1:0", {}, "is not Claude"),
    ],
)
def test_a_wrong_setting_is_an_error_at_the_start(monkeypatch, model, variables, advice):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=advice):
        connect([model])


@pytest.mark.parametrize(
    ("model", "library", "extra"),
    [(BEDROCK, "botocore", "aws"), (GEMINI, "google.auth", "google"), (ENTRA, "azure.identity", "azure")],
)
def test_a_missing_extra_comes_with_its_command(monkeypatch, model, library, extra):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ConfigError, match=f"needs Treadle's {extra} extra.*Install it: .*{extra}"):
        connect([model])


@pytest.mark.parametrize(
    ("model", "variable"),
    [
        (BEDROCK, "AWS_BEARER_TOKEN_BEDROCK"),
        (CLAUDE, "CLOUDSDK_AUTH_ACCESS_TOKEN"),
        (ENTRA, "AZURE_OPENAI_AD_TOKEN"),
    ],
)
async def test_a_given_token_is_used_in_place_of_the_library(wire, clouds, monkeypatch, model, variable):
    monkeypatch.setenv(variable, "given-token-0123")
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "named")
    wire.add("55")
    await ask(model)
    assert (wire.seen[0].headers["authorization"], clouds.forms) == ("Bearer given-token-0123", [])


def test_the_name_of_azures_kind_of_credential_is_not_masked_in_its_error(monkeypatch):
    monkeypatch.delenv("AZURE_CLIENT_SECRET")
    outcome = Agent(ENTRA).run_sync("Hi")
    assert (outcome.reason, "EnvironmentCredential" in outcome.detail) == ("auth", True)


def test_no_clouds_library_is_imported_for_another_model(wire):
    wire.add("55")
    code = "import sys, treadle; treadle.Agent('anthropic:test').run_sync('Hi'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "aiohttp" in loaded.split()
    assert not {"botocore", "google.auth", "azure.identity"} & set(loaded.split())


def exception(kind, message):
    return frame(json.dumps({"message": message}).encode(), message_type="exception", exception_type=kind)


def aws(status, kind, message):
    return error(status, message, headers={"x-amzn-ErrorType": f"{kind}:http://internal.example/"})


def google(status, kind, message, **more):
    body = [{"error": {"code": status, "message": message, "status": kind, **more}}]
    return raw(json.dumps(body).encode(), status=status)


@pytest.mark.parametrize(
    ("model", "answer", "fault", "kind"),
    [
        (BEDROCK, aws(429, "ThrottlingException", "Too many requests"), "unavailable", RateLimited),
        (BEDROCK, aws(429, "ThrottlingException", "Too many tokens per day"), "quota", ModelError),
        (BEDROCK, aws(400, "ServiceQuotaExceededException", "Over"), "quota", ModelError),
        (BEDROCK, aws(424, "ModelErrorException", "Failed"), "unavailable", ModelError),
        (BEDROCK, aws(403, "AccessDeniedException", "No access"), "auth", ModelError),
        (
            BEDROCK,
            aws(400, "ValidationException", "Input is too long for requested model."),
            "overflow",
            ModelError,
        ),
        (
            BEDROCK,
            aws(400, "ValidationException", "The provided model identifier is invalid."),
            "rejected",
            NotServed,
        ),
        (BEDROCK, raw(START, exception("throttlingException", "Slow down")), "unavailable", RateLimited),
        (
            BEDROCK,
            raw(START, exception("throttlingException", "Too many tokens per day")),
            "quota",
            ModelError,
        ),
        (BEDROCK, raw(START, exception("modelStreamErrorException", "Retry")), "unavailable", ModelError),
        (BEDROCK, raw(START, exception("validationException", "Input is too long")), "overflow", ModelError),
        (BEDROCK, raw(START, exception("validationException", "Bad field")), "rejected", BadRequest),
        (
            BEDROCK,
            raw(frame(b"", message_type="error", error_code="X", error_message="Y")),
            "unavailable",
            ModelError,
        ),
        (
            BEDROCK,
            raw(START, chunk({"type": "error", "error": {"type": "overloaded_error"}})),
            "unavailable",
            ModelError,
        ),
        (BEDROCK, raw(START[:-1] + b"x"), "unavailable", ModelError),
        (BEDROCK, raw(START[:-9]), "unavailable", ModelError),
        (BEDROCK, raw(frame(b"[]", message_type="event", event_type="chunk")), "unavailable", ModelError),
        (CLAUDE, google(429, "RESOURCE_EXHAUSTED", "Quota exceeded"), "unavailable", RateLimited),
        (CLAUDE, google(404, "NOT_FOUND", "Publisher Model was not found"), "rejected", NotServed),
        (CLAUDE, google(403, "PERMISSION_DENIED", "Denied"), "auth", ModelError),
        (
            GEMINI,
            google(403, "PERMISSION_DENIED", "No", details=[{"reason": "BILLING_DISABLED"}]),
            "quota",
            ModelError,
        ),
        (
            GEMINI,
            raw(b'data: {"error": {"code": 503, "status": "UNAVAILABLE"}}\n\n'),
            "unavailable",
            ModelError,
        ),
        (ENTRA, error(404, "No deployment", code="DeploymentNotFound"), "rejected", NotServed),
    ],
)
async def test_a_clouds_errors_are_classified(wire, model, answer, fault, kind):
    wire.add(*[answer] * 3)
    [alone] = connect_each([model], None, {})
    async with connect([model]):  # a router would join the errors of its models into one
        with pytest.raises(ModelError) as caught:
            await alone.reply(question(), lambda _: None)
    assert (caught.value.fault, type(caught.value)) == (fault, kind)


async def test_bedrocks_frames_may_be_split_anywhere(wire):
    text = {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "fünf"}}
    stream = START + chunk(text) + chunk({"type": "message_delta", "delta": {"stop_reason": "end_turn"}})
    wire.add(raw(*(stream[at : at + 1] for at in range(len(stream)))))
    assert (await ask(BEDROCK)).text == "fünf"


@pytest.mark.parametrize(
    "model",
    [
        "bedrock:global.anthropic.claude-sonnet-5-5",
        "bedrock:us.anthropic.claude-haiku-4-5-20251001-v1:0",
        "bedrock:arn:aws:bedrock:eu-west-1:123456789012:inference-profile/eu.anthropic.claude-opus-5",
        "vertex:claude-haiku-4-5@20251001",
        "vertex:gemini-3.5-flash",
    ],
)
def test_a_clouds_model_has_a_price_and_a_window(wire, model):
    wire.add(say("55", usage=(1000, 100)))
    assert Agent(model, limits=Limits(cost=5)).run_sync("Hi").usage.cost > 0
    assert connect([model]).window >= 200_000
