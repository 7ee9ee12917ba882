"""Turns the pictures in a request into rows of embeddings that the chat model's worker can read.

Each is first only measured, so that a prompt can be trimmed or refused before anything costly is done.
"""

import asyncio
import hashlib
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from homeserve.chat.pictures import answered_message, spelled, with_pictures
from homeserve.chat.requests import ChatRequest
from homeserve.kinds.request import OpenRequest
from homeserve.kinds.text.vision.client import PictureEncoder
from homeserve.kinds.text.vision.protocol import Encode, LayOut, LoadEncoder, ReadPicture
from homeserve.kinds.text.vision.store import Picture, PictureStore
from homeserve.models.model_file import ModelFile
from homeserve.process.executor import ExecutorSpec, SubprocessExecutor
from homeserve.process.semaphore import PrioritySemaphore, Ticket
from homeserve.values.engine import EngineParams
from homeserve.values.errors import RequestError
from homeserve.values.jobs import Prompt
from homeserve.values.pictures import Block

T = TypeVar("T")

MOST_PICTURES = 64
_READER = ExecutorSpec("homeserve.kinds.text.vision.reader", "reader", "Decoding a picture", 10, idle_s=300)


@dataclass(frozen=True, slots=True)
class Measured:
    request: ChatRequest
    """The request, with each picture's tokens in place of its file."""
    files: dict[Picture, bytes]


class VisionPipeline:
    def __init__(
        self,
        model: ModelFile,
        projector: ModelFile,
        params: EngineParams,
        hang_s: float,
        on_change: Callable[[], None],
    ) -> None:
        vision = params.vision
        assert vision
        self.store = PictureStore(vision)
        self.encoder = PictureEncoder(
            LoadEncoder(model, projector, vision, params.threads, self.store.file), hang_s
        )
        self._picture_tokens, self._step_tokens = vision.picture_tokens, params.step_tokens
        self._reader = SubprocessExecutor(_READER)
        self._semaphore = PrioritySemaphore()
        self._room = PrioritySemaphore(
            lambda new, held: sum(c.size_bytes for c in (new, *held)) <= vision.store_bytes
        )
        self._row_bytes = vision.row_bytes
        self._in_use: dict[str, tuple[Ticket, list[Picture]]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._awake, self._on_change = False, on_change
        self.redoing = False
        """Whether the current picture is being encoded again, because an unload interrupted it."""

    @property
    def priority(self) -> int | None:
        """The priority of the most urgent request that waits for the encoder."""
        return self._semaphore.priority

    @property
    def encoding(self) -> bool:
        return self.encoder.awaits_answer() and self.encoder.worker.state == "ready"

    def wake(self) -> None:
        self._awake = True
        self.encoder.worker.wake()

    def sleep(self) -> None:
        self._awake, self.redoing = False, self.redoing or self.encoding
        self.encoder.worker.sleep()

    async def measure(self, request: ChatRequest, owner: str, ticket: Ticket) -> Measured:
        """Find each picture's tokens. A bad one is refused in the message being answered, else left out."""
        answered = answered_message(request.messages)
        asked_about = answered.images if answered else ()
        if len(asked_about) > MOST_PICTURES:
            message = f"A message may hold {MOST_PICTURES} pictures, not {len(asked_about):,}. Send fewer."
            raise RequestError(message, code="bad_picture", param="messages")
        files, spellings = {}, {}
        for file in reversed([*_files(request)][-MOST_PICTURES:]):
            try:
                picture = await self._measure(file, owner, ticket)
            except RequestError as error:
                if file in asked_about or error.status >= 500:
                    raise
            else:
                files[picture], spellings[file] = file, spelled(picture.layout, picture.first_row)
        return Measured(with_pictures(request, lambda file: spellings.get(file, b"")), files)

    def guess(self, request: ChatRequest) -> ChatRequest:
        """Give each picture the most tokens that it could take, so that counting needs no encoder."""
        return with_pictures(request, lambda _: spelled((Block(0, self._picture_tokens),), 0))

    async def encode(
        self, request: OpenRequest, measured: Measured, prompt: Prompt, ticket: Ticket
    ) -> Prompt:
        """Encode the pictures that the prompt has kept, and hold their rows until `release`."""
        blocks = {
            ~(picture.first_row + block.start): (picture, block)
            for picture in measured.files
            for block in picture.blocks
        }
        found = [(index, *blocks[token]) for index, token in enumerate(prompt.tokens) if token in blocks]
        if prompt.tokens[-1] < 0:
            raise RequestError("A prompt cannot end in a picture. Add some words.", param="messages")
        pictures = list(dict.fromkeys(picture for _, picture, _ in found))
        room = replace(ticket, size_bytes=self._row_bytes * sum(picture.rows for picture in pictures))
        await self._room.acquire(room)
        self._in_use[request.id] = room, pictures
        for picture in pictures:
            if picture not in self.store.encoded:
                await self._in_turn(ticket, self._encode(request, picture, measured.files[picture], ticket))
        return replace(prompt, blocks=tuple(block._replace(start=index) for index, _, block in found))

    def release(self, request_id: str) -> None:
        if held := self._in_use.pop(request_id, None):
            self._room.release(held[0])

    async def close(self) -> None:
        await asyncio.gather(self.encoder.close(), self._reader.close())
        for task in self._tasks:
            task.cancel()
        self.store.close()

    async def _measure(self, file: bytes, owner: str, ticket: Ticket) -> Picture:
        key = owner, (await asyncio.to_thread(hashlib.sha256, file)).digest()
        if picture := self.store.find(key):
            return picture
        pixels = await self._reader.ask(ReadPicture(file, size_only=True), replace(ticket))
        picture = self.store.add(key, await self._in_turn(ticket, self._ask(LayOut(pixels.size))))
        if needed := max(
            (b.rows for b in picture.blocks if b.whole and b.rows > self._step_tokens), default=0
        ):
            self.store.discard(picture)
            message = f"This model reads a picture in one step. Raise `limits.step_tokens` to {needed:,}."
            raise RequestError(message, code="encoder_failed", param="messages")
        return picture

    async def _encode(self, request: OpenRequest, picture: Picture, file: bytes, ticket: Ticket) -> None:
        if picture in self.store.encoded:  # an earlier request encoded it while this one waited
            return
        pixels = await self._reader.ask(ReadPicture(file), replace(ticket))
        self.store.make_room(picture.rows, [each for _, held in self._in_use.values() for each in held])
        try:
            with request.being_served():
                await self._ask(Encode(pixels, picture.first_row, picture.layout))
        except RequestError:
            self.store.discard(picture)
            raise
        self.store.encoded.add(picture)

    async def _ask(self, question: LayOut | Encode) -> Any:
        if self._awake:
            self.wake()  # an encoder that failed to load has put itself to sleep
        try:
            return await self.encoder.ask(question)
        finally:
            self.redoing = False

    async def _in_turn(self, ticket: Ticket, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` when the encoder is free. Once begun it is finished, even if its caller leaves."""
        try:
            await self._semaphore.acquire(ticket := replace(ticket))
        except asyncio.CancelledError:
            work.close()
            raise
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._semaphore.release(ticket))
        task.add_done_callback(lambda _: self._on_change())
        self._on_change()
        return await asyncio.shield(task)


def _files(request: ChatRequest) -> Iterator[bytes]:
    return (file for message in request.messages for file in message.images if isinstance(file, bytes))
