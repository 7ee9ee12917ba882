"""Tell whether the file at a model's path is still the one that was sized and whose vocabulary was read."""

import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from homeserve.models.header import shard_names
from homeserve.values.errors import HomeserveError

_HEAD_BYTES = 32 * 1024**2  # more than the header of the largest vocabulary
_SAMPLES, _SAMPLE_BYTES = 128, 4096


@dataclass(frozen=True, slots=True)
class ModelFile:
    """A model's file, with any further shards. Reading all of it would take minutes, so it is sampled.

    A reload compares every field, and so takes up any file that was written again. `verify` leaves out the
    time, so that a model that is restored from a backup still loads.
    """

    path: Path
    size_bytes: int
    checksum: int
    modified_ns: int

    @classmethod
    def read(cls, path: Path) -> Self:
        size_bytes = checksum = modified_ns = 0
        for shard in map(path.with_name, shard_names(path.name)):
            try:
                with shard.open("rb", buffering=0) as file:
                    stat = os.fstat(file.fileno())
                    while shard == path and file.tell() < _HEAD_BYTES and (block := file.read(1024**2)):
                        checksum = zlib.crc32(block, checksum)
                    for sample in range(1, _SAMPLES + 1):
                        file.seek(max(0, stat.st_size * sample // _SAMPLES - _SAMPLE_BYTES))
                        checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
            except OSError as error:
                raise HomeserveError(f"Cannot read {shard}: {error.strerror}. Put the model back.") from None
            size_bytes, modified_ns = size_bytes + stat.st_size, max(modified_ns, stat.st_mtime_ns)
        return cls(path, size_bytes, checksum, modified_ns)

    def is_untouched(self) -> bool:
        """Say whether the files are there with the same size and time. This reads none of them."""
        try:
            stats = [self.path.with_name(name).stat() for name in shard_names(self.path.name)]
        except OSError:
            return False
        found = sum(stat.st_size for stat in stats), max(stat.st_mtime_ns for stat in stats)
        return found == (self.size_bytes, self.modified_ns)

    def verify(self) -> None:
        """Each child calls this around its load, so that no two of them ever hold different models."""
        found = self.read(self.path)
        if (found.size_bytes, found.checksum) != (self.size_bytes, self.checksum):
            raise HomeserveError(
                f"{self.path} has changed since homeserve opened it. Run `homeserve reload` to serve the "
                "new file, or put the old one back."
            )
