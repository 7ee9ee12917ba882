"""Folders that sit at the top of a checkout and ship inside the wheel."""

from pathlib import Path
from typing import Literal

_PACKAGE = Path(__file__).resolve().parent.parent


def packaged_dir(name: Literal["profiles", "systemd"]) -> Path:
    """Find a data folder: inside the package when installed from a wheel, else at the checkout's top."""
    installed = _PACKAGE / "_data" / name
    return installed if installed.is_dir() else _PACKAGE.parent / name
