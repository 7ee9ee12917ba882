import pytest

from homeserve.models import download
from tests.support.hub import running_hub
from tests.support.shaped import Vocabulary, write_shape


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    """An empty home folder, so that the models on the developer's machine are never found."""
    folder = tmp_path / "home"
    folder.mkdir()
    monkeypatch.setenv("HOME", str(folder))
    for name in (
        "XDG_CACHE_HOME",
        "HF_HOME",
        "HF_HUB_CACHE",
        "HUGGINGFACE_HUB_CACHE",
        "LLAMA_CACHE",
        "OLLAMA_MODELS",
    ):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr(download, "RETRY_DELAYS_S", (0.0, 0.0))
    with running_hub(monkeypatch) as hub:
        yield hub


@pytest.fixture
def store(home):
    return home / ".ollama/models"


@pytest.fixture
def shards(tmp_path):
    (tmp_path / "split").mkdir()
    write_shape("tiny-dense", tmp_path / "split/tiny.gguf", Vocabulary(), shard_tensors=15)
    return sorted((tmp_path / "split").iterdir())
