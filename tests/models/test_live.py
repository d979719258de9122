"""Real servers. Neither suite runs by default; docs/tested.md says how to start them."""

import json
import os

import pytest
from msgspec.structs import replace
from support.wire_views import ADD, answered, ask, extended, question, user

from treadle.core.messages import Assistant, Settings

LIVE = os.environ.get("TREADLE_LIVE_MODELS", "").split()
LLAMA = os.environ.get("TREADLE_LLAMA_URL")


async def add_through_a_tool(model, settings, **options):
    view = question("Use the tool to add 17 and 38.", settings=settings)
    reply = await ask(model, view, **options)
    assert reply.stop == "tools", reply
    assert (reply.calls[0].tool, json.loads(reply.calls[0].arguments)) == ("add", {"a": 17, "b": 38})
    view = answered(view, reply, "55")
    answer = await ask(model, view, **options)
    assert (answer.stop, "55" in answer.text) == ("end", True), answer
    assert answer.usage.input_tokens > reply.usage.input_tokens > 0
    return extended(view, Assistant(answer.parts))


@pytest.mark.live
@pytest.mark.parametrize("model", LIVE)
async def test_a_provider_calls_a_tool_and_gives_typed_output(model):
    await add_through_a_tool(model, Settings())
    reply = await ask(model, question("Give a as 17 and b as 38.", tools=(), output=ADD.parameters))
    assert json.loads(reply.text) == {"a": 17, "b": 38}


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.skipif(not LLAMA, reason="set TREADLE_LLAMA_URL to a running llama-server")
@pytest.mark.parametrize("prefix", ["openai-chat", "anthropic", "openai-responses"])
async def test_llama_server_calls_a_tool_and_reports_a_cut_reply(prefix, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
    monkeypatch.setenv("TREADLE_IDLE_TIMEOUT", "0")
    options = {"base_url": f"{LLAMA}/v1"}
    view = await add_through_a_tool(f"{prefix}:llama", Settings(max_tokens=60, temperature=0), **options)
    view = replace(extended(view, user("Count to 50.")), settings=Settings(max_tokens=2, temperature=0))
    assert (await ask(f"{prefix}:llama", view, **options)).stop == "truncated"
