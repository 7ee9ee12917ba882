"""The messages between the daemon and its picture children."""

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
    """The inherited descriptor of the file that the rows are written to."""


class LayOut(NamedTuple):
    """Ask for the `Layout` of a picture of this size, which is cheap. The answer may be a RequestError."""

    size: Size


class Encode(NamedTuple):
    """Write a picture's rows to the file. The answer is True or a RequestError."""

    pixels: Pixels
    first_row: int
    layout: Layout
    """The layout that `LayOut` gave. Encoding fails if the result differs."""
