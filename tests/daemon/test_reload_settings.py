from homeserve.config.settings import Settings
from homeserve.daemon.reload import take_up


def test_the_address_stays_and_the_rest_is_taken_up():
    rest = {"limits": {"slots": 9, "queue_length": 3}, "aliases": ["old"]}
    settings, postponed = take_up(Settings(), Settings.model_validate({**rest, "listen": {"port": 1}}))
    assert (settings, postponed) == (Settings.model_validate(rest), ["listen.port"])


def test_only_what_shapes_a_model_has_it_loaded_afresh():
    live = {"aliases": ["a"], "sampling.top_k": 3, "limits.queue_length": 1, "classes.chat.pause_s": 2}
    assert Settings().changed(live).engine_values() == Settings().engine_values()
    for change in ({"limits.slots": 1}, {"memory.kv_type": "q8_0"}, {"threads": 1}, {"batching": "static"}):
        assert Settings().changed(change).engine_values() != Settings().engine_values()
