"""Encode `/api/generate`'s `context`, an opaque list of numbers that a client sends back to continue.

Ollama's holds token ids. Ours holds the text, three bytes to a number, so that it can be trimmed by whole
turns and outlasts a change of model.
"""

from collections.abc import Sequence
from contextlib import suppress

from homeserve.api.routing import not_offered

_FORMAT_1 = 0x68_73_31_00
"""The first number of our format. It is too large to be a token id in one of Ollama's contexts."""
_SEPARATOR, _PADDING = b"\xff", b"\xfe"  # neither occurs in UTF-8


def pack(texts: Sequence[str]) -> list[int]:
    """Encode the system text, followed by each question and its answer."""
    data = _SEPARATOR.join(text.encode() for text in texts)
    groups = (data[start : start + 3].ljust(3, _PADDING) for start in range(0, len(data), 3))
    return [_FORMAT_1, *map(int.from_bytes, groups)]


def unpack(context: Sequence[int]) -> list[str]:
    if not context:
        return [""]
    if context[0] == _FORMAT_1:
        with suppress(OverflowError, UnicodeDecodeError):
            data = b"".join(number.to_bytes(3) for number in context[1:]).rstrip(_PADDING)
            if len(texts := data.split(_SEPARATOR)) % 2:
                return [text.decode() for text in texts]
    way_out = "Send back the whole `context` of this server's last reply, or use /api/chat."
    raise not_offered("Reading another server's `context`, or part of one,", way_out, param="context")
