import pytest
from protocols.project import Project, puppet
from support.wire import Wire


@pytest.fixture
def project(tmp_path, monkeypatch):
    with Wire(puppet) as wire:
        for name, value in wire.env.items():
            monkeypatch.setenv(name, value)
        yield Project(tmp_path, wire)
        assert wire.rejected == []
