"""What model lists say about a model."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from homeserve.models.header import Header
from homeserve.values.jobs import REQUEST_CLASSES


@dataclass(frozen=True, slots=True)
class ModelListing:
    name: str
    context_tokens: int
    """What one conversation may hold here, which is what a client needs; not the trained length."""
    architecture: str
    parameters: int
    quantization: str
    file_bytes: int
    modified_at: datetime
    metadata: dict[str, str | float]
    """The header's plain values."""

    @classmethod
    def of(cls, name: str, header: Header, path: Path, context_tokens: int) -> Self:
        prefixes = ("general.", f"{header.architecture}.")
        return cls(
            name=name,
            context_tokens=context_tokens,
            architecture=header.architecture,
            parameters=sum(math.prod(tensor.shape) for tensor in header.tensors),
            quantization=header.main_tensor_type,
            file_bytes=header.file_bytes,
            modified_at=datetime.fromtimestamp(path.stat().st_mtime, UTC),
            metadata={
                key: value
                for key, value in header.metadata.items()
                if key.startswith(prefixes) and isinstance(value, str | int | float)
            },
        )

    def names(self, aliases: tuple[str, ...]) -> list[str]:
        """The plain name first, since apps preselect the first. Each class is a model to pick."""
        by_class = (f"{self.name}:{request_class}" for request_class in REQUEST_CLASSES)
        return list(dict.fromkeys([self.name, *by_class, *aliases]))
