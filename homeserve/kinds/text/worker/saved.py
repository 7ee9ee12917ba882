"""Hold the sequences' saved states in RAM. The scheduler's host store decides which are kept."""

import mmap
import os

from homeserve.kinds.text.protocol import Extent


class SavedStates:
    """Saved states by key. Each is its own mapping, since malloc often does not give freed memory back."""

    def __init__(self) -> None:
        self._pages: dict[int, mmap.mmap] = {}
        self._extents: dict[int, Extent] = {}
        self._spare: mmap.mmap | None = None

    def __getitem__(self, key: int) -> mmap.mmap:
        return self._pages[key]

    def add(self, key: int, size_bytes: int) -> mmap.mmap:
        """Make room for a state. Pages that were just freed are reused, since new ones are slow to touch."""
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
        """Move every state into a file in RAM that outlives this worker, one at a time to save memory."""
        for key in self._pages.keys() - self._extents.keys():
            end = os.fstat(file).st_size
            with self._pages.pop(key) as pages:
                extent = self._extents[key] = Extent(end + -end % mmap.PAGESIZE, len(pages))
                os.ftruncate(file, extent.offset + extent.size_bytes)
                with mmap.mmap(file, extent.size_bytes, offset=extent.offset) as shared:
                    shared.write(pages)
        return self._extents

    def take_over(self, file: int, extents: dict[int, Extent]) -> None:
        """Map the states that the last worker left in `file`. Nothing is copied, so waking stays quick."""
        self._extents = extents
        self._pages = {key: mmap.mmap(file, size, offset=offset) for key, (offset, size) in extents.items()}
