"""Resumable downloads, with retries and checksums. A file gets its final name only once it is complete."""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Protocol

import httpx

from homeserve.models.errors import ChecksumError, ModelError, UnreachableError
from homeserve.models.progress import Progress
from homeserve.values.text import format_bytes, format_duration

RETRY_DELAYS_S = (1.0, 3.0, 8.0, 20.0, 30.0, 60.0)
"""The delays after consecutive failures. Together they outlast a router's restart."""
LONGEST_WAIT_S = 15 * 60
"""The most to wait in all. The hub's rate limits last five minutes."""
LONGEST_UNSEEN_WAIT_S = 15
LOCK_POLL_S = 0.2
KEEP_FREE_BYTES = 64 * 1024**2


class Backoff:
    """Waits between retries. Without a `progress` to show it on, it refuses a long wait."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress
        self._delays_s = iter(RETRY_DELAYS_S)
        self._left_s: float = LONGEST_WAIT_S if progress else LONGEST_UNSEEN_WAIT_S

    def wait_after(self, error: UnreachableError) -> bool:
        """Sleep before the next attempt and return True, or return False to give up."""
        if (usual_s := next(self._delays_s, None)) is None:
            return False
        wait_s = usual_s if error.retry_after_s is None else error.retry_after_s
        if wait_s > self._left_s:
            return False
        self._left_s -= wait_s
        cause = "a failed request" if error.retry_after_s is None else "a rate limit"
        # Report every second, so that the user can cancel and systemd sees signs of life.
        for second in range(int(wait_s) + 1):
            if self._progress:
                self._progress(f"Waiting {format_duration(wait_s)} after {cause}", second, 0)
            time.sleep(min(1, wait_s - second))
        return True


class RemoteFile(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def size_bytes(self) -> int: ...
    @property
    def version(self) -> str: ...
    @property
    def sha256(self) -> str | None: ...

    def stream(self, offset: int, count: int) -> Iterator[bytes]:
        """Yield exactly `count` bytes, or raise UnreachableError."""


def range_header(offset: int, count: int) -> dict[str, str]:
    return {"Range": f"bytes={offset}-{offset + count - 1}"}


def read_range(response: httpx.Response, offset: int, count: int) -> Iterator[bytes]:
    """Yield the requested range of a response, even if a mirror ignored `Range` and sent the whole file."""
    unwanted = 0 if response.status_code == 206 else offset
    for chunk in response.iter_bytes():
        piece = chunk[unwanted : unwanted + count]
        unwanted, count = max(0, unwanted - len(chunk)), count - len(piece)
        if piece:
            yield piece
        if count == 0 and response.status_code != 206:
            return
    if count:
        raise httpx.ReadError("the transfer ended early")


@contextmanager
def lock_folder(folder: Path, progress: Progress, what: str = "model") -> Iterator[int]:
    """Lock a download folder and yield the lock's descriptor. Disk errors inside become ModelError."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / ".lock").open("a") as lock:
            while not try_lock(lock.fileno()):
                progress(f"Waiting for another download of this {what}", 0, 0)
                time.sleep(LOCK_POLL_S)
            yield lock.fileno()
    except OSError as error:
        raise ModelError(
            f"Cannot write the {what} to {folder}: {error.strerror or error}. "
            "Make room there or mend its permissions, then try again."
        ) from None


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def download_files(
    files: Sequence[RemoteFile], folder: Path, label: str, progress: Progress, extra_bytes: int = 0
) -> None:
    """Download the files that a locked `folder` lacks. `extra_bytes` must be free on the disk as well."""
    total_bytes = sum(file.size_bytes for file in files)
    partials = {file: find_partial(file, folder) for file in files if not (folder / file.name).exists()}
    missing_bytes = sum(file.size_bytes - partial.stat().st_size for file, partial in partials.items())
    check_room(folder, missing_bytes + extra_bytes)
    done_bytes = total_bytes - missing_bytes
    progress(label, done_bytes, total_bytes)
    for file, partial in partials.items():
        digest = digest_so_far(partial, progress)
        with partial.open("ab") as output:
            for chunk in remaining_chunks(file, output, progress):
                output.write(chunk)
                digest.update(chunk)
                done_bytes += len(chunk)
                progress(label, done_bytes, total_bytes)
        if file.sha256 not in (None, digest.hexdigest()):
            partial.unlink()
            raise ChecksumError(f"{file} did not match its checksum, so it was discarded. Try again.")
        publish(partial, folder / file.name)


def digest_so_far(partial: Path, progress: Progress) -> "hashlib._Hash":
    """Hash what is already on disk, reporting progress, since a large file can take minutes."""
    digest, size_bytes = hashlib.sha256(), partial.stat().st_size
    with partial.open("rb") as earlier:
        while chunk := earlier.read(2**20):
            digest.update(chunk)
            progress("Checking what was downloaded before", earlier.tell(), size_bytes)
    return digest


def find_partial(file: RemoteFile, folder: Path) -> Path:
    """Return the `.part` file to append to, and delete any left from another version of the file."""
    version = hashlib.sha256(f"{file.version} {file.size_bytes}".encode()).hexdigest()[:12]
    partial = folder / f"{file.name}.{version}.part"
    for other in folder.glob("*.part"):
        if other.name.startswith(f"{file.name}.") and (
            other != partial or other.stat().st_size > file.size_bytes
        ):
            other.unlink()
    partial.touch()
    return partial


def check_room(folder: Path, needed_bytes: int) -> None:
    free_bytes = shutil.disk_usage(folder).free
    if needed_bytes + KEEP_FREE_BYTES > free_bytes:
        raise ModelError(
            f"This download needs {format_bytes(needed_bytes + KEEP_FREE_BYTES)} more in {folder}, and "
            f"{format_bytes(free_bytes)} is free. Make room there, or choose a smaller one."
        )


def remaining_chunks(file: RemoteFile, output: BinaryIO, progress: Progress) -> Iterator[bytes]:
    """Yield the bytes that `output` lacks, reconnecting with backoff. Any progress resets the backoff."""
    backoff = Backoff(progress)
    while (offset := output.tell()) < file.size_bytes:
        try:
            yield from file.stream(offset, file.size_bytes - offset)
        except UnreachableError as error:
            if output.tell() > offset:
                backoff = Backoff(progress)
            elif not backoff.wait_after(error):
                raise type(error)(f"{error} The download will resume where it stopped.") from None


def publish(partial: Path, final: Path) -> None:
    """Rename a finished file to its final name, syncing first so that a power cut cannot truncate it."""
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.replace(final)
