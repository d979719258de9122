import pytest
from support.wire import MODELS, Wire


@pytest.fixture
def wire(monkeypatch):
    """A scripted server that every provider's variables point at."""
    with Wire() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture(params=MODELS.values(), ids=MODELS)
def model(request):
    return request.param


@pytest.fixture
def once(monkeypatch):
    monkeypatch.setenv("TREADLE_RETRIES", "0")
