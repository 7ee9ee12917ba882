"""Draft with a smaller model that has the same vocabulary."""

from collections.abc import Sequence

import llama_cpp

from homeserve.engine.native.context import Context
from homeserve.engine.worker.drafts.side_context import Place, SideContext
from homeserve.engine.worker.sampling import Logits
from homeserve.scheduler.plan import Chunk
from homeserve.values.errors import ConfigError
from homeserve.values.geometry import Geometry

_COMPARED_TOKENS = 2000


class DraftModel(SideContext):
    name = "draft model"

    def __init__(self, context: Context, target: Context, geometry: Geometry) -> None:
        self._shared_size = min(context.vocabulary_size, target.vocabulary_size)  # sizes differ by padding
        text = llama_cpp.llama_vocab_get_text
        compared = range(0, self._shared_size, max(self._shared_size // _COMPARED_TOKENS, 1))
        if (
            sum(text(context.vocab, token) != text(target.vocab, token) for token in compared)
            > len(compared) / 50
        ):
            raise ConfigError(
                f"{geometry.draft_model} has another vocabulary than the model that it is to draft for. Set "
                "`speculation.draft_model` to a smaller model of the same family."
            )
        super().__init__(context, geometry)

    def _decode(self, chunks: list[Chunk], places: Sequence[Place]) -> list[Logits]:
        size = self._shared_size
        known = [chunk._replace(tokens=[t if 0 <= t < size else 0 for t in chunk.tokens]) for chunk in chunks]
        return [rows[:, :size] for rows in self._context.compute(known)]
