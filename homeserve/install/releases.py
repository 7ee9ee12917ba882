"""Download llama.cpp's official builds of the pinned revision. They suit any CPU, and include RPC."""

import os
import shutil
import tarfile
from functools import partial
from pathlib import Path

from homeserve.install import system
from homeserve.install.box import Box
from homeserve.install.candidate import (
    Candidate,
    Engine,
    InstallRequest,
    dotted,
    engine_name,
    is_engine_library,
)
from homeserve.install.system import UnavailableError, has_library
from homeserve.install.web import Link, Web
from homeserve.llama.pins import CUDA_MACHINE_CODE, PINNED, TAG, Release

RELEASES = "https://github.com/ggml-org/llama.cpp/releases/download"
CUDA_THAT_UNPACKS_KERNELS = (12, 4)
"""The oldest CUDA whose driver can read the compressed kernels of llama.cpp's CUDA 12.8 and later builds."""
_DRIVERS = {(12, 4): 550, (12, 8): 570, (13, 0): 580}


def _links(release: Release) -> list[Link]:
    folder = f"{(os.environ.get('ENGINE_RELEASES') or RELEASES).rstrip('/')}/{TAG}"
    name = f"llama-{TAG}-bin-ubuntu-{release.flavour}.tar.gz"
    runtime = [Link(f"{folder}/cudart-{name}", release.runtime_sha256)] if release.runtime_sha256 else []
    return [Link(f"{folder}/{name}", release.sha256), *runtime]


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
    compiled = all(capability in CUDA_MACHINE_CODE for capability in box.capabilities)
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
    for archive in web.download(_links(release), work, title):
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
