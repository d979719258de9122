import os

import pytest
from hypothesis import HealthCheck, settings
from support.wire import Wire

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

PROVIDERS = (
    "ANTHROPIC_",
    "OPENAI_",
    "AZURE_OPENAI_",
    "GEMINI_",
    "GOOGLE_API",
    "GOOGLE_GEMINI_",
    "HF_TOKEN",
    "TREADLE_RETRIES",
    "OPENROUTER_",
    "OLLAMA_",
    "OTEL_",
)


@pytest.fixture(autouse=True)
def own_environment(request, tmp_path_factory, monkeypatch):
    """No test sees the developer's keys, or touches their store."""
    if not request.node.get_closest_marker("live"):
        for name in [name for name in os.environ if name.startswith(PROVIDERS)]:
            monkeypatch.delenv(name)
    monkeypatch.delenv("TREADLE_MODEL", raising=False)
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("XDG_DATA_HOME", str(home))
    monkeypatch.setenv("TREADLE_STORE", str(home / "journal.db"))


@pytest.fixture
def wire(own_environment, monkeypatch):
    with Wire() as wire:
        for name, value in wire.env.items():
            monkeypatch.setenv(name, value)
        yield wire
    assert not wire.rejected


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(to: str, amount: int = 1) -> str:
        """Pay someone."""
        paid.append(to)
        return f"Paid {to}."

    return pay
