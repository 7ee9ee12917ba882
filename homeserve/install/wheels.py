"""Take an engine from llama-cpp-python's GPU wheels. They lack RPC, and some suit only certain CPUs."""

import os
import re
import shutil
import zipfile
import zlib
from functools import partial
from pathlib import Path

from homeserve.install.box import Box, rocm_dir
from homeserve.install.candidate import Candidate, Engine, Version, dotted, is_engine_library
from homeserve.install.system import UnavailableError, has_library
from homeserve.install.web import Web
from homeserve.llama.pins import BINDINGS_VERSION

WHEEL_INDEX = "https://abetlen.github.io/llama-cpp-python/whl"
CUDA_WHEELS: dict[Version, tuple[Version, Version]] = {
    (13, 2): ((7, 5), (99, 0)),
    (13, 0): ((7, 5), (99, 0)),
    **dict.fromkeys([(12, 5), (12, 4), (12, 3), (12, 2), (12, 1)], ((6, 0), (99, 0))),
    (11, 8): ((6, 0), (8, 9)),
}
"""The CUDA versions that there are wheels for, with the compute capabilities that each runs on."""
_LAST_MINOR = {11: 8, 12: 9, 13: 5}
_HIP = "libamdhip64.so.7"
_RUNTIME_LIBRARY = re.compile(r"lib(cudart|cublas|cublasLt)\.so")


def wheel_candidates(engine: Engine, box: Box, web: Web) -> list[Candidate]:
    """List the wheels to try, best first. The CPU wheel is not one: it is built for old processors."""

    def candidate(flavour: str, runtime: Version | None = None) -> Candidate:
        name = f"wheel-{flavour}" + (f"-runtime-{dotted(runtime)}" if runtime else "")
        title = f"llama-cpp-python's {flavour} wheel"
        return Candidate(engine, "wheel", name, title, partial(_fetch, flavour, runtime, title, web))

    if engine != "cuda":
        return [candidate(flavour) for flavour in {"rocm": ["rocm72"], "vulkan": ["vulkan"]}.get(engine, [])]
    driver = box.cuda or (0, 0)
    return [
        # The runtime follows the driver, not the wheel: an RTX 50 needs cuBLAS 12.8 under a cu125 wheel too.
        candidate(f"cu{major}{minor}", min(driver, (major, _LAST_MINOR[major])))
        for (major, minor), (oldest, newest) in CUDA_WHEELS.items()
        if (major, minor) <= driver and all(oldest <= each <= newest for each in box.capabilities)
    ]


def _fetch(flavour: str, runtime: Version | None, title: str, web: Web, libraries: Path, work: Path) -> None:
    if flavour == "rocm72" and not (has_library(_HIP) or any(rocm_dir().glob(f"lib*/{_HIP}"))):
        raise UnavailableError(f"It needs ROCm 7 from AMD's own packages, and {_HIP} is not here.")
    published = web.wheels(
        f"{(os.environ.get('ENGINE_INDEX') or WHEEL_INDEX).rstrip('/')}/{flavour}", "llama-cpp-python"
    )
    if not (link := published.get(tuple(map(int, BINDINGS_VERSION.split("."))))):
        raise UnavailableError(f"It is not published for version {BINDINGS_VERSION}.")
    links = [link]
    if runtime:
        # Fetch NVIDIA's libraries even if they are found here, as only this shell may be able to find them.
        suffix = f"-cu{runtime[0]}" if runtime[0] < 13 else ""
        bound = (11, 11) if runtime[0] == 11 else runtime  # CUDA 11.8's cuBLAS is numbered 11.11
        links += [web.newest_on_pypi(f"nvidia-{name}{suffix}", bound) for name in ("cuda-runtime", "cublas")]
    for wheel in web.download(links, work, title):
        try:
            _unpack(wheel, libraries)
        except (zipfile.BadZipFile, zlib.error):
            wheel.unlink()
            raise UnavailableError(f"{wheel.name} is not a whole wheel, so it was discarded.") from None


def _is_wanted(path: Path) -> bool:
    """Return whether to unpack this file: an engine library, a dependency of one, or CUDA's runtime."""
    if path.parts[0] == "nvidia":
        return bool(_RUNTIME_LIBRARY.match(path.name))
    return path.parent.as_posix() in ("llama_cpp/lib", "llama_cpp_python.libs") and is_engine_library(
        path.name
    )


def _unpack(wheel: Path, libraries: Path) -> None:
    """Unpack the libraries. A wheel has each under three names, and the copies become links again."""
    first_names: dict[tuple[int, int], str] = {}
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            if not _is_wanted(path := Path(member.filename)) or (libraries / path.name).exists():
                continue
            first = first_names.setdefault((member.CRC, member.file_size), path.name)
            if first != path.name:
                (libraries / path.name).symlink_to(first)
                continue
            with archive.open(member) as content, (libraries / path.name).open("wb") as library:
                shutil.copyfileobj(content, library)
