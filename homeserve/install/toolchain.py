"""Find the compilers, CMake and Ninja that build an engine, and fetch the last two if they are missing."""

import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

from homeserve.install import system
from homeserve.install.box import rocm_dir
from homeserve.install.candidate import Engine, Version, dotted
from homeserve.install.system import UnavailableError
from homeserve.install.web import Web

OLDEST_CMAKE = (3, 21)
OLDEST_ROCM = (6, 3)
OLDEST_VULKAN_HEADERS = 272
"""The oldest revision of Vulkan 1.3 that has the layer settings, which llama.cpp uses."""
_TOOLKIT_VARIABLE = "CUDAToolkit_ROOT"
_NEWEST_FETCHED = {"cmake": (4, 1), "ninja": (1, 13)}


def find_compilers(engine: Engine, capabilities: list[Version], cmake_args: str) -> dict[str, str]:
    """Check that the compilers exist, and return the environment variables that lead CMake to them."""
    for variable, default in (("CC", "cc"), ("CXX", "c++")):
        if not shutil.which((os.environ.get(variable, "").split() or [default])[0]):
            raise system.COMPILER.missing()
    if engine == "cuda" and "CMAKE_CUDA_COMPILER" not in cmake_args:
        nvcc = os.environ.get("CUDACXX") or _find_program("nvcc", "/usr/local/cuda/bin", "/opt/cuda/bin")
        if not nvcc:
            raise system.CUDA_TOOLKIT.missing()
        if "CMAKE_CUDA_ARCHITECTURES" not in cmake_args:
            _require_targets(nvcc, capabilities)
        # CMake looks for the libraries by itself, and would take another toolkit's.
        toolkit = Path(shutil.which(nvcc) or nvcc).resolve().parent.parent
        return {"CUDACXX": nvcc, _TOOLKIT_VARIABLE: os.environ.get(_TOOLKIT_VARIABLE) or str(toolkit)}
    if engine == "rocm":
        hipconfig = _find_program("hipconfig", str(rocm_dir() / "bin"))
        if not hipconfig or _version_of(hipconfig) < OLDEST_ROCM:
            found = dotted(_version_of(hipconfig)) if hipconfig else "none"
            raise UnavailableError(
                f"It needs ROCm {dotted(OLDEST_ROCM)} or newer, and this box has {found}. Install AMD's "
                "rocm-hip-sdk, not a distribution's older one, or run `homeserve engine install vulkan`."
            )
    if engine == "vulkan" and "GLSLC" not in cmake_args:
        prefixes = os.pathsep.join(os.environ.get(name, "") for name in ("VULKAN_SDK", "CMAKE_PREFIX_PATH"))
        if not _find_program("glslc", *(f"{prefix}/bin" for prefix in prefixes.split(os.pathsep) if prefix)):
            raise system.VULKAN_TOOLKIT.missing()
    return {}


def _require_targets(nvcc: str, capabilities: list[Version]) -> None:
    targets = _output_of(nvcc, "--list-gpu-arch").split()
    for major, minor in capabilities:
        if targets and f"compute_{major}{minor}" not in targets:
            raise UnavailableError(
                f"{nvcc} cannot compile for this card (compute capability {major}.{minor}). An RTX 50 needs "
                "CUDA 12.8 or newer, and a GTX 10 or older needs CUDA 12. CUDACXX names another nvcc."
            )


def cuda_library_folders(build: Path) -> list[str]:
    """Return the folders of the CUDA libraries that CMake found. It leaves them out of the RPATH."""
    libraries = (_found_by_cmake(build, f"CUDA_{name}_LIBRARY") for name in ("cudart", "cublas"))
    return sorted({str(Path(library).parent) for library in libraries if library})


def _found_by_cmake(build: Path, name: str) -> str | None:
    found = re.search(rf"^{name}:\w+=(/.+)$", (build / "CMakeCache.txt").read_text(), re.MULTILINE)
    return found[1] if found else None


def require_vulkan_headers(build: Path) -> None:
    """Raise if the Vulkan headers that CMake found are too old, before the slow shaders are compiled."""
    if not (folder := _found_by_cmake(build, "Vulkan_INCLUDE_DIR")):
        return
    text = Path(folder, "vulkan/vulkan_core.h").read_text()
    found = re.search(r"#define VK_HEADER_VERSION (\d+)", text)
    if found and int(found[1]) < OLDEST_VULKAN_HEADERS:
        (build / "CMakeCache.txt").unlink()  # or CMake would reuse these headers next time
        raise UnavailableError(
            f"It needs Vulkan's headers 1.3.{OLDEST_VULKAN_HEADERS} or newer, and those in {folder} are "
            f"revision {found[1]}, as in Debian 12. Unpack LunarG's Vulkan SDK and set VULKAN_SDK to it."
        )


def find_cmake(web: Web, folder: Path) -> str:
    found = shutil.which("cmake")
    return found if found and _version_of(found) >= OLDEST_CMAKE else _fetch_program("cmake", web, folder)


def generator_flags(web: Web, folder: Path) -> list[str]:
    ninja = shutil.which("ninja")
    if not ninja and shutil.which("make"):
        return ["-GUnix Makefiles"]
    return ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja or _fetch_program('ninja', web, folder)}"]


def _fetch_program(name: str, web: Web, folder: Path) -> str:
    """Download a tool's wheel and return the program in it. It is unpacked, as there may be no pip."""
    if not (unpacked := folder / name).exists():
        [wheel] = web.download([web.newest_on_pypi(name, _NEWEST_FETCHED[name])], folder, name)
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(partial := unpacked.with_suffix(".part"))
        for program in (*partial.glob("*/data/bin/*"), *partial.glob("*.data/scripts/*")):
            program.chmod(0o755)
        partial.rename(unpacked)
    return str(next(path for path in unpacked.rglob(name) if path.is_file() and os.access(path, os.X_OK)))


def _find_program(name: str, *folders: str) -> str | None:
    return shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), *folders]))


def _output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout
    except OSError:
        return ""


def _version_of(program: str) -> Version:
    found = re.search(r"(\d+)\.(\d+)", _output_of(program, "--version"))
    return (int(found[1]), int(found[2])) if found else (0, 0)
