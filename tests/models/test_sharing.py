import pytest

from homeserve.config.settings import Settings
from homeserve.models.sharing import group_by_worker
from tests.support.stores import put_in_ollama


@pytest.mark.parametrize(
    ("top", "own", "shares"),
    [
        ({}, {"system": "Hints.", "sampling": {"top_k": 1}, "limits": {"reply_tokens": 9}}, True),
        ({"limits": {"slots": 2, "context": "16k"}, "threads": 2}, {}, True),
        ({"limits": {"slots": 2, "context": "16k"}}, {"limits": {"context": 16384}}, True),
        ({"limits": {"context": "16k"}}, {"limits": {"context": "32k"}}, False),
        ({}, {"device": "cpu"}, False),
        ({"chat_template": "tutor.jinja"}, {}, False),
    ],
)
def test_a_name_shares_a_worker_unless_it_asks_for_another_engine(tiny_dense, tmp_path, top, own, shares):
    (link := tmp_path / "link.gguf").symlink_to(tiny_dense)
    settings = Settings(model=str(tiny_dense), models={"b": {"model": str(link), **own}}, **top)
    assert group_by_worker(settings) == ({None: ["b"]} if shares else {None: [], "b": []})


def test_other_weights_or_another_projector_need_their_own_worker(store, tiny_dense, tiny_window):
    for name, layers in {"base": {}, "tutor": {"system": "Hints."}, "eye": {"projector": "x"}}.items():
        put_in_ollama(tiny_dense, store, f"{name}:latest", **layers)
    models = {"other": str(tiny_window), "eye": "eye", "tutor": "tutor", "again": str(tiny_window)}
    assert group_by_worker(Settings(model="base", models=models)) == {
        None: ["tutor"],
        "other": ["again"],
        "eye": [],
    }
