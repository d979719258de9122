from contextlib import ExitStack

import pytest
from support.wire import Wire


@pytest.fixture
def model(monkeypatch):
    """`model(*answers)` starts a scripted server, and makes it the default model."""
    with ExitStack() as stack:
        wires = []

        def start(*script, **options):
            one_function = len(script) == 1 and callable(script[0])
            wires.append(wire := stack.enter_context(Wire(script[0] if one_function else script, **options)))
            for name, value in wire.env.items():
                monkeypatch.setenv(name, value)
            return wire

        yield start
        assert [wire.rejected for wire in wires] == [[] for _ in wires]
