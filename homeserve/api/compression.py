"""Unpack a compressed request body a piece at a time, so that its size can be checked as it grows."""

import sys
import zlib
from collections.abc import Iterator
from typing import Protocol

from homeserve.values.errors import RequestError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_ENCODINGS = ("gzip", "x-gzip", "deflate", "zstd")
_PIECE_BYTES = 256 * 1024
_ZSTD_WINDOW_BITS = 23  # 8 MiB, the most that HTTP allows (RFC 9659)
# A body may be several compressed streams in a row. Each costs a copy of the input that follows it.
_MOST_STREAMS = 1024


class _Stream(Protocol):
    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, /, max_length: int) -> bytes: ...


class Unpacker:
    """Unpacks one body. Every method raises RequestError."""

    def __init__(self, encoding: str) -> None:
        if encoding not in _ENCODINGS:
            way_out = "Send plain JSON, or compress it once with gzip, deflate or zstd."
            message = f"Bodies encoded as {encoding[:20]!r} are not offered. {way_out}"
            raise RequestError(message, 415, "not_offered")
        self._encoding = encoding
        self._stream: _Stream | None = None
        self._streams = 0

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yield what the body's next bytes unpack to, in pieces of a bounded size."""
        while data or self._stream:
            stream = self._stream = self._stream or self._new_stream(data[0])
            try:
                piece = stream.decompress(data, _PIECE_BYTES)
            except (zlib.error, zstd.ZstdError):
                raise self._damaged() from None
            yield piece
            if stream.eof:
                self._stream, data = None, stream.unused_data
            elif len(piece) < _PIECE_BYTES:
                return
            else:
                data = getattr(stream, "unconsumed_tail", b"")  # zstd keeps this input itself

    def finish(self) -> None:
        if self._stream:
            raise self._damaged()

    def _new_stream(self, first_byte: int) -> _Stream:
        self._streams += 1
        if self._streams > _MOST_STREAMS:
            raise self._damaged()
        if self._encoding == "zstd":
            options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_BITS}
            return zstd.ZstdDecompressor(options=options)
        if self._encoding != "deflate":
            return zlib.decompressobj(zlib.MAX_WBITS + 16)
        # Some clients leave out the zlib header that `deflate` should have.
        has_header = first_byte & 0x0F == zlib.DEFLATED
        return zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)

    def _damaged(self) -> RequestError:
        return RequestError(
            f"The body cannot be unpacked as {self._encoding}: it is cut short, damaged or packed in an "
            "unusual way. Send plain JSON, with no Content-Encoding."
        )
