"""Keep the model's latest hidden rows for the head that reads them."""

import mmap
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from homeserve.llama.native.context import Rows
from homeserve.scheduler.plan import Chunk
from homeserve.scheduler.request import Request
from homeserve.values.engine import OPENING_TOKENS, EngineParams

Tap = Callable[[int], Rows]
"""Returns this many hidden rows of the step just computed, from one layer of the model."""


class HiddenRows:
    """Holds each sequence's hidden rows: those of its first few tokens, and a ring of its latest.

    They are shared, saved and restored with the sequence. So a head drafts as well after a cached prefix,
    a pause or a sleep as it does after the whole prompt was computed.
    """

    def __init__(
        self, taps: Sequence[Tap], width: int, params: EngineParams, outputs_only: bool = False
    ) -> None:
        self._taps, self._outputs_only = taps, outputs_only
        self._ring_rows = params.hidden_rows - OPENING_TOKENS
        layout = np.dtype(
            [("span", np.int64, 2), ("rows", np.float32, (params.hidden_rows, len(taps), width))]
        )
        self.state_bytes = layout.itemsize
        """The bytes that these rows add to each saved state."""
        self._states = np.zeros((params.sequences, layout.itemsize), np.uint8)
        fields = self._states.view(layout)[:, 0]
        self._spans = fields["span"]  # the positions whose rows are in the ring
        self._rows = fields["rows"]

    def record(self, chunks: list[Chunk]) -> None:
        """Store the rows of the model's last step. Later steps overwrite those of rejected drafts."""
        texts = [chunk for chunk in chunks if not chunk.block]
        counts = [chunk.outputs if self._outputs_only else len(chunk.tokens) for chunk in texts]
        tapped, done = [tap(sum(counts)) for tap in self._taps] if any(counts) else [], 0
        for chunk, count in zip(texts, counts, strict=True):
            start, end = chunk.end - count, chunk.end
            kept = range(max(start, end - self._ring_rows), end)
            for positions in filter(None, (range(start, min(OPENING_TOKENS - 1, kept.start)), kept)):
                places = self._places(range(positions.start + 1, positions.stop + 1))
                at = done + positions.start - start
                for index, rows in enumerate(tapped):
                    self._rows[chunk.sequence, places, index] = rows[at : at + len(positions)]
            first, known = self._spans[chunk.sequence].tolist()
            first = first if first <= start <= known else start
            self._spans[chunk.sequence] = max(first, end - self._ring_rows), end
            done += count
        for chunk in chunks:
            if chunk.block:
                self._spans[chunk.sequence] = chunk.end

    def earliest(self, request: Request) -> int:
        """Return the first index from which every token's preceding row is held, or else the length."""
        first, end = self._spans[request.sequence].tolist()
        if request.owed == 1 and first < request.computed <= end:
            return first + 1 if first else 0
        return len(request.tokens)

    def before(self, sequence: int, indexes: Iterable[int]) -> Rows:
        """Return each token's preceding row, with the taps concatenated. The first token gets zeros."""
        rows: Rows = self._rows[sequence, self._places(indexes)]
        return rows.reshape(len(rows), -1)

    def share(self, source: int, sequence: int) -> None:
        self._states[sequence] = self._states[source]

    def save(self, sequence: int, state: mmap.mmap) -> None:
        """Write the sequence's rows at the end of a saved state."""
        state[-self.state_bytes :] = self._states[sequence].data

    def restore(self, sequence: int, state: mmap.mmap) -> None:
        self._states[sequence] = np.frombuffer(state, np.uint8)[-self.state_bytes :]

    def _places(self, indexes: Iterable[int]) -> list[int]:
        """Map token indexes to places in the array: the opening tokens come first, and then the ring."""
        return [n if n < OPENING_TOKENS else OPENING_TOKENS + n % self._ring_rows for n in indexes]
