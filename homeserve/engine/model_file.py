"""Tell whether the file at a model's path is still the one that was sized and whose vocabulary was read."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from homeserve.values.errors import HomeserveError

_HEAD_BYTES = 32 * 1024**2  # more than the header of the largest vocabulary


@dataclass(frozen=True, slots=True)
class ModelFile:
    """Known by its size and its first bytes, so that restoring it from a backup is no change."""

    path: Path
    size_bytes: int
    checksum: int

    @classmethod
    def read(cls, path: Path) -> Self:
        checksum = 0
        try:
            with path.open("rb") as file:
                while file.tell() < _HEAD_BYTES and (block := file.read(1024**2)):
                    checksum = zlib.crc32(block, checksum)
                return cls(path, file.seek(0, 2), checksum)
        except OSError as error:
            raise HomeserveError(f"Cannot read {path}: {error.strerror}. Put the model back.") from None

    def verify(self) -> None:
        """Each child calls this around its load, so that no two of them ever hold different models."""
        if self.read(self.path) != self:
            raise HomeserveError(
                f"{self.path} has changed since homeserve opened it. Run `homeserve reload` to serve the "
                "new file, or put the old one back."
            )
