"""Pictures, with the model on a device and the projector wherever the estimate puts it."""

import pytest

from tests.support.projectors import asking_about, noise, saved
from tests.support.seeing import ask, likeliest, seeing

pytestmark = pytest.mark.gpu

ROUNDING = 0.1  # a CPU rounds a quantised layer's input to 8 bits, and a card does not


def test_a_picture_means_on_the_device_what_it_means_on_the_cpu(one_device, tmp_path_factory):
    readings = []
    for settings in ({"device": "cpu"}, one_device.settings()):
        with seeing("tiny-hybrid", tmp_path_factory.mktemp("seer"), settings) as daemon:
            readings += [likeliest(ask(daemon, asking_about("", saved(noise(seed))))) for seed in (1, 2)]
    first, second, first_on_device, second_on_device = readings
    assert first_on_device == pytest.approx(first, abs=ROUNDING)
    assert second_on_device == pytest.approx(second, abs=ROUNDING)
    assert first != pytest.approx(second, abs=ROUNDING)
