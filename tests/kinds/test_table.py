from homeserve.kinds.table import KINDS
from homeserve.models.header import KIND_NAMES, SERVABLE


def test_every_kind_that_can_be_served_has_a_row_and_a_name():
    assert set(KINDS) == set(SERVABLE) <= set(KIND_NAMES)
