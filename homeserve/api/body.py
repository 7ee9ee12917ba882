"""Reads, parses and validates a request's body, and refuses early whatever would be costly to parse."""

import asyncio
import json
import math
import re
from collections.abc import Iterator
from functools import cache
from itertools import accumulate
from typing import Any, ClassVar, NoReturn, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from starlette.requests import ClientDisconnect, Request

from homeserve.api.compression import Unpacker
from homeserve.api.ignored import Keys, path_to, unread_keys
from homeserve.serving.body_budget import SMALL_BYTES, BodyRoom
from homeserve.serving.outcomes import hung_up
from homeserve.values.errors import RequestError

MAX_DEPTH = 64
MAX_MARKS = 500_000
"""The most strings, commas and brackets in a body. Parsed, each costs about 70 times its size."""
UPLOAD_S = 60.0

# The closing quote is optional so that a cut string is passed over once, not once for each quote in it.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_STEPS = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")


class Body(BaseModel):
    """The base of every request body. Null means the default, 8.0 is 8, and `unread` names unknown fields.

    A name may be in any case, since Go's servers take that and their clients have come to rely on it.
    """

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True, extra="allow")
    also_read: ClassVar[Keys] = {}
    """The keys that are read although no field declares them."""

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            raise ValueError("should be a JSON object")
        given = {name: value for name, value in fields.items() if value is not None}
        for name in [name for name in given if not name.islower()]:
            if (lower := name.lower()) not in given and (lower in _spellings(cls) or lower in cls.also_read):
                given[lower] = given.pop(name)
        return given

    def unread(self, path: str = "") -> Iterator[str]:
        """Name the keys that nothing reads, in this body and in those inside it."""
        if extra := self.model_extra:
            # A field that came under two of its names loses nothing if both say the same.
            fields = _spellings(type(self))
            rest = {n: v for n, v in extra.items() if n not in fields or v != getattr(self, fields[n])}
            yield from unread_keys(rest, path, self.also_read)
        for name, value in vars(self).items():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, Body):
                    yield from item.unread(path_to(name, path))


@cache
def _spellings(model: type[Body]) -> dict[str, str]:
    """Each name that a client may send, with the field that it fills."""
    return {
        str(spelling): name
        for name, field in model.model_fields.items()
        for spelling in getattr(field.validation_alias, "choices", [field.validation_alias or name])
    }


BodyT = TypeVar("BodyT", bound=Body)


async def read_body(request: Request, limit_bytes: int, room: BodyRoom | None = None) -> bytes:
    """Read a body of at most `limit_bytes`, within `room`, which is left at its size. Raises RequestError.

    The limit holds both before and after unpacking. A body of unknown length, as a compressed one is, gets
    the room of a small one first, and that of the largest if it outgrows it.
    """
    encoding = request.headers.get("content-encoding", "").strip().lower()
    unpacker = None if encoding in ("", "identity") else Unpacker(encoding)
    chunked = "transfer-encoding" in request.headers
    declared_bytes = 0 if chunked else int(request.headers.get("content-length", 0))
    _check_size(declared_bytes, limit_bytes)
    if room:
        await room.resize(min(SMALL_BYTES, limit_bytes) if chunked or unpacker else declared_bytes)
    body = bytearray()  # a list of small parts would leave the heap in pieces that are never given back
    sent_bytes = 0
    try:
        async with asyncio.timeout(UPLOAD_S):
            async for part in request.stream():
                _check_size(sent_bytes := sent_bytes + len(part), limit_bytes)
                for piece in unpacker.feed(part) if unpacker else [part]:
                    _check_size(len(body) + len(piece), limit_bytes)
                    body += piece
                    if room and len(body) > room.ticket.size_bytes:
                        await room.resize(limit_bytes)
                    if unpacker:
                        await asyncio.sleep(0)  # other replies stream on between the pieces
    except ClientDisconnect:
        raise hung_up() from None
    except TimeoutError:
        message = f"The body had not arrived after {UPLOAD_S:g} s. Check Content-Length and the network."
        raise RequestError(message, 408, "body_timeout") from None
    if unpacker:
        unpacker.finish()
    if room:
        await room.resize(len(body))
    return bytes(body)


def parse_json(data: bytes) -> Any:
    _check_structure(data)
    try:
        value = json.loads(data.decode("utf-8-sig"), parse_float=_finite, parse_constant=_not_a_number)
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON in UTF-8: {error}.", 400, "invalid_json") from None
    if _SURROGATE_ESCAPE.search(data):
        # JavaScript apps cut text in the middle of an emoji. The half that is left becomes U+FFFD.
        units = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass")
        value = json.loads(units.decode("utf-16", "replace"))
    return value


def validate(model: type[BodyT], fields: object) -> BodyT:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        problem = error.errors(include_url=False, include_input=False, include_context=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:60]}" for step in problem["loc"])
    param = "".join(steps).removeprefix(".")
    subject = f"`{param}`" if param else "The body"
    if problem["type"] == "missing":
        raise RequestError(f"{subject} is required.", param=param)
    reason = problem["msg"].removeprefix("Value error, ")
    reason = re.sub(r"^\w+ should", "should", reason).replace(" after validation", "")
    joint = " " if reason.startswith("should") else ": "
    raise RequestError(f"{subject}{joint}{reason}.", param=param or None)


def _check_size(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise RequestError(
            f"The body is at least {size_bytes:,} bytes; the limit is {limit_bytes:,}. "
            "Send less, or raise `limits.body_bytes`.",
            413,
            "body_too_large",
        )


def _check_structure(data: bytes) -> None:
    marks = _STRING.sub(b'"', data, count=MAX_MARKS + 1).translate(None, _NOT_MARKS)
    if len(marks) > MAX_MARKS:
        message = f"The body has more than {MAX_MARKS:,} strings, commas and brackets. Send less."
        raise RequestError(message, 413, "body_too_large")
    brackets = marks.translate(None, b'",')
    depth = max(accumulate(map(_DEPTH_STEPS.__getitem__, brackets)), default=0)
    if depth > MAX_DEPTH:
        message = f"The body is nested {depth:,} levels deep; the limit is {MAX_DEPTH}. Flatten it."
        raise RequestError(message, 400, "body_too_deep")


def _finite(text: str) -> float:
    number = float(text)
    return number if math.isfinite(number) else _not_a_number(text)


def _not_a_number(text: str) -> NoReturn:
    raise ValueError(f"{text[:20]} is not a finite number")
