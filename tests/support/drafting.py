"""Small generated models with their heads, and a worker in this process whose drafts can be watched."""

from collections import deque
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from homeserve.config.settings import Settings
from homeserve.kinds.text.worker.drafts.lookup import Lookup
from homeserve.kinds.text.worker.loop import Loop
from homeserve.kinds.text.worker.runner import LlamaRunner
from homeserve.scheduler.drafts import Offer
from homeserve.scheduler.plan import Advanced, Finished
from homeserve.scheduler.policy import Policy
from homeserve.values.engine import EngineParams
from homeserve.values.jobs import Sampling
from tests.support.flat_costs import FlatCosts
from tests.support.shaped import SHAPES, Vocabulary, eagle_for, gemma_head_for, with_head, write_shape

DRAFT_TOKENS = 3
SPOKEN = (70, 71, 72, 73)
"""The only tokens that the heads guess. A reply that is held to them has a quarter of its drafts accepted."""
SPOKEN_SAMPLING = Sampling(
    temperature=20, top_k=len(SPOKEN), top_p=1, min_p=0, seed=1, logit_bias=tuple((n, 100) for n in SPOKEN)
)
PAIRS = {
    "qwen": (with_head(SHAPES["tiny-hybrid"]), None),
    "qwen-experts": (with_head(SHAPES["tiny-hybrid-experts"]), None),
    "gemma4": (SHAPES["tiny-gemma4"], gemma_head_for(SHAPES["tiny-gemma4"])),
    "eagle3": (SHAPES["tiny-gpt-oss"], eagle_for(SHAPES["tiny-gpt-oss"])),
}


@dataclass(frozen=True)
class Pair:
    name: str
    model: Path
    drafter: Path | None
    """None if the head is in the model's file."""

    @property
    def speculation(self):
        return {"draft_model": str(self.drafter)} if self.drafter else "auto"

    def params(self, **changes):
        own = {"draft_model": str(self.drafter), "draft_kind": self.name}
        sizes = {"slots": 2, "context_tokens": 2048, "pool_tokens": 4096, "sequences": 4, "draft_rows": 24}
        drafting = own if self.drafter else {"mtp_head": True, "rollback_tokens": DRAFT_TOKENS}
        return EngineParams(**sizes | {"host_cache_bytes": 2**26} | drafting | changes)


def write_pair(name, folder):
    model, drafter = PAIRS[name]
    rng = np.random.default_rng(1)

    def weights(tensor, size):
        """Attention is sharp enough for earlier tokens to matter, and dull enough for rounding not to."""
        if tensor.endswith("attn_q_norm.weight"):
            return np.full(size, 0.3 if name == "gemma4" else 2.5, np.float32)
        if tensor.endswith("post_attention_norm.weight") and name == "gemma4":  # or it drowns the last token
            return np.full(size, 0.4, np.float32)
        if tensor.endswith(
            ("eh_proj.weight", "pre_projection.weight")
        ):  # its second half reads the hidden row
            return rng.standard_normal(size, np.float32) * np.repeat([1, 3], size[1] // 2) / size[1] ** 0.5
        if tensor.endswith("attn_q.weight") and name == "eagle3":
            return 2.5 * rng.standard_normal(size, np.float32) / size[1] ** 0.5
        if tensor == "output.weight" or (
            tensor == "token_embd.weight" and size[1] < model["embedding_length"]
        ):
            values, spoken = (
                np.zeros(size, np.float32),
                rng.standard_normal((len(SPOKEN), size[1]), np.float32),
            )
            values[list(SPOKEN)] = 3 * (spoken - spoken.mean(axis=0)) / size[1] ** 0.5
            return values
        return None

    def write(shape, file):
        return write_shape(shape, folder / file, Vocabulary(), weights=weights)

    return Pair(name, write(model, f"{name}.gguf"), drafter and write(drafter, f"{name}-drafter.gguf"))


class Worker:
    """Its head is asked for `DRAFT_TOKENS` in nearly every step, and is the only source of drafts."""

    def __init__(self, model, params):
        self.runner = LlamaRunner(model, params)
        self.runner.costs = FlatCosts(0.02)
        self.drafts = []
        """Each with all the tokens that came before it."""
        self.changes = []
        self._commands, self._requests = deque(), {}
        [self.head] = self.runner.draft_sources
        offer, draft = self.head.offer, self.head.draft

        def sure_offer(request):
            self._requests[request.job.id] = request
            return offer(request) and Offer(self.head.name, [1.0] * DRAFT_TOKENS, 1e-9)

        def watched_draft(wanted):
            drafts = draft(wanted)
            self.drafts += [(tuple(self._requests[key].tokens), tokens) for key, tokens in drafts.items()]
            return drafts

        self.head.offer, self.head.draft = sure_offer, watched_draft
        self._loop = Loop(self, self.runner, params, Policy.of(Settings()))

    @property
    def accepted_tokens(self):
        return sum(change.accepted for change in self.changes if isinstance(change, Advanced))

    def dictate(self, reply):
        """Make the next request write these tokens."""
        tokens = iter(reply)
        traits = {"logprobs": None, "constrained": False, "forces": False}
        self.runner.sampler = lambda job: SimpleNamespace(sample=lambda logits: next(tokens), **traits)

    def misplace_hidden_rows(self):
        """Hand the head the row before the right one, which a comparison of drafts must notice."""
        before = self.head.hidden.before
        self.head.hidden.before = lambda sequence, indexes: before(sequence, [max(n - 1, 0) for n in indexes])

    def run(self, *jobs, late=None):
        """Return their replies. The `late` job arrives once they have had three drafts."""
        self._commands += jobs
        self.changes, self.drafts = [], []
        with mock.patch.object(Lookup, "offer", lambda *_: None):
            while sum(isinstance(change, Finished) for change in self.changes) < len(jobs):
                self._loop.step()
                if late and len(self.drafts) >= 3:
                    self._commands.append(late)
                    jobs, late = (*jobs, late), None
        steps = [change for change in self.changes if isinstance(change, Advanced)]
        return [
            [token.id for step in steps if step.request_id == job.id for token in step.tokens] for job in jobs
        ]

    # The loop's line to its engine.

    def send(self, report):
        self.changes += getattr(report, "changes", ())

    def receive(self, timeout_s=None):
        return self._commands.popleft() if self._commands else None

    def interrupt(self):
        pass
