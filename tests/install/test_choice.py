"""Which engine, and which build of it, suits which box."""

import pytest

from homeserve.install import releases
from homeserve.install.box import Box, choose_engine
from homeserve.install.candidate import InstallRequest
from homeserve.install.compiled import cmake_flags, compiled_candidate
from homeserve.install.wheels import wheel_candidates
from tests.support.boxes import box, card

RTX = card(compute_capability=(8, 6))
GTX_750 = card(2, name="GTX 750", pci_address="0000:02:00.0", compute_capability=(5, 0))
GTX_1080 = card(8, name="GTX 1080", pci_address="0000:02:00.0", compute_capability=(6, 1))
SICK = card(problem="The driver has lost this card.", pci_address="0000:05:00.0")
RADEON = card(name="Radeon RX 7800 XT", vendor="amd", pci_address="0000:03:00.0")
APU = card(0.5, name="Radeon 780M", vendor="amd", unified=True, compute_units=12)
N100 = card(0, name="Intel UHD", vendor="intel", unified=True)


def with_cards(*cards, cuda=None, device="auto"):
    return Box(box(*cards), device, cuda, glibc=(2, 39))


@pytest.mark.parametrize(
    ("where", "engine"),
    [
        (with_cards(), "cpu"),
        (with_cards(RTX, cuda=(12, 4)), "cuda"),
        (with_cards(SICK), "cpu"),
        (with_cards(SICK, RTX, cuda=(12, 4)), "cuda"),
        (with_cards(RADEON), "vulkan"),
        (with_cards(RTX, RADEON, cuda=(12, 4), device="03:00.0"), "vulkan"),
        (with_cards(RTX, cuda=(12, 4), device="CUDA0"), "cuda"),
        (with_cards(RADEON, device="09:00.0"), "vulkan"),
        (with_cards(N100), "cpu"),
        (with_cards(N100, device="0"), "vulkan"),
        (with_cards(APU), "cpu"),
        (with_cards(APU.model_copy(update={"compute_units": 40})), "vulkan"),
        (with_cards(card(96, vendor="amd", unified=True)), "vulkan"),
    ],
)
def test_the_engine_follows_the_driver(where, engine):
    assert choose_engine(where)[0] == engine


@pytest.mark.parametrize(
    ("where", "release", "wheel"),
    [
        (with_cards(RTX, cuda=(13, 1)), "cuda-13.5-x64", "cu130-runtime-13.1"),
        (with_cards(RTX, cuda=(12, 4)), "cuda-12.8-x64", "cu124-runtime-12.4"),
        (with_cards(RTX, cuda=(12, 2)), None, "cu122-runtime-12.2"),
        (with_cards(RTX, GTX_750, cuda=(13, 0)), "cuda-13.5-x64", "cu130-runtime-13.0"),
        (with_cards(RTX, GTX_1080, cuda=(13, 0)), "cuda-12.8-x64", "cu125-runtime-12.9"),
        (with_cards(RTX, GTX_1080, cuda=(13, 0), device="0"), "cuda-13.5-x64", "cu130-runtime-13.0"),
        (with_cards(card(compute_capability=(12, 0)), cuda=(12, 8)), "cuda-12.8-x64", "cu125-runtime-12.8"),
        (with_cards(card(compute_capability=(7, 5)), cuda=(12, 0)), None, "cu118-runtime-11.8"),
        (with_cards(GTX_750, cuda=(12, 8)), "cuda-12.8-x64", None),
    ],
)
def test_a_cuda_build_suits_the_driver_and_the_cards_that_will_be_used(where, release, wheel):
    suited = (each for each in releases.PINNED if each.cuda and not releases.mismatch(each, where))
    assert next((each.flavour for each in suited), None) == release
    assert next((each.name[6:] for each in wheel_candidates("cuda", where, None)), None) == wheel


def test_a_compile_targets_the_cards_that_will_be_used_and_the_owner_has_the_last_word():
    flags = cmake_flags(
        "cuda", InstallRequest(cmake_args="-DGGML_RPC=OFF '-DA=b c'"), with_cards(RTX, GTX_750)
    )
    assert flags[-3:] == ["-DCMAKE_CUDA_ARCHITECTURES=86-real", "-DGGML_RPC=OFF", "-DA=b c"]


@pytest.mark.parametrize(("cuda", "compressed"), [((12, 2), False), ((12, 4), True)])
def test_a_compile_compresses_kernels_only_for_a_driver_that_can_read_them(cuda, compressed):
    flags = cmake_flags("cuda", InstallRequest(), with_cards(RTX, cuda=cuda))
    assert ("-DGGML_CUDA_COMPRESSION_MODE=default" not in flags) == compressed


def test_a_compiled_engine_is_reused_only_for_the_same_build(monkeypatch):
    def name(engine="cpu", cards=(RTX,), **request):
        return compiled_candidate(engine, InstallRequest(**request), with_cards(*cards), None).name

    assert name() == name(cards=()) == name(rpc=True)
    names = {name(), name("cuda"), name("cuda", [GTX_1080]), name(cmake_args="-DX=1"), name(portable=True)}
    monkeypatch.setattr("homeserve.install.compiled.describe_cpu", lambda: "another processor")
    assert len(names | {name(), name(portable=True)}) == 6
