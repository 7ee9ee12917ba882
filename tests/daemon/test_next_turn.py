"""An idle daemon reads a chat's next turn ahead, on every kind of memory, and nothing shows that it did."""

import pytest

from tests.daemon.conftest import VOCABULARY, scripted_daemon
from tests.support.shaped import write_shape
from tests.support.wire import CHAT, saying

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
