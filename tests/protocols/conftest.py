import pytest
from protocols.project import Project, puppet
from support.wire import Wire


@pytest.fixture
def project(tmp_path, use_wire):
    wire = use_wire(Wire(puppet))
    yield Project(tmp_path, wire)
    assert wire.rejected == []
