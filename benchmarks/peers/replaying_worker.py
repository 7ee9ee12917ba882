"""The real worker, except that a step takes as long as a GPU's would and its logits spell a recorded reply.

Drafting, scheduling, sampling and verifying are the product's own. The model file gives only its vocabulary.
"""

import json
import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.sleeping_worker import STEP_S
from homeserve.engine.native.context import Context, Rows
from homeserve.engine.tokenizer.main import read_vocabulary
from homeserve.engine.worker.main import main
from homeserve.engine.worker.runner import LlamaRunner
from homeserve.engine.worker.sampling import Sampler
from homeserve.engine.worker.warm_up import measure_costs
from homeserve.scheduler.plan import Chunk
from homeserve.values.geometry import Geometry, Placement
from homeserve.values.jobs import Job

_MEASURED_ROWS, _MEASURED_MS = (1, 8, 16, 32, 64, 512), (4.6, 4.7, 5.4, 9.5, 12.2, 48)
"""Steps on an NVIDIA H200. Only what more rows add is used."""


def step_s(rows: int) -> float:
    return STEP_S + float(np.interp(rows, _MEASURED_ROWS, _MEASURED_MS) - _MEASURED_MS[0]) / 1000


class PacedContext(Context):
    """It holds no cache, only each sequence's length."""

    def __init__(self, geometry: Geometry, vocabulary_size: int, end_token: int) -> None:
        self.scripts: dict[str, list[int]] = {}
        """Each request's prompt and recorded reply."""
        self._lengths = [0] * geometry.sequences
        self._logits = np.zeros((geometry.outputs, vocabulary_size), np.float32)
        self._end_token = end_token

    def compute(self, chunks: list[Chunk], hidden: Rows | None = None) -> list[Rows]:
        done_at_s = time.monotonic() + step_s(sum(len(chunk.tokens) for chunk in chunks))
        logits, first = [], 0
        for request_id, sequence, start, tokens, outputs, *_ in chunks:
            end = self._lengths[sequence] = start + len(tokens)
            # The rows after a wrong draft are wrong too, and verifying never reads them.
            following = self.scripts.get(request_id, [])[end - outputs + 1 : end + 1]
            rows, first = self._logits[first : first + outputs], first + outputs
            rows.fill(0)
            rows[np.arange(outputs), following + [self._end_token] * (outputs - len(following))] = 20
            logits.append(rows)
        time.sleep(max(0, done_at_s - time.monotonic()))
        return logits

    def trim(self, sequence: int, position: int) -> bool:
        self._lengths[sequence] = min(self._lengths[sequence], position)
        return True

    def share(self, source: int, sequence: int, position: int = -1) -> None:
        self._lengths[sequence] = self._lengths[source] if position < 0 else position

    def positions(self) -> list[int]:
        return list(self._lengths)


class ReplayingRunner(LlamaRunner):
    def __init__(self, model_path: Path, geometry: Geometry) -> None:
        super().__init__(model_path, geometry)
        self._replies: dict[str, str] = json.loads(os.environ["RECORDED_REPLIES"])
        self._tokenize = read_vocabulary(self.vocab).tokenize
        self._context = self._paced = PacedContext(
            geometry, self._context.vocabulary_size, self.end_tokens[0]
        )
        self.costs = measure_costs(self._paced, replace(geometry, placement=Placement(gpu=True)), self.traits)

    def sampler(self, job: Job) -> Sampler:
        prompt = b"".join(map(self.piece, job.prompt.tokens)).decode()
        reply = next((reply for asked, reply in self._replies.items() if asked in prompt), "")
        self._paced.scripts[job.id] = [*job.prompt.tokens, *self._tokenize(reply)]
        return super().sampler(job)


if __name__ == "__main__":
    main(ReplayingRunner)
