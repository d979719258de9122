import os
import subprocess
import sys
from pathlib import Path

import genai_prices
import pytest
from genai_prices.data import providers
from support.wire import raw, say
from support.wire_formats import event
from support.wire_views import ask, question

from treadle.core.errors import ConfigError
from treadle.core.messages import Usage
from treadle.models import Price, connect, price_cache


def theirs(provider, model, usage):
    counts = {name: getattr(usage, name) for name in Usage.__struct_fields__[:4]}
    return float(
        genai_prices.calc_price(genai_prices.Usage(**counts), model, provider_id=provider).total_price
    )


@pytest.mark.parametrize(
    ("spelling", "provider"),
    [
        ("anthropic:claude-sonnet-4-5", "anthropic"),
        ("openai-chat:gpt-4o", "openai"),
        ("openai-responses:o3", "openai"),
        ("gemini:gemini-2.5-pro", "google"),
        ("azure:gpt-4.1", "azure"),
        ("openrouter:openai/gpt-4o", "openrouter"),
    ],
)
@pytest.mark.parametrize("size", [1000, 300_000])
async def test_a_reply_costs_what_the_price_library_says(wire, spelling, provider, size):
    wire.add(say("55", usage=(size, 200, 500, 100)))
    usage = (await ask(spelling)).usage
    assert 0 < usage.cost == pytest.approx(theirs(provider, spelling.partition(":")[2], usage))


@pytest.mark.parametrize("provider", ["anthropic", "openai", "google", "azure", "openrouter", "deepseek"])
def test_every_listed_text_model_is_priced_alike(provider):
    from treadle.models.price_list import pricing_of

    usage = Usage(250_000, 2000, 40_000, 9000)
    for model in next(each for each in providers if each.id == provider).models:
        if not model.is_match(model.id):
            continue
        pricing = pricing_of(provider, model.id, "")
        assert price_cache._mentioned(model.id), model.id
        assert pricing.cost(usage) == pytest.approx(theirs(provider, model.id, usage)), model.id


def test_a_known_host_has_its_own_prices():
    assert not connect(["openai-chat:deepseek-chat"], base_url="https://api.deepseek.com/v1").unpriced
    assert connect(["openai-chat:deepseek-chat"], base_url="http://127.0.0.1:1/v1").unpriced


async def test_an_unknown_price_is_none_until_it_is_given(wire):
    wire.add(*[say("55", usage=(1000, 100, 600, 200))] * 3)
    assert (await ask("openai-chat:test")).usage.cost is None
    assert (await ask("openai-chat:test", price=Price(10, 20))).usage.cost == pytest.approx(0.012)
    assert (await ask("openai-chat:gpt-4o", price=Price(10, 20, 1, 5))).usage.cost == pytest.approx(0.0056)
    assert connect(["openai-chat:gpt-4o", "openai-chat:test"]).unpriced == ["openai-chat:test"]
    assert not connect(["openai-chat:test"], price=Price(0, 0)).unpriced


async def test_usage_that_is_not_reported_is_estimated(wire):
    wire.add(raw(event({"choices": [{"delta": {"content": "55"}, "finish_reason": "stop"}]})))
    usage = (await ask("openai-chat:gpt-4o", question("word " * 800))).usage
    assert 800 < usage.input_tokens < 1200
    assert usage.cost > 0


async def test_a_prompt_that_is_not_counted_is_estimated_beside_the_reported_output(wire):
    wire.add(raw(event({"choices": [{"finish_reason": "stop"}], "usage": {"completion_tokens": 7}})))
    usage = (await ask("openai-chat:test", question("word " * 800))).usage
    assert (800 < usage.input_tokens < 1200, usage.output_tokens) == (True, 7)


async def test_openrouters_own_bill_wins(wire):
    wire.add(
        raw(event({"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 9, "cost": 0.25}}))
    )
    assert (await ask("openrouter:openai/gpt-4o")).usage.cost == 0.25


def test_the_window_is_the_smallest_of_the_list(wire):
    assert connect(["anthropic:claude-haiku-4-5", "openai:gpt-4o", "openai:test"]).window == 128_000
    assert connect(["openai:test"]).window is None


@pytest.mark.parametrize("value", [-1, float("nan"), "3", None])
def test_a_price_that_is_no_price_is_refused(value):
    with pytest.raises(ConfigError, match="output"):
        Price(1, value)


def test_the_price_library_is_loaded_only_for_a_new_model_that_it_may_know(tmp_path):
    def loads(model):
        code = (
            "import sys; from treadle.models import connect; assert 'yarl' not in sys.modules;"
            f"print(not connect(['openai-chat:{model}'], base_url='http://127.0.0.1:1').unpriced,"
            "'pydantic' in sys.modules)"
        )
        env = os.environ | {"HOME": str(tmp_path), "XDG_DATA_HOME": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip()

    assert loads("bench") == "False False"
    assert loads("gpt-4o") == "True True"
    assert loads("gpt-4o") == "True False"


def test_a_damaged_file_of_prices_is_replaced(wire):
    assert not connect(["openai:gpt-4o-2024-08-06"]).unpriced
    [kept] = Path(os.environ["XDG_DATA_HOME"]).rglob("prices.json")
    kept.write_text('{"torn')
    assert not connect(["openai:gpt-4o-2024-11-20"]).unpriced
    assert "gpt-4o-2024-11-20" in kept.read_text()
