"""What the owner asks for, and one way of getting it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from homeserve.hardware.build import BACKEND_NAMES

BINDINGS_VERSION = "0.3.38"
"""Of llama-cpp-python. Its structs fit one revision of llama.cpp, which every route must deliver."""

Engine: TypeAlias = Literal["cpu", "cuda", "rocm", "vulkan"]
Route: TypeAlias = Literal["release", "wheel", "compiled", "other"]
Version: TypeAlias = tuple[int, int]


@dataclass(frozen=True, slots=True)
class InstallRequest:
    engine: Engine | Literal["auto"] | None = None
    """None repeats the last request."""
    cmake_args: str = ""
    compile: bool = False
    portable: bool = False
    """For any processor of this architecture, rather than this box's."""
    no_device: bool = False
    """The card and its driver are elsewhere, as while a container image is built."""
    rpc: bool = False
    retry: bool = False


@dataclass(frozen=True, slots=True)
class Candidate:
    engine: Engine
    route: Route
    name: str
    """Its folder in the cache. It differs whenever the files would."""
    title: str
    obtain: Callable[[Path, Path], None]
    """Fills the first folder with libraries, or raises UnavailableError. The second keeps unfinished work."""


def engine_name(engine: Engine) -> str:
    return "CPU" if engine == "cpu" else BACKEND_NAMES[engine]


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def is_engine_library(name: str) -> bool:
    """Builds also hold programs, and `libllama-common` and the like, which only those programs load."""
    return name.startswith("lib") and ".so" in name and not name.startswith("libllama-")
