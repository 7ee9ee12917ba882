"""Which files the system service's sandbox hides, and so must be told to let through."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import homeserve

HIDDEN_FOLDERS = tuple(map(Path, ("/home", "/root", "/run/user", "/tmp", "/var/tmp")))
"""The folders that the unit's ProtectHome and PrivateTmp hide from the system service."""
MAX_LINKS = 40


def program_paths() -> list[Path]:
    """Return the paths that homeserve needs to run: the interpreter, its libraries and this package."""
    package_parent = Path(homeserve.__file__).parents[1]
    return [Path(sys.executable), Path(sys.prefix), Path(sys.base_prefix), package_parent]


def hidden_paths(needed: Iterable[Path]) -> list[Path]:
    """Return the fewest paths to bind into the sandbox so that each needed file can be opened.

    A bound path's parents are made afresh in the sandbox, so a private home is no obstacle.
    """
    # Where /home is a link, as on many a NAS, systemd hides its target.
    folders = {*HIDDEN_FOLDERS, *(Path(os.path.realpath(folder)) for folder in HIDDEN_FOLDERS)}
    hidden = {
        name
        for path in needed
        for name in _names_on_the_way(path)
        if any(name.is_relative_to(folder) for folder in folders)
    }
    return sorted(name for name in hidden if hidden.isdisjoint(name.parents))


def _names_on_the_way(path: Path) -> Iterator[Path]:
    yield Path(os.path.realpath(path))
    for _ in range(MAX_LINKS):
        yield path
        if not os.path.islink(path):  # noqa: PTH114 (Path.is_symlink raises in a folder we may not enter)
            return
        path = Path(os.path.normpath(path.parent.resolve() / path.readlink()))
