"""The messages between an `EmbeddingEngine` and its child, which embeds or reranks."""

from typing import NamedTuple

from homeserve.models.model_file import ModelFile
from homeserve.values.engine import EngineParams


class LoadEmbedder(NamedTuple):
    """The first message. The child answers `Loaded` or a HomeserveError."""

    model: ModelFile
    params: EngineParams
    reranks: bool


class Input(NamedTuple):
    """One text to embed or score. The child answers each list of these with one `Computed`."""

    text: str
    query: str = ""
    """What a reranker scores the text against."""
    truncate: bool = False
    """Whether it may lose its end if it is longer than the context."""
    dimensions: int | None = None
    unit_length: bool = True


class Output(NamedTuple):
    tokens: int
    values: bytes | None
    """A vector, or one raw score, in float32. None if the input is too long and may not be cut."""
    truncated: bool


class Computed(NamedTuple):
    outputs: list[Output]
    duration_s: float
