"""Replace files atomically, and lock them against concurrent edits."""

import contextlib
import fcntl
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a folder while editing a file in it. A lock on the file would be lost when that is replaced."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes, like: Path | None = None, *, private: bool = False) -> None:
    """Replace a file in one step, with the owner and mode of `like` or the old file. Follows symlinks.

    A new file takes its folder's group and permissions, so that the service and its owner can share it.
    A `private` file is for its owner alone.
    """
    path = Path(os.path.realpath(path))
    try:
        model = (like or path).stat()
        mode = stat.S_IMODE(model.st_mode)
    except FileNotFoundError:
        model = path.parent.stat()
        mode = model.st_mode & 0o660
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            for owner in ((-1, model.st_gid), (model.st_uid, -1)):  # only root may give a file away
                with contextlib.suppress(OSError):
                    os.fchown(descriptor, *owner)
            os.fchmod(descriptor, 0o600 if private else mode)
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
