"""Whose sampling wins: the request's, the config's, the model file's, ours."""

from tests.support.daemon import running_daemon
from tests.support.shaped import Vocabulary, write_shape

RECOMMENDED = {"temp": 2.5, "top_k": 1, "min_p": 0.0, "top_p": 7.0}


def test_each_layer_beats_the_next_and_the_config_is_reloaded(tmp_path):
    metadata = {f"general.sampling.{name}": value for name, value in RECOMMENDED.items()}
    model = write_shape("tiny-dense", tmp_path / "own.gguf", Vocabulary(), metadata=metadata)
    with running_daemon(model, tmp_path) as daemon:

        def varies(**fields):
            request = {"prompt": "a", "max_tokens": 16, "ignore_eos": True, **fields}
            replies = (daemon.http.post("/completion", json=request | {"seed": seed}) for seed in (1, 2))
            return len({reply.json()["content"] for reply in replies}) > 1

        def in_force():
            params = daemon.http.get("/props").json()["default_generation_settings"]["params"]
            return [params[name] for name in ("temperature", "top_k", "min_p", "top_p")]

        assert in_force() == [2.5, 1, 0, 0.95]  # The file's top_p is impossible, so it is ours.
        assert not varies() and varies(top_k=0)
        daemon.write_config({"sampling": {"top_k": 0, "top_p": "99%"}})
        daemon.reload()
        assert in_force() == [2.5, 0, 0, 0.99]
        assert varies() and not varies(temperature=0)
