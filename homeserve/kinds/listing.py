"""A model's entry in the API's lists of models."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from homeserve.models.header import Header

# The values of `general.file_type` for quantizations that mix tensor types. Others are named by their type.
_MIXTURES = {11: "Q3_K_S", 12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M"}


@dataclass(frozen=True, slots=True)
class ModelListing:
    context_tokens: int
    """The most that one conversation may hold on this server, which may be less than the trained length."""
    architecture: str
    parameters: int
    quantization: str
    file_bytes: int
    modified_at: datetime
    metadata: dict[str, str | float]
    """The header's strings and numbers about the model, without the tokenizer's."""

    @classmethod
    def of(cls, header: Header, path: Path, context_tokens: int) -> Self:
        prefixes = ("general.", f"{header.architecture}.")
        file_type = header.metadata.get("general.file_type")
        return cls(
            context_tokens=context_tokens,
            architecture=header.architecture,
            parameters=sum(math.prod(tensor.shape) for tensor in header.tensors),
            quantization=_MIXTURES.get(file_type if type(file_type) is int else 0, header.main_tensor_type),
            file_bytes=header.file_bytes,
            modified_at=datetime.fromtimestamp(path.stat().st_mtime, UTC),
            metadata={
                key: value
                for key, value in header.metadata.items()
                if key.startswith(prefixes) and isinstance(value, str | int | float)
            },
        )
