"""Compressed bodies, read as the daemon reads them."""

import asyncio
import gzip
import random
import zlib
from types import SimpleNamespace

import pytest
from starlette.requests import Request

from homeserve.api.body import read_body
from homeserve.api.compression import zstd
from homeserve.serving.body_budget import SMALL_BYTES, BodyBudget, BodyRoom
from homeserve.values.errors import RequestError

LIMIT_BYTES = 2**21
PACKERS = [
    ("gzip", gzip.compress),
    ("X-Gzip", gzip.compress),
    ("deflate", zlib.compress),
    ("deflate", lambda data: zlib.compress(data, wbits=-15)),
    ("zstd", zstd.compress),
]
each_encoding = pytest.mark.parametrize(("encoding", "pack"), PACKERS)


class Upload:
    def __init__(self, encoding, data, part_bytes=65536):
        self.parts = [data[start : start + part_bytes] for start in range(0, len(data), part_bytes)]
        self.headers = [(b"content-encoding", encoding.encode()), (b"content-length", b"%d" % len(data))]
        self.room = BodyRoom(BodyBudget(SimpleNamespace(body_bytes=LIMIT_BYTES)), 0, "kitchen")
        self.held_bytes = []

    async def receive(self):
        self.held_bytes.append(self.room.ticket.size_bytes)
        return {"type": "http.request", "body": self.parts.pop(0), "more_body": bool(self.parts)}

    def read(self):
        request = Request({"type": "http", "headers": self.headers}, self.receive)
        return asyncio.run(read_body(request, LIMIT_BYTES, self.room))

    def refusal(self):
        with pytest.raises(RequestError) as caught:
            self.read()
        return caught.value


@each_encoding
@pytest.mark.parametrize("size_bytes", [1, 2**18, 2**18 + 1, LIMIT_BYTES])
@pytest.mark.parametrize("part_bytes", [7, 65536])
def test_a_body_is_unpacked_whole_and_counted_at_that_size(encoding, pack, size_bytes, part_bytes):
    body = (random.Random(0).randbytes(500) * 5000)[:size_bytes]
    upload = Upload(encoding, pack(body), part_bytes)
    assert upload.read() == body and upload.room.ticket.size_bytes == size_bytes


@each_encoding
def test_a_body_over_the_limit_is_refused_before_the_rest_is_read(encoding, pack):
    upload = Upload(encoding, pack(bytes(LIMIT_BYTES)) * 100, part_bytes=50)
    sent = len(upload.parts)
    assert upload.refusal().code == "body_too_large" and len(upload.parts) > 0.9 * sent
    assert (upload.held_bytes[0], upload.held_bytes[-1]) == (SMALL_BYTES, LIMIT_BYTES)


@each_encoding
def test_streams_in_a_row_are_one_body_but_a_swarm_of_them_is_refused(encoding, pack):
    assert Upload(encoding, pack(b"[1,") + pack(b"2]")).read() == b"[1,2]"
    assert Upload(encoding, pack(b"") * 2000).refusal().status == 400


@each_encoding
def test_a_damaged_body_is_refused_with_the_way_out(encoding, pack):
    whole = pack(b'{"input": "Hi"}')
    for data in (whole[:-2], b"\xff" * 20, whole + b"\xff" * 20):
        error = Upload(encoding, data).refusal()
        assert error.status == 400 and "Send plain JSON" in error.message


@pytest.mark.parametrize("encoding", ["br", "gzip, gzip"])
def test_other_encodings_are_refused_with_those_that_work(encoding):
    error = Upload(encoding, b"{}").refusal()
    assert error.status == 415 and "gzip, deflate or zstd" in error.message
