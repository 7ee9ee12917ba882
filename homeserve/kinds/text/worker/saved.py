"""The bytes of the host store. The scheduler decides what stays; this holds it, through a sleep too."""

import mmap
import os

from homeserve.kinds.text.protocol import Extent


class SavedStates:
    """Each state has pages of its own, which go back to the system with it. malloc's often do not."""

    def __init__(self) -> None:
        self._pages: dict[int, mmap.mmap] = {}
        self._extents: dict[int, Extent] = {}
        self._spare: mmap.mmap | None = None

    def __getitem__(self, key: int) -> mmap.mmap:
        return self._pages[key]

    def add(self, key: int, size_bytes: int) -> mmap.mmap:
        """In the pages of one just forgotten, if there is one: touching new ones costs more than the copy."""
        pages, self._spare = self._spare or mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE), None
        pages.resize(size_bytes)
        self._pages[key] = pages
        return pages

    def forget(self, key: int) -> None:
        pages = self._pages.pop(key)
        if self._extents.pop(key, None):
            pages.madvise(mmap.MADV_REMOVE)
        elif not self._spare or len(pages) > len(self._spare):
            self._spare = pages

    def drop_spare(self) -> None:
        self._spare = None

    def clear(self) -> None:
        for key in list(self._pages):
            self.forget(key)
        self.drop_spare()

    def hand_over(self, file: int) -> dict[int, Extent]:
        """Move every state into the file, one at a time, so that little is ever held twice."""
        for key in self._pages.keys() - self._extents.keys():
            end = os.fstat(file).st_size
            with self._pages.pop(key) as pages:
                extent = self._extents[key] = Extent(end + -end % mmap.PAGESIZE, len(pages))
                os.ftruncate(file, extent.offset + extent.size_bytes)
                with mmap.mmap(file, extent.size_bytes, offset=extent.offset) as shared:
                    shared.write(pages)
        return self._extents

    def take_over(self, file: int, extents: dict[int, Extent]) -> None:
        """Nothing is copied, so a large store does not slow waking."""
        self._extents = extents
        self._pages = {key: mmap.mmap(file, size, offset=offset) for key, (offset, size) in extents.items()}
