"""The cache of encoded pictures: a sparse file in RAM, from which the least recently used are evicted."""

import mmap
import os
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field

from homeserve.process.memory_file import memory_file
from homeserve.values.engine import Vision
from homeserve.values.pictures import Block, Layout

_ALIGNMENT_ROWS = mmap.ALLOCATIONGRANULARITY  # aligned, so that no two pictures share a page
_MOST_PICTURES = 4096

Key = tuple[str, bytes]
"""A picture's cache key: its owner and its hash. A shared cache would leak pictures through timing."""


@dataclass(eq=False, slots=True)
class Picture:
    key: Key
    first_row: int
    layout: Layout
    blocks: list[Block] = field(init=False)

    def __post_init__(self) -> None:
        self.blocks = [piece for piece in self.layout if isinstance(piece, Block)]

    @property
    def rows(self) -> int:
        return sum(block.rows for block in self.blocks)


class PictureStore:
    def __init__(self, vision: Vision) -> None:
        self.file = memory_file("homeserve-pictures")
        self.encoded: set[Picture] = set()
        self._vision = vision
        self._known: OrderedDict[Key, Picture] = OrderedDict()
        """The pictures in the cache, least recently used first."""
        self._next_row = 0

    def find(self, key: Key) -> Picture | None:
        if key in self._known:
            self._known.move_to_end(key)
        return self._known.get(key)

    def add(self, key: Key, layout: Layout) -> Picture:
        """Assign a picture its rows in the file. They take no memory until it is encoded."""
        picture = self._known.setdefault(key, Picture(key, self._next_row, layout))
        self._next_row += -(-picture.rows // _ALIGNMENT_ROWS) * _ALIGNMENT_ROWS
        os.ftruncate(self.file, self._next_row * self._vision.row_bytes)
        if len(self._known) > _MOST_PICTURES:
            self._known.popitem(last=False)
        return picture

    def make_room(self, rows: int, in_use: Collection[Picture]) -> None:
        """Evict pictures that are not in use, oldest first, until this many more rows fit."""
        age = {picture: index for index, picture in enumerate(self._known.values())}
        excess = rows + sum(picture.rows for picture in self.encoded) - self._vision.store_rows
        for picture in sorted(self.encoded.difference(in_use), key=lambda picture: age.get(picture, -1)):
            if excess > 0:
                excess -= picture.rows
                self.discard(picture)

    def discard(self, picture: Picture) -> None:
        self.encoded.discard(picture)
        if self._known.get(picture.key) is picture:
            del self._known[picture.key]
        row_bytes = self._vision.row_bytes
        with mmap.mmap(self.file, picture.rows * row_bytes, offset=picture.first_row * row_bytes) as pages:
            pages.madvise(mmap.MADV_REMOVE)

    def close(self) -> None:
        os.close(self.file)
