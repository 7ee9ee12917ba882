"""The real worker, except that a step only sleeps for as long as a consumer GPU would compute."""

import time

import numpy as np

from homeserve.engine.worker.main import main
from homeserve.engine.worker.runner import LlamaRunner
from homeserve.engine.worker.sampling import Logits
from homeserve.scheduler.plan import Chunk
from tests.support.shaped import FIRST_BYTE_TOKEN, SPACE_TOKEN

STEP_S = 0.007

_LETTERS = np.full(SPACE_TOKEN + 1, -9, np.float32)
_LETTERS[FIRST_BYTE_TOKEN + ord("a") : FIRST_BYTE_TOKEN + ord("z")] = 0  # so that every token is an event


class SleepingRunner(LlamaRunner):
    def rearrange(self, operations: object) -> None:
        """There is nothing in the cache to rearrange."""

    def compute(self, chunks: list[Chunk]) -> list[Logits]:
        self._context._batch.fill(chunks)
        time.sleep(STEP_S)
        return [np.tile(_LETTERS, (chunk.outputs, 1)) for chunk in chunks]


if __name__ == "__main__":
    main(SleepingRunner)
