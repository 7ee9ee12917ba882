"""Encode embeddings and rerank scores as JSON, in pieces, since a reply can hold millions of numbers."""

import base64
import math
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pydantic_core import to_json  # many times quicker than `json` at writing floats

from homeserve.api.embeddings.requests import EmbeddingRequest
from homeserve.api.routing import Json


@dataclass(frozen=True, slots=True)
class Answer:
    request: EmbeddingRequest
    served: str
    values: list[bytes]
    """For each input, its vector or score as packed float32."""
    prompt_tokens: int
    total_s: float
    load_s: float
    probabilities: bool = False
    """The scores already lie between 0 and 1."""

    @property
    def usage(self) -> Json:
        return {"prompt_tokens": self.prompt_tokens, "total_tokens": self.prompt_tokens}


def openai(answer: Answer) -> Iterator[bytes]:
    spell = _base64 if answer.request.base64 else _floats
    data = ({"object": "embedding", "index": n, "embedding": spell(v)} for n, v in enumerate(answer.values))
    return _with_lists({"object": "list", "model": answer.served, "usage": answer.usage}, data=data)


def ollama(answer: Answer) -> Iterator[bytes]:
    head = {
        "model": answer.request.model,
        "total_duration": round(answer.total_s * 1e9),
        "load_duration": round(answer.load_s * 1e9),
        "prompt_eval_count": answer.prompt_tokens,
    }
    return _with_lists(head, embeddings=map(_floats, answer.values))


def ollama_prompt(answer: Answer) -> Iterator[bytes]:
    yield to_json({"embedding": _floats(b"".join(answer.values))})


def rerank(answer: Answer) -> Iterator[bytes]:
    """Encode the scores, best first. They come twice: Open WebUI reads `results`, and Continue `data`."""
    request, scores = answer.request, _floats(b"".join(answer.values))
    best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: request.top_n]

    def result(index: int) -> Json:
        score = scores[index] if answer.probabilities else _sigmoid(scores[index])
        document = {"document": {"text": request.inputs[index].text}} if request.return_documents else {}
        return {"index": index, "relevance_score": score, **document}

    head = {"object": "list", "model": answer.served, "usage": answer.usage}
    return _with_lists(head, results=map(result, best), data=map(result, best))


def _with_lists(head: Json, **lists: Iterable[object]) -> Iterator[bytes]:
    yield to_json(head).removesuffix(b"}")
    for name, items in lists.items():
        yield b',"%b":[' % name.encode()
        for index, item in enumerate(items):
            yield b"," * bool(index) + to_json(item)
        yield b"]"
    yield b"}"


def _floats(values: bytes) -> list[float]:
    return array("f", values).tolist()


def _base64(values: bytes) -> str:
    return base64.b64encode(values).decode()


def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-max(logit, -700)))
