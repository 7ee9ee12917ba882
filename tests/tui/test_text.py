from hypothesis import given
from hypothesis import strategies as st

from homeserve.tui.text import count, fit, meter
from homeserve.values.text import inert


@given(st.floats(0, 9.9e9))
def test_counts_fit_five_cells(number):
    assert len(count(number)) <= 5


@given(st.text(), st.integers(0, 30))
def test_any_name_takes_exactly_its_column(name, width):
    assert fit(inert(name), width).cell_len == width


@given(st.lists(st.integers(0, 1000), max_size=3), st.integers(0, 1000), st.integers(0, 40))
def test_a_meter_keeps_its_width_even_when_overfull(amounts, total, width):
    assert len(meter([(amount, "accent") for amount in amounts], total, width)) == width


def test_a_meter_shows_a_tiny_part_but_not_an_empty_one():
    assert meter([(0, "accent"), (1, "cached")], 1000, 4).plain == "━───"
