from homeserve.hardware import Card
from tests.release.fields import assert_fields


def test_the_released_fields_of_a_card():
    assert_fields("card", Card(name="Any").model_dump(mode="json"))
