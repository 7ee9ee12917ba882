"""An embedder or a reranker that is being served."""

from collections.abc import Iterable

from homeserve.kinds.embedding.engine import EmbeddingEngine
from homeserve.kinds.embedding.protocol import Input, LoadEmbedder
from homeserve.kinds.embedding.queue import EmbeddingTask
from homeserve.kinds.model import Model, ModelSpec
from homeserve.kinds.request import OpenRequest
from homeserve.residency.device_turns import Demand, Holder
from homeserve.status import ModelStatus
from homeserve.values.jobs import Owner, RequestClass


class EmbeddingModel(Model):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        header, reranks = spec.sized.info.header, self.kind == "reranking"
        load = LoadEmbedder(spec.file, spec.sized.plan.params, reranks)
        width = 1 if reranks else header.get("embedding_length_out") or header.get("embedding_length")
        self.engine = EmbeddingEngine(load, width, self.settings)
        self.worker = self.engine.worker

    @property
    def gives_probabilities(self) -> bool:
        """llama.cpp takes a softmax over "yes" and "no" for these. Other rerankers give a logit."""
        return self.listing.architecture in ("qwen3", "qwen3vl")

    def awaited_by(self, owner: Owner) -> int:
        """How many of this owner's open requests are more urgent than a document."""
        classes, counts = self.settings.classes, self.engine.queue.open_by_line
        urgent = (name for name, wanted in classes.items() if wanted.priority < classes["document"].priority)
        return sum(counts[owner.id, name] for name in urgent)

    async def compute(self, request: OpenRequest, inputs: list[Input]) -> list[bytes]:
        """Each input's float32 values, in order. With no inputs it only loads. Raises RequestError."""
        if not inputs:
            await self.load(request)
            return []
        task, before = EmbeddingTask(request, inputs), self.priority
        self.engine.submit(task)
        try:
            if self.priority != before:  # one more of a file's chunks is no news to the other models
                self.on_change()
            self.engine.feed()
            await request.read()
        finally:
            self.engine.drop(task)
            if request.request_class not in self._classes_served():
                self.on_change()
        return [task.values[position] for position in range(len(inputs))]

    def reconfigure(self, spec: ModelSpec) -> None:
        super().reconfigure(spec)
        self.engine.settings = self.settings

    def _classes_served(self) -> Iterable[RequestClass]:
        return (request_class for _, request_class in self.engine.queue.open_by_line)

    async def open(self) -> None:
        """Its child does its own tokenizing."""

    def demands(self) -> dict[Holder, Demand | None]:
        return {self.engine: self._demand(self._classes_served())}

    def sleep(self) -> None:
        self.worker.sleep()

    def status(self) -> ModelStatus:
        running = self.engine.running
        return self._status(
            running=running, waiting=len(self.engine.queue) - running, totals=self.engine.totals
        )

    async def close(self) -> None:
        await self.engine.close()
