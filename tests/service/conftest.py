import pytest
from service.kit import script
from support.postgres import postgres, postgres_url  # noqa: F401
from support.wire import Wire

from treadle import Runs


@pytest.fixture
def wire(use_wire, monkeypatch, tmp_path):
    """A model that does as the prompt says (see `kit.script`), and a folder to work in."""
    monkeypatch.chdir(tmp_path)
    return use_wire(Wire(script))


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, monkeypatch):
    if request.param == "postgresql":
        monkeypatch.setenv("TREADLE_STORE", request.getfixturevalue("postgres_url"))
    yield
    Runs().store.close()
