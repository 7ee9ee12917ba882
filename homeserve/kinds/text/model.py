"""A chat model that is being served: its file, its settings, its tokenizer and its engine."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from homeserve.chat.pictures import refuse_if_asked_about_a_picture, with_pictures
from homeserve.chat.reply import Prepared
from homeserve.chat.requests import AnsweredChat, ChatRequest, Message, TextRequest
from homeserve.chat.strict import StrictValue
from homeserve.kinds.model import Model, ModelSpec
from homeserve.kinds.request import OpenRequest
from homeserve.kinds.text.engine import WORKER_MODULE, Engine
from homeserve.kinds.text.next_turns import NextTurns
from homeserve.kinds.text.tokenizer.client import Tokenizer
from homeserve.kinds.text.tokenizer.protocol import ModelTraits
from homeserve.kinds.text.vision.pipeline import VisionPipeline
from homeserve.process.semaphore import Ticket
from homeserve.residency.device_turns import Demand, Holder
from homeserve.scheduler.cache import WORTH_KEEPING_TOKENS
from homeserve.status import ModelStatus
from homeserve.values.errors import ConfigError, HomeserveError, NoGpuError, RequestError, unavailable
from homeserve.values.jobs import Job, RequestClass, Sampling
from homeserve.values.status import EngineState, EngineStatus

log = logging.getLogger(__name__)

_DEVICE_POLL_S = 0.25
_KEPT_BODY_BYTES = 1024**2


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


class ChatModel(Model):
    def __init__(self, spec: ModelSpec, worker_module: str = WORKER_MODULE) -> None:
        super().__init__(spec)
        params = spec.sized.plan.params
        self.vision = spec.projector and VisionPipeline(spec.file, spec.projector, params, self._changed)
        rows_file = self.vision.store.file if self.vision else -1
        self.engine = Engine(spec.file, params, self.settings, worker_module, rows_file)
        self.worker = self.engine.worker
        self.drain_from: int | None = None
        """While another model waits for its room, requests of this priority or a later one are not begun."""
        self._tokenizer = Tokenizer(spec.file, params.context_tokens, self.settings.chat_template)
        self._next_turns = NextTurns(self._tokenizer, self.engine, lambda: self.busy)
        self._traits: ModelTraits | None = None
        self._tokenizing = 0
        self._waiting: dict[OpenRequest, Job] = {}
        """Tokenized, and not yet given to the engine."""
        self._chats: WeakKeyDictionary[OpenRequest, ChatRequest] = WeakKeyDictionary()
        """Those that may have a next turn, with their pictures as tokens."""
        self._looking: set[OpenRequest] = set()
        """Their pictures are being read, which needs the model's room."""
        self._put_aside: dict[OpenRequest, int] = {}
        """The replies that were open when it was last unloaded, and their lengths then."""

    @property
    def serving(self) -> bool:
        return self._traits is not None and self.engine.worker.serving

    @property
    def state(self) -> EngineState:
        worker = self.engine.worker
        return "loading" if worker.serving and not self.serving else worker.published_state

    @property
    def detail(self) -> str:
        return super().detail or ("" if self.serving else "Reading the model's vocabulary.")

    @property
    def traits(self) -> ModelTraits:
        """Raises RequestError until its vocabulary has been read."""
        if self._traits is None:
            raise unavailable(self.detail, "engine_unavailable")
        return self._traits

    @property
    def busy(self) -> bool:
        return bool(self._tokenizing or self._waiting) or super().busy

    @property
    def catching_up(self) -> bool:
        """A reply that was put aside has not made a token since."""
        self._put_aside = {
            g: n for g, n in self._put_aside.items() if g.stage == "engine" and len(g.reply) == n
        }
        return bool(self._put_aside)

    async def open(self) -> None:
        self.engine.start(asleep=True)
        await self._read_traits()

    async def start(self) -> None:
        """In place of `open`, for the default model as the daemon starts: return once it is loaded.

        A model that cannot be loaded raises HomeserveError; a GPU is waited for.
        """
        self.engine.start()
        try:
            await self._read_traits()
        except ConfigError:
            raise
        except HomeserveError:
            # The engine knows the cause better. A GPU build, for one, cannot be imported without its driver.
            await self._wait_for_engine()
            await self._read_traits()
        await self._wait_for_engine()

    async def submit(self, open_request: OpenRequest, order: TextOrder) -> Prepared:
        """Raises RequestError. Otherwise the generation is fed until it ends, or is handed to `drop`."""
        self._check_biased_tokens(order.sampling)
        request_class, owner = open_request.request_class, open_request.owner
        priority = self.settings.classes[request_class].priority
        urgent = priority == self.settings.top_priority
        ticket = Ticket(priority, owner.sender, order.size_bytes)
        self._tokenizing += 1
        try:
            request, prepared = await self._prepare(open_request, order.request, ticket, urgent)
        except BaseException:
            self.drop(open_request)
            raise
        finally:
            self._tokenizing -= 1
        open_request.prompt_tokens = len(prepared.prompt.tokens)
        if isinstance(request, ChatRequest):
            self._next_turns.forget_overtaken(owner.id, request)
            # Only a chat that had to be trimmed can be much larger than the context.
            small = not prepared.truncated or order.size_bytes <= _KEPT_BODY_BYTES
            if small and not order.one_off and not request.continue_final_message:
                self._chats[open_request] = request
        job = Job(open_request.id, prepared.prompt, owner, request_class, order.max_tokens, order.sampling)
        job = replace(job, grammar=prepared.grammar, one_off=order.one_off, drafts=order.drafts)
        job = replace(job, thought_budget=prepared.thought_budget, followed=self._tokenizer.busy)
        self._waiting[open_request], open_request.stage = job, "engine"
        self.on_change()
        if open_request not in self._waiting and open_request not in self.engine.open_requests:
            self.drop(open_request)
            await open_request.read()  # the engine has refused it, and this raises why
        return prepared

    def expect_next_turn(self, open_request: OpenRequest, reply: Message) -> None:
        """Once the client has the reply: get its chat's next turn ready, where the cache would fall short."""
        request = self._chats.pop(open_request, None)
        if not request or (self.worker.loaded.rewinds and not self.traits.rewrites_turns):
            return
        # A short reply is read again in no time, but a round of tool calls is rewritten from its start.
        if len(open_request.reply) >= WORTH_KEEPING_TOKENS or request.messages[-1].role == "tool":
            cut_short = open_request.finish_reason == "length"
            self._next_turns.add(open_request, AnsweredChat(request, reply, cut_short))

    async def count_tokens(self, request: ChatRequest, ticket: Ticket) -> int:
        """Takes no slot, and does not wake the engine. Raises RequestError."""
        return await self._tokenizer.count(self.vision.guess(request) if self.vision else request, ticket)

    async def validate(self, open_request: OpenRequest, values: Sequence[StrictValue]) -> None:
        """Raises RequestError if the finished reply breaks a strict schema."""
        if values:
            priority = self.settings.classes[open_request.request_class].priority
            await self._tokenizer.validate(values, Ticket(priority, open_request.owner.sender))

    def drop(self, open_request: OpenRequest) -> None:
        self._waiting.pop(open_request, None)
        self.engine.drop(open_request)
        if self.vision:
            self.vision.release(open_request.id)
        self.on_change()

    def begin_waiting(self) -> None:
        """Give the engine the requests that it may begin. That wakes it, so it must have been given room."""
        for open_request in self._admitted():
            try:
                self.engine.submit(open_request, self._waiting.pop(open_request))
            except RequestError as error:
                open_request.end(error)

    def demands(self) -> dict[Holder, Demand | None]:
        """Like a long prompt, a picture ranks no higher than a document, unless it is of the top class."""
        classes = (
            open_request.request_class for open_request in (*self.engine.open_requests, *self._admitted())
        )
        demands: dict[Holder, Demand | None] = {
            self.engine: self._demand(classes, stepping=self.engine.stepping)
        }
        if self.vision:
            priority, demands[self.vision.encoder] = self.vision.priority, None
            if priority is not None and self.vision.encoder.worker.state == "ready":
                if priority != self.settings.top_priority:
                    priority = max(priority, self.settings.classes["document"].priority)
                demands[self.vision.encoder] = Demand(priority, self.sized.encodes_on)
        return demands

    def sleep(self) -> None:
        self._put_aside = {
            open_request: len(open_request.reply) for open_request in self.engine.open_requests
        }
        self.drain_from = None
        self.engine.sleep()

    def reconfigure(self, spec: ModelSpec) -> None:
        super().reconfigure(spec)
        self.engine.reconfigure(self.settings)

    def engine_status(self) -> EngineStatus:
        status = self.engine.status()
        waiting = status.waiting + len(self._waiting)
        return status.model_copy(update={"state": self.state, "detail": self.detail, "waiting": waiting})

    def status(self) -> ModelStatus:
        engine = self.engine_status()
        shared = ("slots", "running", "waiting", "paused", "pool_tokens", "pool", "totals")
        return self._status(**{name: getattr(engine, name) for name in shared})

    async def close(self) -> None:
        self._next_turns.close()
        await asyncio.gather(self.engine.close(), self._tokenizer.close())
        if self.vision:
            await self.vision.close()

    async def _prepare(
        self, open_request: OpenRequest, request: TextRequest, ticket: Ticket, urgent: bool
    ) -> tuple[TextRequest, Prepared]:
        """Also gives the request as it was tokenized, which holds no picture files."""
        if not (isinstance(request, ChatRequest) and any(message.images for message in request.messages)):
            return request, await self._tokenizer.prepare(request, ticket, urgent=urgent)
        if not self.vision:
            refuse_if_asked_about_a_picture(request)
            request = with_pictures(request, lambda _: b"")
            return request, await self._tokenizer.prepare(request, ticket, urgent=urgent)
        self._looking.add(open_request)
        try:
            measured = await self.vision.measure(request, open_request.owner.id, ticket)
            prepared = await self._tokenizer.prepare(measured.request, ticket, urgent=urgent)
            prompt = await self.vision.encode(open_request.id, measured, prepared.prompt, ticket)
            return measured.request, replace(prepared, prompt=prompt)
        finally:
            self._looking.remove(open_request)

    def _changed(self) -> None:
        self.on_change()

    def _classes_served(self) -> Iterable[RequestClass]:
        return (
            open_request.request_class
            for open_request in (*self.engine.open_requests, *self._admitted(), *self._looking)
        )

    def _admitted(self) -> list[OpenRequest]:
        limit, classes = self.drain_from, self.settings.classes
        return [g for g in self._waiting if limit is None or classes[g.request_class].priority < limit]

    async def _read_traits(self) -> None:
        traits = self._traits = await self._tokenizer.start()
        log.log(
            logging.WARNING if traits.generic_tools else logging.INFO, "%s", traits.describe_tools(self.name)
        )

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
