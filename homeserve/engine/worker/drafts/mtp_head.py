"""Draft with the model's own multi-token prediction head.

The head reads each token together with the model's hidden row for the token before it. For its own guesses
the model has no row, so it uses the head's.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from homeserve.engine.native.context import Context
from homeserve.engine.worker.drafts.side_context import Place, SideContext
from homeserve.engine.worker.sampling import Logits
from homeserve.scheduler.plan import Chunk
from homeserve.scheduler.request import Request
from homeserve.values.geometry import HIDDEN_ROWS, Geometry


@dataclass(slots=True)
class _Rows:
    """The model's latest hidden rows in one of its sequences, each at its position modulo their number."""

    request_id: str
    ring: Logits
    first: int
    end: int


class MtpHead(SideContext):
    name = "MTP head"

    def __init__(self, context: Context, target: Context, geometry: Geometry) -> None:
        self._target = target
        self._rows: dict[int, _Rows] = {}
        self._own_rows: dict[str, Logits] = {}
        super().__init__(context, geometry)

    def record(self, chunks: list[Chunk]) -> None:
        """Call after each of the model's steps. Rows of rejected drafts are overwritten by the next."""
        hidden, at = self._target.hidden_rows(sum(len(chunk.tokens) for chunk in chunks)), 0
        for chunk in chunks:
            rows = self._rows.get(chunk.sequence)
            if not (rows and rows.request_id == chunk.request_id and rows.first <= chunk.start <= rows.end):
                ring = rows.ring if rows else np.empty((HIDDEN_ROWS, self._target.width), np.float32)
                rows = self._rows[chunk.sequence] = _Rows(chunk.request_id, ring, chunk.start, chunk.start)
            at += len(chunk.tokens)
            positions = np.arange(chunk.start, chunk.end)[-HIDDEN_ROWS:]
            rows.ring[positions % HIDDEN_ROWS] = hidden[at - len(positions) : at]
            rows.first, rows.end = max(rows.first, chunk.end - HIDDEN_ROWS), chunk.end

    def forget(self, request_id: str) -> None:
        super().forget(request_id)
        self._own_rows.pop(request_id, None)

    def _earliest(self, request: Request) -> int:
        rows, length = self._rows.get(request.sequence), len(request.tokens)
        if rows and rows.request_id == request.job.id and request.owed == 1 and rows.end >= request.computed:
            return min(max(rows.first + 1, super()._earliest(request)), length)
        return length

    def _decode(self, chunks: list[Chunk], places: Sequence[Place]) -> list[Logits]:
        inputs = [self._inputs(chunk, place) for chunk, place in zip(chunks, places, strict=False)]
        measuring = np.zeros((len(chunks[0].tokens), self._target.width), np.float32)
        logits = self._context.compute(chunks, np.concatenate(inputs) if inputs else measuring)
        if chunks[0].outputs:
            own = self._context.hidden_rows(len(chunks)).copy()
            self._own_rows |= {chunk.request_id: own[at : at + 1] for at, chunk in enumerate(chunks)}
        return logits

    def _inputs(self, chunk: Chunk, place: Place) -> Logits:
        if chunk.sequence != place.slot:
            return self._own_rows[chunk.request_id]
        before = np.arange(chunk.start, chunk.end) + place.first - 1
        return self._rows[place.request.sequence].ring[before % HIDDEN_ROWS]
