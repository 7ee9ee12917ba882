"""From a request's bytes to a validated body, refusing early whatever would be costly to parse."""

import asyncio
import json
import math
import re
from itertools import accumulate
from typing import Any, NoReturn, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from starlette.requests import Request

from homeserve.values.errors import RequestError

MAX_DEPTH = 64
MAX_MARKS = 500_000
"""Strings, commas and brackets. Parsed, each costs about 70 times its size."""
UPLOAD_S = 60.0

# The closing quote is optional so that a cut string is passed over once, not once for each quote in it.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_STEPS = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")


class Body(BaseModel):
    """Lenient where clients are: unknown fields are ignored, null means the default, and 8.0 is 8.

    A name may be in any case, since Go's servers take that and their clients have come to rely on it.
    """

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            raise ValueError("should be a JSON object")
        given = {name: value for name, value in fields.items() if value is not None}
        return {name.lower(): value for name, value in given.items()} | given


BodyT = TypeVar("BodyT", bound=Body)


def announced_bytes(request: Request, limit_bytes: int) -> int:
    """The most that the body may hold. Raises RequestError if the head is enough to refuse it."""
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        message = f"Bodies encoded as {encoding[:20]!r} are not offered. Send plain JSON."
        raise RequestError(message, 415, "not_offered")
    if "transfer-encoding" in request.headers:
        return limit_bytes
    _check_size(size_bytes := int(request.headers.get("content-length", 0)), limit_bytes)
    return size_bytes


async def read_body(request: Request, limit_bytes: int) -> bytes:
    body = bytearray()  # a list of small parts would leave the heap in pieces that are never given back
    try:
        async with asyncio.timeout(UPLOAD_S):
            async for part in request.stream():
                _check_size(len(body) + len(part), limit_bytes)
                body += part
    except TimeoutError:
        message = f"The body had not arrived after {UPLOAD_S:g} s. Check Content-Length and the network."
        raise RequestError(message, 408, "body_timeout") from None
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
