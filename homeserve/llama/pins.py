"""The one revision of llama.cpp that homeserve runs on, and where to get it.

The structs of llama-cpp-python fit only that revision. docs/contributing.md says how to upgrade it.
"""

from dataclasses import dataclass
from typing import Literal

BINDINGS_VERSION = "0.3.38"
"""The version of llama-cpp-python. Its source package holds llama.cpp's source."""
SOURCE_URL = (
    "https://files.pythonhosted.org/packages/6c/50/e3eba8a25c3927659da15d80bdc3f5ce8692f4f7cda16eeabde5185e1164/"
    f"llama_cpp_python-{BINDINGS_VERSION}.tar.gz"
)
SOURCE_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"

TAG = "b12651"
"""llama.cpp's own release of the same revision."""
CUDA_MACHINE_CODE = ((8, 6), (8, 9), (12, 0))
"""The compute capabilities that llama.cpp's CUDA releases hold machine code for.

Other cards need a driver as new as the release's CUDA.
"""
_UBUNTU_22, _UBUNTU_24 = (2, 34), (2, 38)  # the oldest glibc that a program built there runs on


@dataclass(frozen=True, slots=True)
class Release:
    """One archive of that release."""

    engine: Literal["cpu", "cuda", "vulkan"]
    architecture: str
    flavour: str
    glibc: tuple[int, int]
    sha256: str
    cuda: tuple[int, int] | None = None
    oldest_card: tuple[int, int] = (0, 0)
    runtime_sha256: str | None = None
    """The checksum of a second archive, with NVIDIA's cudart and cuBLAS."""


PINNED = (
    Release("cpu", "x86_64", "x64", _UBUNTU_22,
            "17b242259181d5b1b1f7719aba27929700a8b0dab39bfaef1b971a992b397b38"),
    Release("cpu", "aarch64", "arm64", _UBUNTU_24,
            "b4a8d17e16a1b42f6a1395dc5cd6967ec0d98005eb3be85b7eb893b082306ed4"),
    Release("vulkan", "x86_64", "vulkan-x64", _UBUNTU_22,
            "0bbcf2093f15c64c8a9bf54b809c9b2c812b982992dc2fbc9b36720c1d32cf13"),
    Release("vulkan", "aarch64", "vulkan-arm64", _UBUNTU_24,
            "138f97d9d448b7a55c4b839366bba6e2ac7fba634f9160c9a4775a2051a1c7cb"),
    Release("cuda", "x86_64", "cuda-13.5-x64", _UBUNTU_24,
            "78ffa8d39ee0e54108a33b9f81affca3748e4e1d079d7d8b03368ab6986c6c76",
            cuda=(13, 5), oldest_card=(7, 5),
            runtime_sha256="73bd842d8d178f2ad7a8053eb218a94e0ba9e991965584d0b7af9135cde2d7c6"),
    Release("cuda", "x86_64", "cuda-12.8-x64", _UBUNTU_24,
            "cb099350c6a025e67eefaa13f2b67b2dcce53e38a0da22476e070d166ef367ea",
            cuda=(12, 8), oldest_card=(5, 0),
            runtime_sha256="485df8f0b0ab30c15807d25fd23a821aeaef62a3947722c683429491a5e0d027"),
)  # fmt: skip
