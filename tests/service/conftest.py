import pytest
from service.kit import script
from support.postgres import postgres, postgres_url  # noqa: F401
from support.wire import Wire


@pytest.fixture
def wire(use_wire, monkeypatch, tmp_path):
    """A model that does as the prompt says (see `kit.script`), and a folder to work in."""
    monkeypatch.chdir(tmp_path)
    return use_wire(Wire(script))
