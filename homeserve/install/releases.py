"""Download llama.cpp's official builds of the pinned revision. They suit any CPU, and include RPC."""

import os
import shutil
import tarfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from homeserve.install import system
from homeserve.install.box import Box
from homeserve.install.candidate import (
    Candidate,
    Engine,
    InstallRequest,
    Version,
    dotted,
    engine_name,
    is_engine_library,
)
from homeserve.install.system import UnavailableError, has_library
from homeserve.install.web import Link, Web

RELEASES = "https://github.com/ggml-org/llama.cpp/releases/download"
TAG = "b12651"
_UBUNTU_22, _UBUNTU_24 = (2, 34), (2, 38)  # the oldest glibc that a program built there runs on
_CUDA_MACHINE_CODE = ((8, 6), (8, 9), (12, 0))
"""The compute capabilities that the builds hold machine code for. Others need a driver that compiles PTX."""
CUDA_THAT_UNPACKS_KERNELS = (12, 4)
"""The oldest CUDA whose driver can read the compressed kernels of llama.cpp's CUDA 12.8 and later builds."""
_DRIVERS = {(12, 4): 550, (12, 8): 570, (13, 0): 580}


@dataclass(frozen=True, slots=True)
class Release:
    engine: Engine
    architecture: str
    flavour: str
    glibc: Version
    sha256: str
    cuda: Version | None = None
    oldest_card: Version = (0, 0)
    runtime_sha256: str | None = None
    """The checksum of a second archive, which holds NVIDIA's cudart and cuBLAS."""

    def links(self) -> list[Link]:
        folder = f"{(os.environ.get('ENGINE_RELEASES') or RELEASES).rstrip('/')}/{TAG}"
        name = f"llama-{TAG}-bin-ubuntu-{self.flavour}.tar.gz"
        runtime = [Link(f"{folder}/cudart-{name}", self.runtime_sha256)] if self.runtime_sha256 else []
        return [Link(f"{folder}/{name}", self.sha256), *runtime]


PINNED = (
    Release(
        "cpu", "x86_64", "x64", _UBUNTU_22, "17b242259181d5b1b1f7719aba27929700a8b0dab39bfaef1b971a992b397b38"
    ),
    Release(
        "cpu",
        "aarch64",
        "arm64",
        _UBUNTU_24,
        "b4a8d17e16a1b42f6a1395dc5cd6967ec0d98005eb3be85b7eb893b082306ed4",
    ),
    Release(
        "vulkan",
        "x86_64",
        "vulkan-x64",
        _UBUNTU_22,
        "0bbcf2093f15c64c8a9bf54b809c9b2c812b982992dc2fbc9b36720c1d32cf13",
    ),
    Release(
        "vulkan",
        "aarch64",
        "vulkan-arm64",
        _UBUNTU_24,
        "138f97d9d448b7a55c4b839366bba6e2ac7fba634f9160c9a4775a2051a1c7cb",
    ),
    Release(
        "cuda",
        "x86_64",
        "cuda-13.5-x64",
        _UBUNTU_24,
        "78ffa8d39ee0e54108a33b9f81affca3748e4e1d079d7d8b03368ab6986c6c76",
        cuda=(13, 5),
        oldest_card=(7, 5),
        runtime_sha256="73bd842d8d178f2ad7a8053eb218a94e0ba9e991965584d0b7af9135cde2d7c6",
    ),
    Release(
        "cuda",
        "x86_64",
        "cuda-12.8-x64",
        _UBUNTU_24,
        "cb099350c6a025e67eefaa13f2b67b2dcce53e38a0da22476e070d166ef367ea",
        cuda=(12, 8),
        oldest_card=(5, 0),
        runtime_sha256="485df8f0b0ab30c15807d25fd23a821aeaef62a3947722c683429491a5e0d027",
    ),
)


def releases_for(engine: Engine, box: Box, no_device: bool) -> list[Release]:
    """List the releases to try, best first. With `no_device`, only the one for the oldest CUDA."""
    releases = [each for each in PINNED if (each.engine, each.architecture) == (engine, box.architecture)]
    return releases[-1:] if no_device else releases


def release_candidates(engine: Engine, request: InstallRequest, box: Box, web: Web) -> list[Candidate]:
    candidates = []
    for release in releases_for(engine, box, request.no_device):
        kind = f"CUDA {dotted(release.cuda)}" if release.cuda else engine_name(engine)
        obtain = partial(_fetch, release, title := f"llama.cpp's {kind} build", request, box, web)
        candidates.append(Candidate(engine, "release", f"release-{release.flavour}", title, obtain))
    return candidates


def mismatch(release: Release, box: Box) -> str | None:
    """Return why this release cannot drive this box's cards, or None if it can."""
    if not (release.cuda and box.cuda):
        return None
    if any(capability < release.oldest_card for capability in box.capabilities):
        return f"It is for cards of compute capability {dotted(release.oldest_card)} and up."
    compiled = all(capability in _CUDA_MACHINE_CODE for capability in box.capabilities)
    needed = max((release.cuda[0], 0), CUDA_THAT_UNPACKS_KERNELS) if compiled else release.cuda
    if box.cuda < needed:
        driver = f"NVIDIA's driver {_DRIVERS[needed]} or newer" if needed in _DRIVERS else "a newer driver"
        return f"It needs {driver}, for CUDA {dotted(needed)}, and this one runs CUDA {dotted(box.cuda)}."
    return None


def _fetch(
    release: Release, title: str, request: InstallRequest, box: Box, web: Web, libraries: Path, work: Path
) -> None:
    if box.glibc < release.glibc:
        found = f"has {dotted(box.glibc)}" if any(box.glibc) else "has another C library"
        raise UnavailableError(f"It needs glibc {dotted(release.glibc)}, and this system {found}.")
    if not request.no_device and (reason := mismatch(release, box)):
        raise UnavailableError(reason)
    if not has_library("libgomp.so.1"):
        raise system.OPENMP.missing()
    for archive in web.download(release.links(), work, title):
        _unpack(archive, libraries)


def _unpack(archive: Path, libraries: Path) -> None:
    with tarfile.open(archive) as package:
        for member in package:
            if not is_engine_library(name := Path(member.name).name):
                continue
            if member.issym():
                (libraries / name).symlink_to(Path(member.linkname).name)
            elif content := package.extractfile(member):
                with (libraries / name).open("wb") as library:
                    shutil.copyfileobj(content, library)
