"""What the daemon and its picture children say to each other."""

from typing import NamedTuple

from homeserve.engine.model_file import ModelFile
from homeserve.values.geometry import Vision
from homeserve.values.pictures import Layout

Size = tuple[int, int]


class Pixels(NamedTuple):
    """The reader's answer to a file: upright, and no larger than any encoder needs."""

    size: Size
    rgb: bytes
    """Empty if only the size was asked for."""


class ReadPicture(NamedTuple):
    file: bytes
    size_only: bool = False


class LoadEncoder(NamedTuple):
    """The encoder's first message. It answers `Loaded` or a HomeserveError."""

    model: ModelFile
    projector: ModelFile
    vision: Vision
    threads: int
    rows_file: int
    """An inherited descriptor."""


class LayOut(NamedTuple):
    """Answered with a `Layout`, which takes no computing, or with a RequestError."""

    size: Size


class Encode(NamedTuple):
    """Answered with True once the rows are in the file, or with a RequestError."""

    pixels: Pixels
    first_row: int
    layout: Layout
    """What it was promised to come to."""


class ProjectorUsage(NamedTuple):
    picture_tokens: int
    size_bytes: int
    """Its weights, and the buffers for a picture of that many tokens."""
    whole: bool
