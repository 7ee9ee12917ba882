"""These tests use the box's card if the engine was built for one, and otherwise a lent CPU."""

import contextlib
from dataclasses import dataclass

import pytest

from homeserve.hardware.build import installed_backends
from homeserve.values.engine import Placement
from tests.support.lender import Lender
from tests.support.shaped import Vocabulary, write_shape


@dataclass(frozen=True)
class Devices:
    card: bool
    remote: tuple[str, ...]

    def placement(self, **more):
        return Placement(gpu=self.card, remote=self.remote, **more)

    def settings(self, **gpu):
        return {"device": "auto" if self.card else "cpu", "gpu": {"remote": list(self.remote), **gpu}}


@contextlib.contextmanager
def lending(tmp_path_factory):
    lender = Lender(tmp_path_factory.mktemp("lender"))
    try:
        yield lender
    finally:
        lender.stop()


@pytest.fixture
def lender(tmp_path_factory):
    with lending(tmp_path_factory) as started:
        yield started


@pytest.fixture(scope="session")
def one_device(tmp_path_factory):
    if installed_backends():
        yield Devices(True, ())
    else:
        with lending(tmp_path_factory) as started:
            yield Devices(False, (started.address,))


@pytest.fixture(scope="session")
def two_devices(one_device, tmp_path_factory):
    with lending(tmp_path_factory) as second:
        yield Devices(one_device.card, (*one_device.remote, second.address))


@pytest.fixture(scope="session")
def tiny_experts(tmp_path_factory):
    return write_shape("tiny-experts", tmp_path_factory.mktemp("models") / "tiny-experts.gguf", Vocabulary())
