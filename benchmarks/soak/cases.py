"""The requests that the soak repeats, and the answer that each gets when it runs alone."""

import math
import random
import string
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from benchmarks.soak.models import EMBEDDER, MAIN, SECOND, Models
from homeserve.api.parser import LARGE_BYTES
from tests.support.daemon import Daemon
from tests.support.projectors import asking_about, noise, saved
from tests.support.shaped import FIRST_BYTE_TOKEN
from tests.support.wire import CHAT, chunks_of, deltas_of

GROUPS = {"text": 72, "second model": 10, "picture": 8, "embedding": 8, "large body": 2}
"""The groups of requests, and each one's percentage of the cases."""

_SYSTEM_PROMPTS = ("Be brief.", "Be kind. " * 3, "Run the house. " * 4)
_LETTERS = string.ascii_lowercase[:16]
_TOWARD_LETTERS = {FIRST_BYTE_TOKEN + ord(letter): 6 for letter in _LETTERS}
"""Random bytes would mostly arrive as U+FFFD, which would hide a wrong token and never match a stop."""
_PICTURE_SIZES = ((160, 48), (48, 160), (128, 64))
_VECTOR_TOLERANCE = 0.005
"""The distance between unit vectors that rounding explains. An embedder's cache is always f16."""


class Answer(NamedTuple):
    ending: str
    """The finish reason, or the error's code."""
    text: str = ""
    tokens: int = 0
    vectors: tuple[tuple[float, ...], ...] = ()

    @property
    def completed(self) -> bool:
        return self.ending in ("stop", "length")

    def matches(self, other: "Answer") -> bool:
        return (
            self._replace(vectors=()) == other._replace(vectors=())
            and len(self.vectors) == len(other.vectors)
            and max(map(math.dist, self.vectors, other.vectors), default=0) < _VECTOR_TOLERANCE
        )


@dataclass(frozen=True, eq=False)
class Case:
    group: str
    body: dict[str, Any]

    @property
    def path(self) -> str:
        return "/v1/embeddings" if self.group == "embedding" else CHAT


def make_cases(count: int, rng: random.Random) -> list[Case]:
    """About this many, and at least one of each group."""
    sizes = {group: math.ceil(count * percent / 100) for group, percent in GROUPS.items()}
    return [Case(group, make_body(group, rng)) for group, size in sizes.items() for _ in range(size)]


def make_body(group: str, rng: random.Random) -> dict[str, Any]:
    if group == "embedding":
        inputs = [_letters(rng.choice([4, 24, 110]), rng) for _ in range(rng.randint(1, 4))]
        return {"model": EMBEDDER, "input": inputs}
    body = _make_chat(SECOND if group == "second model" else MAIN, rng)
    if group == "picture":
        picture = saved(noise(rng.randrange(2**31), rng.choice(_PICTURE_SIZES)))
        body["messages"][-1] = asking_about(_letters(4, rng), picture)
    if group == "large body":  # the daemon has a child parse it
        body["padding"] = " " * LARGE_BYTES
    return body


def _letters(length: int, rng: random.Random) -> str:
    return "".join(rng.choices(_LETTERS, k=length))


def _make_chat(model: str, rng: random.Random) -> dict[str, Any]:
    body = {
        "model": model,
        "messages": [
            {"role": "system", "content": rng.choice(_SYSTEM_PROMPTS)},
            {"role": "user", "content": _letters(rng.choice([4] * 28 + [24] * 8 + [110] * 3 + [300]), rng)},
        ],
        "max_tokens": rng.choice([1, 4, 4, 8, 8, 16, 16, 64]),
        "seed": rng.randrange(2**31),
        "temperature": rng.choice([0, 0.8, 1.2]),
        "logit_bias": _TOWARD_LETTERS,
    }
    if rng.random() < 0.4:
        body |= rng.choice([{"repeat_penalty": 1.3}, {"presence_penalty": 0.7, "frequency_penalty": 0.4}])
    if rng.random() < 0.2:
        body["max_tokens"] = 48  # past the keys, which are forced, and mostly to the end
        rooms = [_letters(4, rng), _letters(5, rng)]
        fields = {"room": {"enum": rooms}, "note": {"type": "string", "maxLength": 8}}
        schema = {
            "type": "object",
            "properties": fields,
            "required": list(fields),
            "additionalProperties": False,
        }
        return body | {
            "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        }
    stops = [_letters(2, rng) for _ in range(24)] if rng.random() < 0.4 else []
    return body | {"ignore_eos": True, "stop": stops}


def read_answer(response: httpx.Response) -> Answer:
    if not response.is_success:
        return Answer(response.json()["error"]["code"])
    if "event-stream" in response.headers["content-type"]:
        return _read_stream(response.text)
    body = response.json()
    if "data" in body:
        vectors = tuple(tuple(each["embedding"]) for each in body["data"])
        return Answer("stop", tokens=body["usage"]["prompt_tokens"], vectors=vectors)
    [choice], usage = body["choices"], body["usage"]
    return Answer(choice["finish_reason"], choice["message"]["content"] or "", usage["completion_tokens"])


def _read_stream(text: str) -> Answer:
    chunks, done = chunks_of(text)
    if errors := [chunk["error"]["code"] for chunk in chunks if "error" in chunk]:
        return Answer(errors[0])
    endings = [
        choice["finish_reason"] for chunk in chunks for choice in chunk["choices"] if choice["finish_reason"]
    ]
    if not (done and endings):
        return Answer("cut_short")
    return Answer(endings[0], "".join(deltas_of(chunks, "content")), chunks[-1]["usage"]["completion_tokens"])


def solo_answers(daemon: Daemon, cases: Iterable[Case]) -> dict[Case, Answer]:
    """Send the cases one at a time, with no drafts."""
    plain = {"X-Homeserve-Speculation": "off"}
    return {case: read_answer(daemon.http.post(case.path, json=case.body, headers=plain)) for case in cases}


def is_near_tie(models: Models, folder: Path, case: Case, answer: Answer, logits: float) -> bool:
    """Whether a solo run also gives this whole answer, once some letter is favoured by `logits`."""
    nudged = (
        replace(case, body=case.body | {"logit_bias": _TOWARD_LETTERS | {token: bias + logits}})
        for token, bias in _TOWARD_LETTERS.items()
    )
    with models.serve(folder) as daemon:
        return answer in solo_answers(daemon, nudged).values()
