import pytest

from homeserve.hardware.device import choose_device
from homeserve.values.errors import ConfigError
from tests.support.boxes import box, card

RTX = card()
SECOND = card(pci_address="0000:0a:00.0")
RADEON = card(name="AMD Radeon RX 6700 XT", vendor="amd", pci_address="0000:03:00.0")
IGPU = card(0, name="Intel UHD 730", vendor="intel", pci_address="0000:00:02.0", unified=True)


@pytest.mark.parametrize(
    ("machine", "gpu", "cards", "fix"),
    [
        (box(), False, (), None),
        (box(IGPU, backends=()), False, (), None),
        (box(IGPU, RTX), True, (RTX,), None),
        (box(IGPU, backends=("vulkan",)), True, (IGPU,), None),
        (box(RTX, backends=()), True, (RTX,), "homeserve engine install cuda"),
        (box(RADEON, backends=("cuda",)), True, (RADEON,), "homeserve engine install vulkan"),
        (box(IGPU, backends=("cuda",)), True, (), "driver is loaded"),
    ],
)
def test_auto(machine, gpu, cards, fix):
    choice = choose_device("auto", machine)
    assert (choice.gpu, choice.cards, choice.names) == (gpu, cards, ())
    assert (
        choice.problem is None if fix is None else fix in choice.problem and "device: cpu" in choice.problem
    )


def test_an_integrated_gpu_never_stands_in_for_a_card_whose_driver_is_late():
    late = RADEON.model_copy(update={"vendor": "nvidia", "problem": "No driver is loaded for it."})
    choice = choose_device("auto", box(IGPU, late, backends=("vulkan",)))
    assert choice.names == (late.pci_address,)
    assert "No driver" in choice.problem


def test_cpu_is_an_explicit_choice():
    assert not choose_device("cpu", box(RTX)).gpu


@pytest.mark.parametrize("device", ["1", "0000:0a:00.0", "0A:00.0", "00000000:0A:00.0", "1, 0a:00.0"])
def test_every_spelling_of_a_card_becomes_its_address(device):
    choice = choose_device(device, box(IGPU, RTX, SECOND))
    assert (choice.names, choice.cards, choice.problem) == (("0000:0a:00.0",), (SECOND,), None)


def test_llama_cpps_names_are_left_for_it_to_look_up():
    choice = choose_device("CUDA1,CUDA0", box(RTX, SECOND))
    assert (choice.gpu, choice.names, choice.problem) == (True, ("CUDA1", "CUDA0"), None)
    assert "engine install cuda" in choose_device("CUDA0", box(RTX, backends=())).problem


@pytest.mark.parametrize("device", ["0000:09:00.0", "3"])
def test_a_named_card_may_yet_appear(device):
    choice = choose_device(device, box(RTX))
    assert (choice.gpu, choice.names) == (True, (device,))
    assert "0000:01:00.0 (NVIDIA GeForce RTX 3060)" in choice.problem


@pytest.mark.parametrize("device", ["gpu", "cpu,0", "0,", "-1"])
def test_what_can_never_be_a_card_is_a_config_error(device):
    with pytest.raises(ConfigError, match="`auto`, `cpu`"):
        choose_device(device, box(RTX))


def test_a_card_that_is_passed_over_is_left_out_by_name():
    choice = choose_device("auto", box(RTX, RADEON))
    assert (choice.cards, choice.names, choice.problem) == ((RTX,), (RTX.pci_address,), None)
