"""Draft heads: small networks that guess the next tokens from the model's hidden rows."""

import functools

import numpy as np

from homeserve.kinds.text.worker.drafts.drafter import Drafter
from homeserve.kinds.text.worker.drafts.hidden_rows import HiddenRows, Tap
from homeserve.kinds.text.worker.drafts.windowed import WindowedDrafter
from homeserve.llama.native.context import Context, Rows
from homeserve.scheduler.plan import Chunk
from homeserve.scheduler.request import Request
from homeserve.values.engine import EngineParams


class MtpHead(WindowedDrafter):
    """The multi-token prediction layer in a Qwen model's own file. It reads the last hidden rows."""

    name = "MTP head"

    def __init__(self, context: Context, model: Context, params: EngineParams) -> None:
        model.keep_hidden_rows(outputs_only=False)
        self.hidden = HiddenRows([model.hidden_rows], model.width, params)
        # With `outputs_only`, llama.cpp would return the head's first rows, and not those of the outputs.
        context.keep_hidden_rows(outputs_only=False)
        super().__init__(context, params)


class GemmaHead(Drafter):
    """Gemma 4's separate head. It attends to the model's own cache, so it never has to catch up.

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
        """Keep the position, since this head was trained to make every guess at the first one."""
        return chunk._replace(tokens=[token])


class Eagle(WindowedDrafter):
    """An EAGLE-3 file. It reads the inputs of three of the model's layers, which its encoder fuses."""

    name = "EAGLE-3"
    hidden: HiddenRows
    _first_index = 1  # skip token 0: the head was not trained on a token with no row before it

    def __init__(self, context: Context, model: Context, params: EngineParams) -> None:
        self.hidden = HiddenRows(
            [_tap(model, layer) for layer in context.target_layers()], model.width, params
        )
        context.keep_hidden_rows(outputs_only=False)
        super().__init__(context, params)

    def _inputs(self, reads: list[tuple[Request, int, list[int]]], outputs: int) -> tuple[list[Chunk], Rows]:
        chunks, tapped = super()._inputs(reads, outputs)
        assert tapped is not None
        if outputs:  # ask for all, or llama.cpp returns the first rows' logits and not the last's
            chunks = [chunk._replace(outputs=len(chunk.tokens)) for chunk in chunks]
        return chunks, self._context.encode(tapped)

    def _blank_rows(self, count: int) -> Rows:
        return self._context.encode(self.hidden.before(0, [0] * count))


def _tap(model: Context, layer: int) -> Tap:
    """Tap the input of a layer. One past the last layer means the model's final hidden rows."""
    if layer == model.layers:
        model.keep_hidden_rows(outputs_only=False)
        return model.hidden_rows
    model.keep_layer_inputs(layer)
    return functools.partial(model.layer_inputs, layer)
