"""The installer's data types: the owner's request, and a candidate engine that may satisfy it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from homeserve.hardware.build import BACKEND_NAMES

Engine: TypeAlias = Literal["cpu", "cuda", "rocm", "vulkan"]
Route: TypeAlias = Literal["release", "wheel", "compiled", "other"]
Version: TypeAlias = tuple[int, int]


@dataclass(frozen=True, slots=True)
class InstallRequest:
    engine: Engine | Literal["auto"] | None = None
    """The kind of engine to install. None means the same as last time."""
    cmake_args: str = ""
    compile: bool = False
    portable: bool = False
    """Build for any processor of this architecture, rather than for this box's."""
    no_device: bool = False
    """Do not look for the card or its driver, as while a container image is built."""
    rpc: bool = False
    retry: bool = False


@dataclass(frozen=True, slots=True)
class Candidate:
    engine: Engine
    route: Route
    name: str
    """The name of its folder in the cache, which differs whenever the files would."""
    title: str
    obtain: Callable[[Path, Path], None]
    """Puts the libraries in the first folder, working in the second, or raises UnavailableError."""


def engine_name(engine: Engine) -> str:
    return "CPU" if engine == "cpu" else BACKEND_NAMES[engine]


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def is_engine_library(name: str) -> bool:
    """Return whether homeserve loads this file. Only llama.cpp's programs need `libllama-common`."""
    return name.startswith("lib") and ".so" in name and not name.startswith("libllama-")
