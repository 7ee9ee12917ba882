"""One model that is being served: its file, its settings, its tokenizer and its engine."""

import asyncio
import logging
from dataclasses import dataclass, replace

from homeserve.chat.reply import Prepared
from homeserve.chat.requests import ChatRequest, TextRequest
from homeserve.config.settings import Settings
from homeserve.engine.engine import WORKER_MODULE, Engine
from homeserve.engine.generation import Generation
from homeserve.engine.model_file import ModelFile
from homeserve.engine.tokenizer_protocol import ModelTraits
from homeserve.engine.tokenizing import Tokenizer
from homeserve.engine.turns import Claim
from homeserve.serving.listing import ModelListing
from homeserve.values.errors import ConfigError, HomeserveError, NoGpuError, RequestError, unavailable
from homeserve.values.geometry import Geometry
from homeserve.values.jobs import Job, Sampling
from homeserve.values.status import EngineState, EngineStatus

log = logging.getLogger(__name__)

_DEVICE_POLL_S = 0.25


@dataclass(frozen=True, slots=True)
class TextOrder:
    """Everything that a model needs in order to write one reply."""

    request: TextRequest
    sampling: Sampling
    max_tokens: int | None
    one_off: bool
    size_bytes: int
    """Of its body, which is a fair guide to how long tokenizing will take."""
    drafts: bool = True


class ServedModel:
    def __init__(
        self,
        listing: ModelListing,
        file: ModelFile,
        geometry: Geometry,
        settings: Settings,
        worker_module: str = WORKER_MODULE,
    ) -> None:
        self.name = listing.name
        self.listing = listing
        self.settings = settings
        self.engine = Engine(file, geometry, settings, worker_module)
        self._tokenizer = Tokenizer(file, geometry.context_tokens, settings.chat_template)
        self._traits: ModelTraits | None = None

    @property
    def serving(self) -> bool:
        return self._traits is not None and self.engine.worker.serving

    @property
    def state(self) -> EngineState:
        worker = self.engine.worker
        return "loading" if worker.serving and not self.serving else worker.published_state

    @property
    def detail(self) -> str:
        return self.engine.worker.detail or ("" if self.serving else "Reading the model's vocabulary.")

    @property
    def traits(self) -> ModelTraits:
        """Raises RequestError until its vocabulary has been read."""
        if self._traits is None:
            raise unavailable(self.detail, "engine_unavailable")
        return self._traits

    async def start(self) -> None:
        """Return once it serves. A model that cannot be loaded raises HomeserveError; a GPU is waited for."""
        self.engine.start()
        try:
            self._traits = await self._tokenizer.start()
        except ConfigError:
            raise
        except HomeserveError:
            # The engine knows the cause better. A GPU build, for one, cannot be imported without its driver.
            await self._wait_for_engine()
            self._traits = await self._tokenizer.start()
        await self._wait_for_engine()

    async def submit(self, generation: Generation, order: TextOrder) -> Prepared:
        """Raises RequestError. Otherwise the generation is fed until it ends, or is handed to `drop`."""
        self._check_biased_tokens(order.sampling)
        request_class, owner = generation.request_class, generation.owner
        priority = self.settings.classes[request_class].priority
        urgent = priority == self.settings.top_priority
        claim = Claim(priority, owner.sender, order.size_bytes)
        prepared = await self._tokenizer.prepare(order.request, claim, urgent=urgent)
        generation.prompt_tokens = len(prepared.prompt.tokens)
        job = Job(generation.id, prepared.prompt, owner, request_class, order.max_tokens, order.sampling)
        job = replace(job, grammar=prepared.grammar, one_off=order.one_off, drafts=order.drafts)
        job = replace(job, followed=self._tokenizer.busy)
        self.engine.submit(generation, job)
        return prepared

    async def count_tokens(self, request: ChatRequest, claim: Claim) -> int:
        """Takes no slot, and does not wake the engine. Raises RequestError."""
        return await self._tokenizer.count(request, claim)

    def drop(self, generation: Generation) -> None:
        self.engine.drop(generation)

    def reconfigure(self, settings: Settings) -> None:
        self.settings = settings
        self.engine.reconfigure(settings)

    def status(self) -> EngineStatus:
        return self.engine.status().model_copy(update={"state": self.state, "detail": self.detail})

    async def close(self) -> None:
        await asyncio.gather(self.engine.close(), self._tokenizer.close())

    async def _wait_for_engine(self) -> None:
        try:
            await self.engine.worker.wait_ready()
        except NoGpuError as error:
            log.error("%s Waiting for it; /health answers 503 until then.", error)
            while not self.engine.worker.serving:
                await asyncio.sleep(_DEVICE_POLL_S)

    def _check_biased_tokens(self, sampling: Sampling) -> None:
        size = self.traits.vocabulary_size
        for token, _ in sampling.logit_bias:
            if not 0 <= token < size:
                message = f"`logit_bias` names token {token}; this model's ids run from 0 to {size - 1:,}."
                raise RequestError(message, param="logit_bias")
