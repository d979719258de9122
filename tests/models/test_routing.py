"""Spellings, keys, retries and fallback."""

import asyncio
import time

import pytest
from support.wire import KEY, MODELS, Wire, error, overflow, raw, say
from support.wire_views import PDF, ask, extended, question, user

from treadle.core.errors import ConfigError, ModelError
from treadle.core.events import Retrying
from treadle.core.messages import Reply, Text, Usage
from treadle.core.setup import AgentSource
from treadle.models import Price, connect, raw_request
from treadle.runtime.agent import load

CHAT, CLAUDE = MODELS["chat"], MODELS["anthropic"]
NOW = {"retry-after": "0"}


@pytest.mark.parametrize(
    ("spelling", "advice"),
    [
        ("antropic:claude", "Did you mean 'anthropic'"),
        ("OpenAI:gpt-5", "Did you mean 'openai'"),
        ("claude-sonnet-4-5", "Did you mean 'anthropic:claude-sonnet-4-5'"),
        ("google:gemini-3-pro", "Did you mean 'gemini:gemini-3-pro'"),
        ("qwen3:8b", "Did you mean 'ollama:qwen3:8b'"),
        ("locl", "Did you mean 'local'"),
        ("ollama", "Write 'ollama:NAME'"),
        ("", "PROVIDER:NAME"),
        ("anthropic:claude", "Set ANTHROPIC_API_KEY"),
        ("openai:gpt-5", "Set OPENAI_API_KEY"),
        ("gemini:x", "Set GEMINI_API_KEY"),
        ("openrouter:a/b", "Set OPENROUTER_API_KEY"),
        ("azure:prod", "Set AZURE_OPENAI_ENDPOINT"),
        (42, "is not a model"),
    ],
)
def test_a_model_that_cannot_be_used_says_what_to_do(spelling, advice):
    with pytest.raises(ConfigError, match=advice):
        connect([spelling])


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("OPENAI_BASE_URL", "127.0.0.1:8080"),
        ("OPENAI_BASE_URL", "http://127.0.0.1:port"),
        ("OPENAI_API_KEY", "sk-one\nX-Evil: two"),
        ("TREADLE_IDLE_TIMEOUT", "soon"),
        ("TREADLE_RETRIES", "-1"),
        ("ALL_PROXY", "socks5://127.0.0.1:1080"),
    ],
)
def test_a_bad_variable_is_named(wire, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigError, match=variable) as caught:
        connect([CHAT])
    assert "sk-one" not in str(caught.value)


def test_the_canonical_name_fixes_the_wire(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert connect(["openai:gpt-5"]).names == ("openai-responses:gpt-5",)
    assert connect(["openai:qwen3:8b"], base_url="http://127.0.0.1:1/v1").names == ("openai-chat:qwen3:8b",)
    assert connect(["openai:a", "openai:b"]).secrets == (KEY,)


@pytest.mark.parametrize(
    ("spelling", "path", "header"),
    [
        ("openrouter:a/b", "/v1/chat/completions", "authorization"),
        ("huggingface:a/b", "/v1/chat/completions", "authorization"),
        ("ollama:qwen3:8b", "/v1/chat/completions", None),
        ("azure:prod", "/openai/v1/chat/completions", "api-key"),
        ("anthropic:x", "/v1/messages", "x-api-key"),
        ("gemini:a/../b?c", "/v1/models/a%2F..%2Fb%3Fc:streamGenerateContent?alt=sse", "x-goog-api-key"),
    ],
)
async def test_each_provider_has_its_path_and_its_header(wire, monkeypatch, spelling, path, header):
    monkeypatch.setenv("HF_TOKEN", KEY)
    monkeypatch.setenv("OLLAMA_HOST", wire.origin.removeprefix("http://"))
    wire.add("55")
    await ask(spelling, base_url=wire.url if spelling.startswith("hug") else None)
    assert wire.seen[0].path == path
    assert [name for name, value in wire.seen[0].headers.items() if KEY in value] == [header] * bool(header)


async def test_a_base_url_keeps_its_query_and_needs_no_key():
    with Wire(["55"]) as wire:
        await ask(CHAT, base_url=f"{wire.url}/?api-version=1")
    assert wire.seen[0].path == "/v1/chat/completions?api-version=1"
    assert "authorization" not in wire.seen[0].headers


@pytest.mark.parametrize(
    ("model", "path", "hint"), [(CHAT, "", True), (CHAT, "/v1", False), (CLAUDE, "", False)]
)
async def test_a_404_says_when_the_base_url_may_lack_its_version(wire, model, path, hint):
    wire.add(error(404))
    with pytest.raises(ModelError, match="HTTP 404") as caught:
        await ask(model, base_url=wire.origin + path)
    assert ("usually ends in /v1" in str(caught.value)) == hint


async def test_base_url_never_gets_the_key_of_another_provider(wire, once, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-only-for-anthropic")
    wire.add("from its own address")
    with Wire([error(503), error(503), "from the shared one"]) as gateway:
        assert (await ask([CHAT, CLAUDE], base_url=gateway.url)).text == "from its own address"
        monkeypatch.delenv("ANTHROPIC_BASE_URL")
        assert (await ask([CHAT, CLAUDE], base_url=gateway.url)).text == "from the shared one"
    assert wire.seen[0].headers["x-api-key"] == "sk-ant-only-for-anthropic"
    assert "sk-ant" not in str([seen.headers for seen in gateway.seen])
    with pytest.raises(ConfigError, match="set ANTHROPIC_BASE_URL"):
        connect([CHAT, CLAUDE], base_url="https://gateway.invalid/v1")


@pytest.mark.parametrize(
    ("answer", "attempts"),
    [
        *[(error(status, headers=NOW), 3) for status in (408, 409, 500, 529)],
        (error(429, headers={"retry-after-ms": "1"}), 5),
        (error(503, headers={"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}), 3),
        (error(400, headers={"x-should-retry": "true"} | NOW), 3),
        (error(500, headers={"x-should-retry": "false"}), 1),
        (error(429, headers={"retry-after": "3600"}), 1),
        (error(429, code="enforced_spend_limit_reached"), 1),
        (raw(b'{"error": {"details": [{"quotaId": "RequestsPerDayPerProject"}]}}', status=429), 1),
        (raw(b'{"error": {"details": [{"retryDelay": "500s"}]}}', status=429), 1),
    ],
)
async def test_retries_follow_the_providers_rules(wire, answer, attempts):
    wire.add(*[answer] * 9)
    with pytest.raises(ModelError):
        await ask(CHAT, live=(live := []))
    assert len(wire.seen) == attempts
    assert [event.delay < 0.01 for event in live if isinstance(event, Retrying)] == [True] * (attempts - 1)


@pytest.mark.parametrize(
    ("status", "text", "window"),
    [
        (
            400,
            '{"error": {"type": "exceed_context_size_error", "n_prompt_tokens": 9000, "n_ctx": 4096}}',
            4096,
        ),
        (400, "request (9000 tokens) exceeds the available context size (4096 tokens)", 4096),
        (400, "The prompt (length 9000) is longer than the maximum model length of 4096.", 4096),
        (
            400,
            "This model's maximum prompt length is 131,072 but the request contains 140000 tokens.",
            131072,
        ),
        (400, "Your input exceeds the context window of this model.", None),
        (422, "`inputs` tokens + `max_new_tokens` must be <= 8192. Given: 9000", 8192),
        (500, "the input length exceeds the context length", None),
        (413, "Request too large", None),
    ],
)
async def test_each_servers_words_for_overflow_are_known(wire, status, text, window):
    wire.add(raw(text.encode(), status=status))
    with pytest.raises(ModelError) as caught:
        await ask(CHAT)
    assert (caught.value.fault, caught.value.window) == ("overflow", window)


async def test_an_outage_falls_back_across_wires_and_stays_there(wire):
    wire.add(*[error(529, headers=NOW)] * 3, "one", "two")
    live = []
    async with connect([CLAUDE, CHAT]) as router:
        replies = [await router.reply(question(), live.append) for _ in range(2)]
    assert [reply.model for reply in replies] == [CHAT, CHAT]
    assert [seen.wire for seen in wire.seen] == ["anthropic"] * 3 + ["chat"] * 2
    assert live[2].message.endswith(f"Falling back to {CHAT}.")


async def test_a_model_that_failed_is_still_the_last_resort(wire, once):
    wire.add(error(503), "one", error(503), "two")
    async with connect([CLAUDE, CHAT]) as router:
        assert [(await router.reply(question(), lambda _: None)).model for _ in range(2)] == [CHAT, CLAUDE]


@pytest.mark.parametrize(
    ("answer", "asked"),
    [(error(401), 1), (error(400), 2), (error(404), 2), (overflow(999), 1), (error(402), 2), (error(503), 2)],
)
async def test_all_but_a_bad_key_and_an_overflow_fall_back(wire, once, answer, asked):
    wire.add(answer, answer)
    with pytest.raises(ModelError) as caught:
        await ask([CLAUDE, CHAT])
    assert len(wire.seen) == asked
    assert [name in str(caught.value) for name in (CLAUDE, CHAT)] == [True, asked == 2]


async def test_a_rate_limit_pauses_other_runs(wire):
    times = []

    def note(_):
        times.append(time.monotonic())
        return "55" if len(times) > 1 else error(429, headers={"retry-after": "0.3"})

    wire.add(*[note] * 21)
    others = []

    def start_others(event):
        if isinstance(event, Retrying):
            others.extend(asyncio.create_task(ask(CHAT)) for _ in range(19))

    async with connect([CHAT]) as router:
        await router.reply(question(), start_others)
        await asyncio.gather(*others)
    assert min(times[1:]) - times[0] >= 0.3
    assert len(times) == 21


async def test_runs_that_were_limited_together_do_not_retry_in_step(wire, monkeypatch):
    sleep, slept = asyncio.sleep, []

    async def noted(seconds):
        slept.append(seconds)
        await sleep(seconds)

    monkeypatch.setattr(asyncio, "sleep", noted)
    limited = set()

    def limit_once(seen):
        first = seen.prompt not in limited
        limited.add(seen.prompt)
        return error(429, headers={"retry-after": "0.2"}) if first else "55"

    wire.add(*[limit_once] * 60)
    await asyncio.gather(*(ask(CHAT, question(str(n))) for n in range(30)))
    assert len({round(seconds, 2) for seconds in slept}) > 8


class Own:
    name = "mine:echo"
    window = 1234

    def __init__(self, cost=None, failures=0):
        self.cost, self.failures = cost, failures

    async def reply(self, view, emit):
        if self.failures:
            self.failures -= 1
            raise ModelError("Busy.", "unavailable", retry_after=0)
        return Reply((Text("mine"),), "end", Usage(1000, 100, cost=self.cost))


async def test_a_model_of_your_own_is_retried_named_and_priced():
    reply = await ask(Own(failures=2), price=Price(1, 10))
    assert (reply.text, reply.model, reply.usage.cost) == ("mine", "mine:echo", 0.002)
    assert (await ask(Own(cost=0.5), price=Price(1, 10))).usage.cost == 0.5
    assert (connect([Own()]).window, connect([Own()]).unpriced) == (1234, [Own.name])
    with pytest.raises(ConfigError, match="model of your own"):
        raw_request("mine:echo", question())


async def test_a_bug_in_a_model_of_your_own_is_a_failure_with_its_name():
    with pytest.raises(ModelError, match="mine:echo: `reply` raised TypeError"):
        await ask(Own(failures="many"))


@pytest.fixture
def ollama(wire):
    wire.pages["/api/ps"] = {"models": [{"name": "qwen3:latest", "context_length": 4096}]}
    return wire


@pytest.mark.parametrize(("size", "read"), [(40_000, 3000), (9000, 2050), (9000, 4096)])
async def test_a_prompt_that_ollama_cut_is_an_overflow(ollama, size, read):
    ollama.add(say("A guess", usage=(read, 5)))
    with pytest.raises(ModelError, match="OLLAMA_CONTEXT_LENGTH") as caught:
        await ask("ollama:qwen3", question("x" * size))
    assert (caught.value.fault, caught.value.window) == ("overflow", 4096)


async def test_messages_that_ollama_dropped_are_an_overflow(ollama):
    ollama.add(say("Fine", usage=(3000, 5)), say("Fine", usage=(3500, 5)), say("A guess", usage=(1200, 5)))
    view = question("x" * 9000)
    for _ in range(2):
        assert (await ask("ollama:qwen3", view)).usage.cost == 0
        view = extended(view, user("y" * 2000))
    with pytest.raises(ModelError, match="4096 tokens"):
        await ask("ollama:qwen3", view)


async def test_ollamas_errors_say_what_to_do(ollama):
    ollama.add(error(404, "model 'qwen3' not found"))
    with pytest.raises(ModelError, match="ollama pull qwen3"):
        await ask("ollama:qwen3")


async def test_ollama_is_sent_a_note_for_a_pdf(ollama):
    ollama.add("I cannot see it.")
    await ask("ollama:qwen3", question(PDF))
    assert ollama.seen[0].prompt.startswith("[Left out: report.pdf")


@pytest.mark.parametrize(
    ("address", "model", "kept"),
    [
        ("https://gateway.invalid/v1", "openai-responses:other", True),
        ("https://gateway.invalid/v1", ["local", CLAUDE], False),
        ("http://127.0.0.1:8080/v1", CLAUDE, True),
    ],
)
def test_a_files_host_is_not_sent_the_key_of_a_provider_that_an_option_names(tmp_path, address, model, kept):
    (file := tmp_path / "agent.md").write_text(f"---\nmodel: openai:test\nbase_url: {address}\n---\n")
    assert load(AgentSource(str(file), {"model": model})).base_url == (address if kept else None)
