from hypothesis import given
from hypothesis import strategies as st

from homeserve.config.units import GIB
from homeserve.sizing.devices import split_layers
from homeserve.values.engine import Device


def card(total_gib, free_gib=None, lender=None):
    return Device("GPU", "", total_gib * GIB, int((free_gib or total_gib) * GIB), lender=lender)


def test_layers_are_divided_by_their_bytes():
    light_then_heavy = [GIB // 10] * 30 + [GIB] * 11
    assert split_layers(light_then_heavy, [card(12), card(12)], GIB) == (34, 7)


def test_the_split_holds_still_until_another_program_takes_the_room():
    layers = [GIB // 2] * 20
    assert split_layers(layers, [card(12, 9), card(12)], GIB) == (10, 10)
    assert split_layers(layers, [card(12, 4), card(12)], GIB) == (4, 16)


def test_a_lent_device_takes_only_what_the_card_cannot_hold():
    devices = [card(64, lender="box:1"), card(12)]
    assert split_layers([GIB] * 8, devices, GIB) == (0, 8)
    assert split_layers([GIB] * 30, devices, GIB) == (20, 10)


@given(
    st.lists(st.integers(0, 2 * GIB), max_size=40),
    st.lists(st.integers(1, 24), min_size=2, max_size=4),
    st.integers(0, 2),
)
def test_every_layer_has_one_home(layers, sizes, lent):
    devices = [card(size, lender="box:1" if n < lent else None) for n, size in enumerate(sizes)]
    counts = split_layers(layers, devices, GIB)
    assert (len(counts), sum(counts)) == (len(devices), len(layers)) and min(counts) >= 0
