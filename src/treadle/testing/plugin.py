"""The pytest plugin. Every pytest run loads it, so it imports nothing else until a test asks."""

import re
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from treadle.testing.recorder import Recorder


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("treadle").addoption(
        "--treadle-update", action="store_true", help="run agents for real, and replace their recordings"
    )


@pytest.fixture
def recorder(request: pytest.FixtureRequest) -> "Recorder":
    """Runs an agent for real once, and replays it afterwards from recordings/MODULE/TEST.jsonl."""
    from treadle.core.calls import derive_id
    from treadle.testing.recorder import Recorder

    test = request.node.nodeid.partition("::")[2].replace("::", ".")
    name = re.sub(r"[^\w.-]+", "-", test)[:100].strip("-")
    if name != test:  # two parameters may be cleaned to one name
        name += f"-{derive_id(test, length=6)}"
    path = request.path.parent / "recordings" / request.path.stem / f"{name}.jsonl"
    return Recorder(path, update=request.config.getoption("--treadle-update"))
