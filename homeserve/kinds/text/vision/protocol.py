"""What the daemon and its picture children say to each other."""

from typing import NamedTuple

from homeserve.models.model_file import ModelFile
from homeserve.values.engine import Vision
from homeserve.values.pictures import Layout, Pixels, Size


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
