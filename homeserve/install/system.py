"""What the installer needs to know of, and ask of, the operating system.

Standard library only: `make` imports this before any package is there.
"""

import ctypes
import platform
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from homeserve.values.errors import HomeserveError

INSTALL_COMMANDS = {"apt": "sudo apt install", "dnf": "sudo dnf install", "pacman": "sudo pacman -S"}
INSTRUCTION_SETS = ("sse", "ssse", "avx", "fma", "f16c", "bmi", "amx", "asimd", "sve", "sme", "i8mm", "bf16")


class UnavailableError(HomeserveError):
    """One candidate engine cannot be had or used on this box. The installer goes on to the next."""


class Prerequisite(NamedTuple):
    """Something that must be installed with the system's package manager, and its package names."""

    what: str
    apt: str
    dnf: str
    pacman: str

    def missing(self) -> UnavailableError:
        tools = [tool for tool in INSTALL_COMMANDS if shutil.which(tool)][:1] or INSTALL_COMMANDS
        commands = " or ".join(f"`{INSTALL_COMMANDS[tool]} {getattr(self, tool)}`" for tool in tools)
        return UnavailableError(f"It needs {self.what}: {commands}.")


VENV = Prerequisite("Python's venv module", f"python3.{sys.version_info.minor}-venv", "python3-pip", "python")
COMPILER = Prerequisite("a C and C++ compiler", "build-essential", "gcc gcc-c++", "base-devel")
OPENMP = Prerequisite("the OpenMP library", "libgomp1", "libgomp", "gcc-libs")
CUDA_DRIVER = Prerequisite(
    "the CUDA part of NVIDIA's driver (libcuda.so.1)", "libcuda1", "xorg-x11-drv-nvidia-cuda", "nvidia-utils"
)
CUDA_TOOLKIT = Prerequisite("the CUDA toolkit (nvcc)", "nvidia-cuda-toolkit", "cuda-toolkit", "cuda")
VULKAN_DRIVER = Prerequisite(
    "Vulkan's loader and driver",
    "libvulkan1 mesa-vulkan-drivers",
    "vulkan-loader mesa-vulkan-drivers",
    "vulkan-icd-loader vulkan-radeon vulkan-intel",
)
VULKAN_TOOLKIT = Prerequisite(
    "Vulkan's shader compiler and headers (newer ones than Debian 12 has)",
    "libvulkan-dev glslc spirv-headers",
    "vulkan-loader-devel glslc spirv-headers-devel",
    "vulkan-headers shaderc spirv-headers",
)


def describe_cpu() -> str:
    """Return the CPU's architecture and instruction sets, which are what a native build depends on."""
    info = Path("/proc/cpuinfo")
    words = info.read_text().split() if info.exists() else []
    return " ".join(
        [platform.machine(), *sorted({word for word in words if word.startswith(INSTRUCTION_SETS)})]
    )


def has_library(name: str) -> bool:
    try:
        ctypes.CDLL(name)
    except OSError:
        return False
    return True


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
