import shutil

import pytest

from homeserve.config.settings import Settings
from homeserve.config.units import GIB
from homeserve.hardware.build import installed_backends
from homeserve.models import discover
from homeserve.models.catalog import read_catalog
from homeserve.models.reference import parse_reference
from homeserve.setup.offers import default_offer, list_offers
from homeserve.sizing import survey
from homeserve.values.engine import Device
from tests.support.boxes import box, card
from tests.support.shaped import SHAPES, write_shape


@pytest.fixture(autouse=True)
def models(monkeypatch, tmp_path):
    monkeypatch.setattr(discover, "candidates", lambda: discover.gguf_files("~/models", tmp_path))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    return tmp_path


def offered(machine, **settings):
    chosen, named = Settings(**{"projector": "off", **settings}), "model" in settings
    offers = list_offers(chosen, machine, named)
    return {offer.name: offer for offer in offers}, default_offer(offers, chosen, named)


def test_the_catalog_holds_hub_references_smallest_first():
    catalog = read_catalog()
    assert all(parse_reference(model.reference) for model in catalog)
    assert list(catalog) == sorted(catalog, key=lambda model: model.bytes_with_drafter)


@pytest.mark.parametrize(
    ("machine", "default", "too_large"),
    [
        (box(card(6)), "Qwen3.5 4B", "Qwen3.5 9B"),
        (box(card(9.5)), "Qwen3.5 9B", "Qwen3.8 27B-IQ3"),
        (box(card(12)), "Gemma 4 12B", "Qwen3.8 27B-IQ3"),
        (box(card(16)), "gpt-oss 20B", "Qwen3.8 27B"),
        (box(card(21), ram_gib=4), "Qwen3.8 27B", "Qwen3.6 35B-A3B"),
        (box(ram_gib=22), "Qwen3.5 4B", "Qwen3.6 35B-A3B"),
        (box(ram_gib=16), "Qwen3.5 4B", "Qwen3.8 27B"),
        (box(ram_gib=1.5), "Starter (SmolLM2 135M)", "Qwen3.5 2B"),
    ],
)
def test_the_default_is_the_largest_with_ample_room(machine, default, too_large):
    offers, chosen = offered(machine)
    assert (chosen.name, offers[too_large].fit) == (default, "too large")


def test_a_small_card_with_much_ram_is_offered_the_mixtures_of_experts():
    offers, chosen = offered(box(card(8), ram_gib=32))
    assert chosen.name == "Qwen3.5 4B"
    assert {name for name, offer in offers.items() if offer.fit == "fits, experts in RAM"} == {
        model.name for model in read_catalog() if model.experts
    }
    assert offered(box(card(8), ram_gib=12))[0]["Qwen3.6 35B-A3B"].fit == "too large"


def test_the_size_of_an_offer_counts_its_drafter():
    assert offered(box())[0]["gpt-oss 20B"].file_bytes == 12_100_000_000 + 921_000_000


@pytest.mark.parametrize(
    ("driver", "gib", "default"),
    [
        (card(12, vendor="intel", free_bytes=None), 12, "Gemma 4 12B"),
        (card(None, vendor="intel"), 16, "gpt-oss 20B"),
        (card(0.5, vendor="amd", unified=True), 62, "Qwen3.6 35B-A3B"),
    ],
    ids=["Arc, size only", "Arc, no reading", "Strix Halo"],
)
def test_the_engine_reads_the_memory_that_a_driver_does_not_report(driver, gib, default, monkeypatch):
    machine = box(driver, ram_gib=124, backends=("vulkan",))
    found = Device("Vulkan0", "a GPU", gib * GIB, gib * GIB, driver.unified, pci_address=driver.pci_address)
    monkeypatch.setattr(survey, "read_devices", lambda placement: (found,))
    assert offered(machine)[1].name == default


@pytest.mark.skipif(bool(installed_backends()), reason="needs an engine that finds no card")
def test_a_card_that_the_engine_cannot_read_either_leaves_the_fit_unknown():
    offers, _ = offered(box(card(None, vendor="intel"), backends=("vulkan",)))
    assert offers["Qwen3.5 9B"].fit == "no reading of memory"


def test_for_photos_the_default_is_one_that_sees():
    offers, chosen = offered(box(card(16)), projector="auto")
    assert (chosen.name, chosen.sees, offers["gpt-oss 20B"].sees) == ("Gemma 4 12B", True, False)


def test_a_model_on_the_box_is_listed_once_and_preferred_to_a_download(models, tiny_dense):
    path = shutil.copy(tiny_dense, models)
    assert offered(box(card(24)))[1].reference == path
    (link := models / ".link").symlink_to(path)
    offers, chosen = offered(box(card(24)), model=str(link))
    assert [offer for offer in offers.values() if offer.place == "here"] == [chosen]


def test_a_configured_model_that_is_gone_is_listed_with_the_reason():
    _, chosen = offered(box(), model="/no/such.gguf")
    assert chosen.fit == "cannot be read"
    assert "/no/such.gguf" in chosen.about


def test_a_file_that_only_ollama_loads_is_marked_and_never_the_default(models):
    write_shape(SHAPES["tiny-hybrid"] | {"rope.dimension_sections": [4, 2, 2]}, models / "patched.gguf")
    offers, chosen = offered(box(card(9.5)))
    assert (offers["patched"].fit, chosen.name) == ("only Ollama can load it", "Qwen3.5 9B")
    assert "Qwen3.5 2B" in offers["patched"].about
