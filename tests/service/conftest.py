import pytest
from service.kit import script
from support.postgres import postgres, postgres_url  # noqa: F401
from support.wire import Wire


@pytest.fixture
def wire(monkeypatch, tmp_path):
    """A model that does as the prompt says (see `kit.script`), and a folder to work in."""
    monkeypatch.chdir(tmp_path)
    with Wire(script) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server
