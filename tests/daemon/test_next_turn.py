"""An idle daemon reads a chat's next turn ahead, on every kind of memory, and nothing shows that it did."""

import pytest

from tests.daemon.conftest import VOCABULARY, scripted_daemon
from tests.daemon.test_models import models
from tests.support.shaped import write_shape
from tests.support.wire import CHAT, endless, saying, unread_request

# The model has one token for each byte, and for each tag.
THOUGHT, THOUGHT_TOKENS = "<think>Hm.</think>", 5
ANSWER = "The lamp is lit, and so is the one in the hall. " * 4
NEW_TOKENS = len("user:More") + 2 + len("assistant:")


@pytest.mark.parametrize(
    ("kind", "cut_short"),
    [("dense", False), ("window", False), ("hybrid", False), ("window", True), ("hybrid", True)],
)
def test_the_next_turn_reads_only_its_new_message(kind, cut_short, tmp_path):
    """A reply that was cut short may be continued, so it stays in the cache beside the next turn."""
    model = write_shape(f"tiny-{kind}", tmp_path / "model.gguf", VOCABULARY)
    with scripted_daemon(model, tmp_path, reply=THOUGHT + ANSWER) as daemon:
        chat = saying("Light the lamps in the kitchen and in the hall, please.")
        limit = {"max_tokens": THOUGHT_TOKENS + len(ANSWER)} if cut_short else {}
        usage = daemon.http.post(CHAT, json=chat | limit).json()["usage"]
        totals = daemon.status()["totals"]
        if cut_short:
            held_tokens = usage["total_tokens"] - 1 + len(ANSWER) + 2
            daemon.wait_for(lambda: daemon.status()["pool"]["cached_tokens"] >= held_tokens)
        else:
            held_tokens = usage["prompt_tokens"] + len(ANSWER) + 2
            daemon.wait_for(lambda: daemon.status()["pool"]["cached_tokens"] == held_tokens)
        assert (daemon.status()["totals"], daemon.status()["requests"]) == (totals, [])

        daemon.script(reply=None)
        turns = [{"role": "assistant", "content": ANSWER}, {"role": "user", "content": "More"}]
        body = {"messages": chat["messages"] + turns, "max_tokens": 1, "temperature": 0, "top_logprobs": 5}
        warm = daemon.http.post(CHAT, json=body).json()
        cold = daemon.admin.post(CHAT, json=body).json()  # from another owner
        assert warm["timings"]["prompt_n"] == NEW_TOKENS
        assert cold["timings"]["cache_n"] < 16
        assert likeliest(warm) == pytest.approx(likeliest(cold), abs=0.05)


def likeliest(reply):
    return [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]


def test_it_waits_for_another_models_request_and_does_not_undo_an_unload(talker, tiny_dense, tmp_path):
    settings = {"models": {"other": {"model": str(tiny_dense), "limits": {"slots": 1, "context": 8192}}}}
    script = {"replies": {"lamps": THOUGHT + ANSWER, "Go on": "a" * 8000}, "step_s": 0.002}
    with scripted_daemon(talker, tmp_path, settings, **script) as daemon:

        def light_lamps(room):
            """Gives the tokens that the pool holds after the reply, which reading ahead lessens."""
            daemon.http.post(CHAT, json=saying(f"{room} lamps", model="talker")).raise_for_status()
            return cached_tokens()

        def cached_tokens():
            return models(daemon)["talker"]["pool"]["cached_tokens"]

        def let_the_other_write(tokens):
            wanted = models(daemon)["other"]["totals"]["output_tokens"] + tokens
            daemon.wait_for(lambda: models(daemon)["other"]["totals"]["output_tokens"] > wanted)

        as_written = light_lamps("Hall")
        daemon.wait_for(lambda: cached_tokens() == as_written - 3)
        with unread_request(daemon, endless(model="other:background")):
            let_the_other_write(1)
            as_written = light_lamps("Porch")
            let_the_other_write(400)
            assert cached_tokens() == as_written
        daemon.wait_for(lambda: cached_tokens() == as_written - 3)

        with unread_request(daemon, endless(model="other:background")):
            light_lamps("Attic")
            daemon.admin.post("/api/chat", json={"model": "talker", "keep_alive": 0}).raise_for_status()
            let_the_other_write(400)
            assert models(daemon)["talker"]["state"] == "sleeping"
