"""How a picture appears in a prompt.

The encoder turns a picture into rows of embeddings that take the place of tokens. They are kept in a file in
RAM that the worker reads, and row `n` of that file is the token `~n`. Row numbers are never used twice, so
the cache cannot mistake one picture for another.
"""

from collections.abc import Iterable
from typing import NamedTuple


class Block(NamedTuple):
    """Consecutive rows of one picture. A picture is one block, or several tiles with tokens between them."""

    start: int
    rows: int
    columns: int = 0
    """If set, its rows form a grid this wide (M-RoPE), which takes as many positions as its longer side."""
    whole: bool = False
    """Its rows attend to each other in both directions, so they must be computed in one step."""

    @property
    def end(self) -> int:
        return self.start + self.rows

    @property
    def positions(self) -> int:
        return max(self.columns, self.rows // self.columns) if self.columns else self.rows


Layout = tuple[int | Block, ...]
"""A picture's blocks and the tokens that the model expects around them. `start` counts from its first row."""


def lag_at(blocks: Iterable[Block], index: int) -> int:
    """How far a token's position is behind its index, since earlier grids took fewer positions than rows."""
    return sum(block.rows - block.positions for block in blocks if block.end <= index)


def block_at(blocks: Iterable[Block], index: int) -> Block | None:
    return next((block for block in blocks if block.start <= index < block.end), None)


Size = tuple[int, int]


class Pixels(NamedTuple):
    """A decoded picture, turned upright and no larger than any encoder needs."""

    size: Size
    rgb: bytes
    """Empty if only the size was asked for."""


class ProjectorUsage(NamedTuple):
    """What a projector needs, as a dry run measured it."""

    picture_tokens: int
    size_bytes: int
    """Its weights, and the buffers for a picture of that many tokens."""
    whole: bool
    """A picture must be computed in one step, as in `Block.whole`."""
