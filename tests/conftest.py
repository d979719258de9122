import os
import time
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from support.wire import Wire

from treadle.stores import location

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws the literals of whichever of our modules are loaded, so a test's examples would
# depend on what its worker ran before. It has no setting for that.
assert hasattr(providers, "is_local_module_file")
providers.is_local_module_file = lambda path: False

PROVIDERS = (
    "ANTHROPIC_",
    "OPENAI_",
    "AWS_",
    "AZURE_",
    "CLOUD_ML_",
    "CLOUDSDK_",
    "GCLOUD_",
    "GEMINI_",
    "GOOGLE_",
    "HF_TOKEN",
    "TREADLE_RETRIES",
    "OPENROUTER_",
    "OLLAMA_",
    "OTEL_",
)

os.environ["NO_GCE_CHECK"] = "true"  # google-auth reads it on import, which may be at collection


def no_cloud(home):
    """The clouds' libraries find none of the developer's files, and ask no metadata server."""
    files = ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "CLOUDSDK_CONFIG")
    return dict.fromkeys(files, str(home / "absent")) | {
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_GCE_CHECK": "true",
        "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
    }


@pytest.fixture(autouse=True)
def own_environment(request, tmp_path_factory, monkeypatch):
    """No test sees the developer's keys, or touches their store."""
    home = tmp_path_factory.mktemp("home")
    if not request.node.get_closest_marker("live"):
        for name in [name for name in os.environ if name.startswith(PROVIDERS)]:
            monkeypatch.delenv(name)
        for name, value in no_cloud(home).items():
            monkeypatch.setenv(name, value)
    monkeypatch.delenv("TREADLE_MODEL", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(home))
    monkeypatch.setenv("TREADLE_STORE", str(home / "journal.db"))
    monkeypatch.setattr("treadle.util.clock._offset", None)  # a service sets it for its whole process
    before = set(location._stores)
    yield
    # A process keeps each store open, and thousands of them would pass the limit on open files.
    for place in set(location._stores) - before:
        location._stores.pop(place).close()


@pytest.fixture
def use_wire(own_environment, monkeypatch):
    """`use_wire(Wire(script))` serves until the test ends, and every provider's variables point at it."""

    def use(wire, **variables):
        stack.enter_context(wire)
        for name, value in (wire.env | variables).items():
            monkeypatch.setenv(name, value)
        return wire

    with ExitStack() as stack:
        yield use


@pytest.fixture
def wire(use_wire):
    yield (wire := use_wire(Wire()))
    assert not wire.rejected


@pytest.fixture
def one_day():
    """Daily sums start again at midnight UTC, so a test that is just short of it starts after it."""
    if (left := 86400 - time.time() % 86400) < 60:
        time.sleep(left + 1)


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
