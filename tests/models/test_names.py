"""The models that the manual and `treadle init` name are ones that people can still use."""

import re
from pathlib import Path
from typing import get_args

import pytest
from anthropic.resources.messages.messages import DEPRECATED_MODELS
from anthropic.types import Model
from openai.types import ChatModel

from treadle.models.price_cache import look_up

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "src/treadle/cli/commands/init.py"]
PAGES += [*ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/*.md")]
LISTED = {
    "anthropic": {*get_args(get_args(Model)[0])} - {*DEPRECATED_MODELS},
    "openai": {*get_args(ChatModel)},
}


@pytest.mark.parametrize(("provider", "family"), [("anthropic", "claude"), ("openai", "gpt")])
def test_a_model_that_we_name_is_listed_by_its_sdk_and_has_a_price(provider, family):
    pattern = rf"{provider}:({family}-[\w.-]*\w)"
    named = {name for page in PAGES for name in re.findall(pattern, page.read_text())}
    assert named
    assert named - LISTED[provider] == set()
    assert [name for name in named if not look_up(provider, name, "").tiers] == []
