"""Who computes, among models that share a device."""

from collections import Counter
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from homeserve.residency.device_turns import STARVED_S, Demand, DeviceTurns

VOICE, CHAT, DOCUMENT = 0, 1, 3
CPU, CARD = frozenset(["cpu"]), frozenset(["card"])
TICK_S = 1 / 32


def play(demands, duration_s, share=0.2, turns=None, start_s=0):
    turns = turns or DeviceTurns()
    return [
        turns.choose(demands, start_s + n * TICK_S, VOICE, share) for n in range(int(duration_s / TICK_S))
    ]


@pytest.mark.parametrize(
    ("first", "second", "share", "gets"),
    [(CHAT, CHAT, 0.2, 0.5), (CHAT, DOCUMENT, 0.2, 0.2), (CHAT, DOCUMENT, 0, 0.02), (VOICE, CHAT, 0.2, 0.02)],
)
def test_the_second_model_gets_its_share(first, second, share, gets):
    chosen = play({"a": Demand(first, CPU), "b": Demand(second, CPU)}, 60, share)
    assert Counter(name for names in chosen for name in names)["b"] / len(chosen) == pytest.approx(
        gets, abs=0.03
    )


@given(st.floats(0.1, 5))
def test_a_voice_command_has_the_device_at_once(after_s):
    turns, busy = DeviceTurns(), {"chat": Demand(CHAT, CPU), "index": Demand(DOCUMENT, CPU)}
    play(busy, after_s, turns=turns)
    chosen = play({**busy, "voice": Demand(VOICE, CPU)}, 5, turns=turns, start_s=after_s)
    assert all(names == {"voice"} for names in chosen)


def test_a_step_under_way_is_waited_for_but_not_a_hung_one():
    turns = DeviceTurns()
    play({"a": Demand(CHAT, CPU)}, 1, turns=turns)
    chosen = play({"a": Demand(CHAT, CPU, stepping=True), "b": Demand(VOICE, CPU)}, 2, turns=turns, start_s=1)
    assert (chosen[0], chosen[20], chosen[-1]) == (set(), set(), {"b"})


@given(st.lists(st.builds(Demand, st.integers(0, 4), st.sampled_from([CPU, CARD, CPU | CARD])), max_size=4))
def test_nobody_shares_a_device_leaves_it_idle_or_starves(wanted):
    demands = dict(enumerate(wanted))
    chosen = play(demands, STARVED_S + 2)
    for names in chosen:
        assert not any(demands[a].devices & demands[b].devices for a, b in combinations(names, 2))
        in_use = {device for name in names for device in demands[name].devices}
        assert all(demand.devices & in_use for demand in wanted)
    assert set().union(*chosen) == set(demands)
