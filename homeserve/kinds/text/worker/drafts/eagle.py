"""Draft with an EAGLE-3 file."""

import functools

from homeserve.kinds.text.worker.drafts.hidden_rows import HiddenRows, Tap
from homeserve.kinds.text.worker.drafts.windowed import WindowedDrafter
from homeserve.llama.native.context import Context, Rows
from homeserve.scheduler.plan import Chunk
from homeserve.scheduler.request import Request
from homeserve.values.engine import EngineParams


class Eagle(WindowedDrafter):
    """One layer that reads the inputs of three of the model's layers, fused into one row by its encoder."""

    name = "EAGLE-3"
    hidden: HiddenRows
    _first_index = 1  # it was not trained on a token with no row before it

    def __init__(self, context: Context, model: Context, params: EngineParams) -> None:
        self.hidden = HiddenRows(
            [_tap(model, layer) for layer in context.target_layers()], model.width, params
        )
        context.keep_hidden_rows(outputs_only=False)
        super().__init__(context, params)

    def _inputs(self, reads: list[tuple[Request, int, list[int]]], outputs: int) -> tuple[list[Chunk], Rows]:
        chunks, tapped = super()._inputs(reads, outputs)
        assert tapped is not None
        if outputs:  # asked for fewer, llama.cpp would give the logits of the first rows, whichever they are
            chunks = [chunk._replace(outputs=len(chunk.tokens)) for chunk in chunks]
        return chunks, self._context.encode(tapped)

    def _blank_rows(self, count: int) -> Rows:
        return self._context.encode(self.hidden.before(0, [0] * count))


def _tap(model: Context, layer: int) -> Tap:
    """The input of the layer after the last is the last one's output."""
    if layer == model.layers:
        model.keep_hidden_rows(outputs_only=False)
        return model.hidden_rows
    model.keep_layer_inputs(layer)
    return functools.partial(model.layer_inputs, layer)
