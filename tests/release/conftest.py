import json

import pytest

from homeserve.cli.main import main
from tests.release.home import restore_home, upgraded_daemon, write_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def daemon(model, tmp_path_factory):
    with upgraded_daemon(tmp_path_factory.mktemp("upgraded"), model) as daemon:
        yield daemon


@pytest.fixture
def home(model, tmp_path, monkeypatch):
    """Commands read the release's config, keys and history."""
    monkeypatch.setenv("HOMESERVE_CONFIG", str(tmp_path / "config.yaml"))
    monkeypatch.setenv("HOMESERVE_STATE_DIR", str(tmp_path / "state"))
    return restore_home(tmp_path, model)


@pytest.fixture
def run(capsys):
    """Runs `homeserve WORDS`, checks its exit code, and gives what it printed."""

    def run(*words, code=0):
        exited, printed = main(list(map(str, words))), capsys.readouterr()
        assert exited == code, printed
        return printed

    return run


@pytest.fixture
def run_json(run):
    return lambda *words, code=0: json.loads(run(*words, "--json", code=code).out)
