"""The doctor's words on the engine. There is no card here, so the computation's outcome is made up."""

import re

import pytest

from homeserve.config.settings import Settings
from homeserve.doctor.model import check_engine, check_mesa
from homeserve.llama.check import Check, Step
from tests.support.boxes import box, card

ON_CARD = Check((Step("CPU", "", 1, 0.01), Step("CUDA0", "RTX 3060", 1, 0.01)))
NO_CARD = Check(problem="llama.cpp finds none.")


@pytest.mark.parametrize(
    ("device", "machine", "outcome", "pattern"),
    [
        ("auto", box(card()), ON_CARD, r"ok: A CUDA build.* the CPU and CUDA0 \(RTX 3060\)"),
        ("auto", box(card(), backends=()), NO_CARD, "failure: .*CPU build.*engine install cuda"),
        ("auto", box(card(problem="It is not loaded.")), NO_CARD, "failure: .*is not loaded"),
        ("auto", box(backends=("cuda",)), NO_CARD, "failure: .*none is found"),
        ("auto", box(card()), Check(problem="no kernel image."), "failure: .*no kernel.*engine install"),
        ("auto", box(card()), Check(problem="CUDA error: out of memory"), "warning: .*Stop the daemon"),
        ("auto", box(card()), Check(warning="Only with that path."), "warning: Only with"),
        ("cpu", box(card()), Check(), "note: .*unused"),
        ("gpu", box(), Check(), "failure: `device` cannot be"),
    ],
)
def test_the_engine_against_the_driver(device, machine, outcome, pattern, monkeypatch):
    monkeypatch.setattr("homeserve.install.installed.check_engine", lambda placement: outcome)
    monkeypatch.setattr("homeserve.install.installed.read_record", lambda folder: None)
    finding = check_engine(Settings(device=device), machine, None)
    assert re.match(pattern, f"{finding.level}: {finding.message}")


@pytest.mark.parametrize(
    ("mesa", "vendor", "warned"),
    [((22, 3), "amd", True), ((25, 0), "amd", False), ((22, 3), "nvidia", False)],
)
def test_an_old_mesa_is_named_where_it_drives_the_card(mesa, vendor, warned, monkeypatch):
    monkeypatch.setattr("homeserve.doctor.model.mesa_version", lambda: mesa)
    findings = check_mesa(Settings(), box(card(vendor=vendor), backends=("vulkan",)))
    assert ["Mesa 22.3" in finding.message for finding in findings] == [True] * warned
