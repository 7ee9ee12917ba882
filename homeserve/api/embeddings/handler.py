"""Takes an embedding or reranking request from its body to its vectors or scores."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from starlette.types import ASGIApp, Send

from homeserve.api.classify import classify_texts
from homeserve.api.embeddings.replies import Answer
from homeserve.api.embeddings.requests import EmbeddingRequest
from homeserve.api.handler import WorkHandler
from homeserve.api.routing import Call
from homeserve.kinds.embedding.model import EmbeddingModel
from homeserve.kinds.embedding.protocol import Input
from homeserve.values.errors import RequestError
from homeserve.values.jobs import RequestKind

_QUERY_CHARACTERS = 512  # Open WebUI's chunks have about 1,000
_QUERIES_AT_ONCE = 4
_MOST_TRUNCATED_SHOWN = 100
_PIECE_BYTES = 256 * 1024


@dataclass(frozen=True, slots=True)
class Embedding:
    """The handler of one route."""

    kind: RequestKind
    read: Callable[[Any], EmbeddingRequest]
    word: Callable[[Answer], Iterator[bytes]]

    async def __call__(self, call: Call) -> ASGIApp:
        return _EmbeddingHandler(call, self)


class _EmbeddingHandler(WorkHandler):
    def __init__(self, call: Call, route: Embedding) -> None:
        super().__init__(call)
        self._route = route
        self._open_request.kind = route.kind
        self._truncated: list[int] = []

    def _headers(self) -> dict[str, str]:
        shown, rest = self._truncated[:_MOST_TRUNCATED_SHOWN], self._truncated[_MOST_TRUNCATED_SHOWN:]
        positions = ", ".join([*map(str, shown), *([f"and {len(rest)} more"] if rest else [])])
        return super()._headers() | ({"x-homeserve-truncated-inputs": positions} if positions else {})

    async def _serve(self, send: Send) -> str:
        request = self._open_request
        async with self._body(self._route.read) as asked:  # from here on, the model's queue bounds it
            preset = self._call.names.resolve_embedder(asked.model, self._route.kind)
            self._backend.requests.assign(request, preset)
        model, self._ignored = preset.model, asked.ignored
        was_loaded = model.presence == "loaded"
        call, awaited = self._call, self._is_awaited(asked, model)
        request.request_class = classify_texts(
            asked.model, call.http.headers, call.caller, model.settings.classes, awaited=awaited
        )
        with self._watching_client():
            outputs = await model.compute(request, _inputs_for(model, asked))
        if asked.unload:
            await self._unload_afterwards(model)
        values = [output.values or b"" for output in outputs]
        self._truncated = [position for position, output in enumerate(outputs) if output.truncated]
        load_s = 0.0 if was_loaded else request.timings.queue_s
        figures = request.prompt_tokens, request.age_s, load_s
        await self._send(
            self._route.word(Answer(asked, preset.name, values, *figures, model.gives_probabilities)), send
        )
        return "stop"

    def _is_awaited(self, asked: EmbeddingRequest, model: EmbeddingModel) -> bool:
        """Guess whether a person waits for this. A search is short, and comes with few others."""
        characters = sum(len(given.text) for given in asked.inputs[: _QUERY_CHARACTERS + 1])
        short = len(asked.inputs) <= _QUERIES_AT_ONCE and characters <= _QUERY_CHARACTERS
        awaited = short or self._route.kind == "reranking"
        return awaited and model.awaited_by(self._open_request.owner) < _QUERIES_AT_ONCE

    async def _send(self, pieces: Iterator[bytes], send: Send) -> None:
        described = {**self._headers(), "content-type": "application/json"}
        headers = [(name.encode(), value.encode()) for name, value in described.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        body = bytearray()
        for piece in pieces:
            body += piece
            if len(body) >= _PIECE_BYTES:
                await send({"type": "http.response.body", "body": bytes(body), "more_body": True})
                body.clear()
                await asyncio.sleep(0)  # others' tokens go out meanwhile
        await send({"type": "http.response.body", "body": bytes(body)})


def _inputs_for(model: EmbeddingModel, asked: EmbeddingRequest) -> list[Input]:
    """Check a request's inputs against its model, and mark whether they may be cut."""
    if asked.inputs and (dimensions := asked.inputs[0].dimensions or 0) > model.width:
        message = (
            f"`dimensions` is {dimensions:,}, but this model's vectors have {model.width:,}. Leave it out, "
            f"and set the app's index to {model.width}."
        )
        raise RequestError(message, param="dimensions")
    truncate = model.has_full_context if asked.truncate is None else asked.truncate
    return [given._replace(truncate=truncate) for given in asked.inputs]
