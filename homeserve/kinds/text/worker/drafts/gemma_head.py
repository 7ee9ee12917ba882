"""Draft with Gemma 4's separate head."""

import numpy as np

from homeserve.kinds.text.worker.drafts.drafter import Drafter
from homeserve.kinds.text.worker.drafts.hidden_rows import HiddenRows
from homeserve.llama.native.context import Context, Rows
from homeserve.scheduler.plan import Chunk
from homeserve.scheduler.request import Request
from homeserve.values.engine import EngineParams


class GemmaHead(Drafter):
    """It attends to the model's own cache and stores nothing, so it never has to catch up.

    That cache must hold exactly the request's computed tokens, so a step's operations come before its drafts.
    """

    name = "Gemma 4 head"
    hidden: HiddenRows

    def __init__(self, context: Context, model: Context, params: EngineParams) -> None:
        model.keep_hidden_rows(outputs_only=True)
        self.hidden = HiddenRows([model.hidden_rows], model.width, params, outputs_only=True)
        context.keep_hidden_rows(outputs_only=True)
        super().__init__(context, params)

    def _backlog_tokens(self, request: Request) -> int:
        return int(self.hidden.earliest(request) < len(request.tokens))

    def _first_pass(self, requests: list[Request]) -> tuple[list[Chunk], Rows]:
        rows = [self.hidden.before(request.sequence, [request.computed]) for request in requests]
        return [request.chunk(1) for request in requests], np.concatenate(rows)

    def _chunk_after(self, chunk: Chunk, token: int) -> Chunk:
        """It was trained to make every guess at the position of the first."""
        return chunk._replace(tokens=[token])
