"""Draft with a smaller model that has the same vocabulary."""

from homeserve.kinds.text.worker.drafts.windowed import WindowedDrafter
from homeserve.llama.native.context import Context, Rows
from homeserve.scheduler.plan import Chunk
from homeserve.values.engine import EngineParams
from homeserve.values.errors import ConfigError

_COMPARED_TOKENS = 2000


class DraftModel(WindowedDrafter):
    name = "draft model"

    def __init__(self, context: Context, model: Context, params: EngineParams) -> None:
        self._shared_size = min(context.vocabulary_size, model.vocabulary_size)  # sizes differ by padding
        compared = range(0, self._shared_size, max(self._shared_size // _COMPARED_TOKENS, 1))
        different = sum(context.vocab.spelling(token) != model.vocab.spelling(token) for token in compared)
        if different > len(compared) / 50:
            raise ConfigError(
                f"{params.draft_model} has another vocabulary than the model that it is to draft for. Set "
                "`speculation.draft_model` to a smaller model of the same family."
            )
        super().__init__(context, params)

    def _launch(self, chunks: list[Chunk], hidden: Rows | None) -> None:
        size = self._shared_size
        known = [chunk._replace(tokens=[t if t < size else 0 for t in chunk.tokens]) for chunk in chunks]
        super()._launch(known, hidden)

    def _likeliest(self, logits: Rows) -> int:
        return super()._likeliest(logits[: self._shared_size])
