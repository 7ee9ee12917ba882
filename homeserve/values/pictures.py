"""A picture in a prompt.

An encoder turns it into rows that stand in for tokens. They lie in a file in RAM that the worker reads, and
row `n` of that file is the token `~n`. Numbers are never used twice, so no two pictures can share a cache.
"""

from collections.abc import Iterable
from typing import NamedTuple


class Block(NamedTuple):
    """Rows that follow one another. A picture is one, or several tiles with tokens between them."""

    start: int
    rows: int
    columns: int = 0
    """With these its positions form a grid (M-RoPE), and the next token's is only the longer side ahead."""
    whole: bool = False
    """Its rows attend to each other both ways, so they must be computed in one call."""

    @property
    def end(self) -> int:
        return self.start + self.rows

    @property
    def positions(self) -> int:
        return max(self.columns, self.rows // self.columns) if self.columns else self.rows


Layout = tuple[int | Block, ...]
"""The tokens that the model expects around a picture, and its blocks, which start at their numbers in it."""


def lag_at(blocks: Iterable[Block], index: int) -> int:
    """How far the position of a prompt's token is behind its index."""
    return sum(block.rows - block.positions for block in blocks if block.end <= index)


def block_at(blocks: Iterable[Block], index: int) -> Block | None:
    return next((block for block in blocks if block.start <= index < block.end), None)


Size = tuple[int, int]


class Pixels(NamedTuple):
    """The reader's answer to a file: upright, and no larger than any encoder needs."""

    size: Size
    rgb: bytes
    """Empty if only the size was asked for."""


class ProjectorUsage(NamedTuple):
    picture_tokens: int
    size_bytes: int
    """Its weights, and the buffers for a picture of that many tokens."""
    whole: bool
