import pytest

from tests.support.scripted_box import ScriptedBox


@pytest.fixture
def bench(tiny_dense, monkeypatch):
    # Each reading costs real time, and these engines run for minutes of scripted time.
    monkeypatch.setattr("homeserve.loadgen.watch.INTERVAL_S", 1.6)
    return lambda model=tiny_dense, **arguments: ScriptedBox(model, **arguments)
