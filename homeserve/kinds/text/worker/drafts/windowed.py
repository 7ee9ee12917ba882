"""Draft with a separate cache, which holds a window of each request.

The window is the request's first tokens (the attention sink) and its last few hundred. The scheduler does not
track this cache: it catches up with the request's tokens only when it is asked to draft.
"""

from dataclasses import dataclass

import numpy as np

from homeserve.kinds.text.worker.drafts.drafter import MOST_TOKENS, Drafter
from homeserve.llama.native.context import Context, Rows
from homeserve.scheduler.plan import Chunk
from homeserve.scheduler.request import Request
from homeserve.values.engine import OPENING_TOKENS, RECENT_TOKENS, SIDE_TOKENS, EngineParams


@dataclass(slots=True)
class _Window:
    """What one slot's sequence holds."""

    request_id: str = ""
    cells: int = 0
    end: int = 0
    """The index of the request's next token to read."""


class WindowedDrafter(Drafter):
    """A drafter with its own cache. Drafts use a second sequence, as a recurrent cache cannot roll back."""

    _first_index = 0
    """The index of the first token of a request that it reads."""

    def __init__(self, context: Context, params: EngineParams) -> None:
        self._slots, self._step_tokens = params.slots, params.side().step_tokens
        self._windows = [_Window() for _ in range(params.slots)]
        super().__init__(context, params)

    def _backlog_tokens(self, request: Request) -> int:
        _, opening, recent = self._unread(request)
        return len(opening) + len(recent) if recent else 0

    def _first_pass(self, requests: list[Request]) -> tuple[list[Chunk], Rows | None]:
        """Catch up with each request in the first pass. A backlog too long for that gets extra passes."""
        reads = []
        for request in requests:
            cells, opening, recent = self._unread(request)
            indexes = [*opening, *recent]
            self._windows[request.slot] = _Window(request.job.id, cells + len(indexes), recent.stop)
            self._context.trim(self._slots + request.slot, 0)
            if not cells:
                self._context.trim(request.slot, 0)
            while len(indexes) > self._step_tokens // len(requests):
                count = min(len(indexes) - 1, self._step_tokens)
                self._timed_pass(*self._inputs([(request, cells, indexes[:count])], outputs=0))
                cells, indexes = cells + count, indexes[count:]
            reads.append((request, cells, indexes))
        return self._inputs(reads, outputs=1)

    def _chunk_after(self, chunk: Chunk, token: int) -> Chunk:
        sequence = chunk.sequence
        if sequence < self._slots:
            sequence += self._slots
            self._context.share(chunk.sequence, sequence)
        return Chunk(chunk.request_id, sequence, chunk.end, [token], 1)

    def _inputs(
        self, reads: list[tuple[Request, int, list[int]]], outputs: int
    ) -> tuple[list[Chunk], Rows | None]:
        """Build a pass's chunks and hidden rows from each request, its next position and token indexes."""
        chunks = [
            Chunk(request.job.id, request.slot, position, [request.tokens[at] for at in indexes], outputs)
            for request, position, indexes in reads
        ]
        if not self.hidden:
            return chunks, None
        return chunks, np.concatenate([self.hidden.before(each.sequence, at) for each, _, at in reads])

    def _unread(self, request: Request) -> tuple[int, range, range]:
        """Return how many cells of the window stay, and the indexes of the opening and recent tokens.

        A window starts again when it is full or far behind. It never holds a picture.
        """
        window, length, blocks = self._windows[request.slot], len(request.tokens), request.job.prompt.blocks
        start = max(
            length - RECENT_TOKENS,
            blocks[-1].end if blocks else self._first_index,
            self.hidden.earliest(request) if self.hidden else 0,
        )
        has_room = window.cells + length - window.end + MOST_TOKENS <= SIDE_TOKENS
        if window.request_id == request.job.id and window.end >= start and has_room:
            return window.cells, range(0), range(window.end, length)
        opening_end = min(OPENING_TOKENS, blocks[0].start if blocks else start)
        return 0, range(self._first_index, opening_end), range(start, length)
