"""Parse the header of one GGUF file, trusting none of its counts.

`gguf.GGUFReader` takes seconds over a large vocabulary, needs a local file and believes what it reads.
"""

import math
import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from homeserve.models.errors import ModelError

# Far above any real model, and low enough that nonsense is refused quickly and in little memory.
MAX_HEADER_BYTES = 128 * 1024**2
MAX_KEYS = 65_536
MAX_TENSORS = 262_144
MAX_ARRAY_ITEMS = 4 * 1024**2
MAX_NAME_BYTES = 65_535
MAX_DIMENSIONS = 4

MAX_KEPT_ITEMS = 4096
FIRST_READ_BYTES = 256 * 1024
DEFAULT_ALIGNMENT_BYTES = 32

STRING, ARRAY = 8, 9
NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


class TensorType(NamedTuple):
    """A ggml tensor type. The `gguf` package lists these too, but it imports numpy and lags the engine."""

    name: str
    block_values: int
    block_bytes: int


TENSOR_TYPES = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    8: TensorType("Q8_0", 32, 34),
    9: TensorType("Q8_1", 32, 36),
    10: TensorType("Q2_K", 256, 84),
    11: TensorType("Q3_K", 256, 110),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    15: TensorType("Q8_K", 256, 292),
    16: TensorType("IQ2_XXS", 256, 66),
    17: TensorType("IQ2_XS", 256, 74),
    18: TensorType("IQ3_XXS", 256, 98),
    19: TensorType("IQ1_S", 256, 50),
    20: TensorType("IQ4_NL", 32, 18),
    21: TensorType("IQ3_S", 256, 110),
    22: TensorType("IQ2_S", 256, 82),
    23: TensorType("IQ4_XS", 256, 136),
    24: TensorType("I8", 1, 1),
    25: TensorType("I16", 1, 2),
    26: TensorType("I32", 1, 4),
    27: TensorType("I64", 1, 8),
    28: TensorType("F64", 1, 8),
    29: TensorType("IQ1_M", 256, 56),
    30: TensorType("BF16", 1, 2),
    34: TensorType("TQ1_0", 256, 54),
    35: TensorType("TQ2_0", 256, 66),
    39: TensorType("MXFP4", 32, 17),
    40: TensorType("NVFP4", 64, 36),
    41: TensorType("Q1_0", 128, 18),
    42: TensorType("Q2_0", 64, 18),
    43: TensorType("F8_E4M3", 1, 1),
}


class Source(Protocol):
    """A file on the disk or on the hub. Its `str` names it in messages."""

    @property
    def size_bytes(self) -> int: ...

    def read(self, offset: int, count: int) -> bytes: ...


@dataclass(frozen=True)
class LongArray:
    """A placeholder for a long array such as the vocabulary. Only its length is kept."""

    length: int

    def __len__(self) -> int:
        return self.length


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    """Innermost dimension first."""
    type: str
    size_bytes: int


@dataclass(frozen=True)
class Shard:
    """One file of a model; most models have only one."""

    metadata: dict[str, Any]
    tensors: tuple[Tensor, ...]
    file_bytes: int
    header: bytes = field(repr=False)
    """The raw header bytes, if `keep_bytes` was set, to write a header-only copy for a dry run."""


def parse_shard(source: Source, keep_bytes: bool = False) -> Shard:
    cursor = Cursor(source)
    check_signature(source, cursor.buffer)
    cursor.take(8)
    tensor_count = cursor.count("tensors", MAX_TENSORS)
    key_count = cursor.count("metadata keys", MAX_KEYS)
    metadata = {cursor.string(MAX_NAME_BYTES): cursor.value() for _ in range(key_count)}
    placed = [read_tensor(cursor) for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT_BYTES)
    if not isinstance(alignment, int) or alignment <= 0 or alignment.bit_count() != 1:
        raise cursor.damaged("its alignment is not a power of two")
    data_start = cursor.position + -cursor.position % alignment
    whole_bytes = max((data_start + offset + tensor.size_bytes for tensor, offset in placed), default=0)
    if whole_bytes > source.size_bytes:
        raise ModelError(
            f"{source} is cut short: it has {source.size_bytes:,} of {whole_bytes:,} bytes. "
            "Finish the download or copy, or fetch it again."
        )
    header = bytes(cursor.buffer[: cursor.position]) if keep_bytes else b""
    return Shard(metadata, tuple(tensor for tensor, _ in placed), source.size_bytes, header)


def check_signature(source: Source, start: bytearray) -> None:
    if not start.startswith(b"GGUF"):
        raise ModelError(f"{source} {describe_non_gguf(bytes(start[:512]))}")
    if len(start) < 8:
        return  # The next read reports it as cut short.
    if int.from_bytes(start[4:8], "big") in (2, 3):
        raise ModelError(f"{source} is a big-endian GGUF, made for a mainframe. Get the ordinary build.")
    version = int.from_bytes(start[4:8], "little")
    if version not in (2, 3):
        raise ModelError(
            f"{source} is GGUF version {version}; the engine reads versions 2 and 3. "
            "Get a current build of the model."
        )


def describe_non_gguf(start: bytes) -> str:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        return "is empty. Download the model again."
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model itself. Run `git lfs pull` in its repository."
    if start[8:10] == b'{"' or start.startswith(b"PK\x03\x04"):
        return "holds safetensors, PyTorch or zipped weights, not a GGUF. Get a GGUF build of the model."
    if text.startswith(b"<"):
        return (
            "is an HTML page, not a model. Download from the file's /resolve/ address instead of its "
            "/blob/ page, or name it as hf:OWNER/REPO/FILE.gguf."
        )
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "is in the old GGML format, which the engine no longer reads. Get a GGUF build of the model."
    return "is not a GGUF file: it does not start with the letters GGUF. Choose a .gguf model."


class Cursor:
    """Reads a source in order. Each fetch doubles the buffer, since it may be a network round trip."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.buffer = bytearray(source.read(0, min(FIRST_READ_BYTES, source.size_bytes)))
        self.position = 0

    def damaged(self, reason: str) -> ModelError:
        return ModelError(f"{self.source} has a damaged header: {reason}. Download the model again.")

    def fetch_to(self, end: int) -> None:
        have = len(self.buffer)
        if end <= have:
            return
        if end > MAX_HEADER_BYTES:
            raise self.damaged(f"it claims to be over {MAX_HEADER_BYTES:,} bytes long")
        if end <= self.source.size_bytes:
            self.buffer += self.source.read(have, min(max(end, 2 * have), self.source.size_bytes) - have)
        if end > len(self.buffer):
            raise ModelError(
                f"{self.source} is cut short: it ends inside its header, at {self.source.size_bytes:,} "
                "bytes. Finish the download or copy, or fetch it again."
            )

    def take(self, count: int) -> int:
        """Step over `count` bytes and return where they start."""
        self.fetch_to(self.position + count)
        self.position += count
        return self.position - count

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{layout}", self.buffer, self.take(struct.calcsize(f"<{layout}")))

    def count(self, what: str, limit: int, layout: str = "Q") -> int:
        count: int = self.numbers(layout)[0]
        if count > limit:
            raise self.damaged(f"it claims {count:,} {what}")
        return count

    def string(self, limit_bytes: int = MAX_HEADER_BYTES) -> str:
        start = self.take(self.count("bytes in one string", limit_bytes))
        return self.buffer[start : self.position].decode(errors="replace")

    def number_format(self, kind: int) -> str:
        if kind not in NUMBER_FORMATS:
            raise self.damaged(f"it holds a value of unknown type {kind}")
        return NUMBER_FORMATS[kind]

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind == STRING:
            return self.string()
        if kind == ARRAY:
            return self.array()
        return self.numbers(self.number_format(kind))[0]

    def array(self) -> list[Any] | LongArray:
        (kind,) = self.numbers("I")
        length = self.count("items in one array", MAX_ARRAY_ITEMS)
        if length <= MAX_KEPT_ITEMS:
            if kind == STRING:
                return [self.string() for _ in range(length)]
            return list(self.numbers(f"{length}{self.number_format(kind)}"))
        if kind == STRING:
            self.skip_strings(length)
        else:
            self.take(length * struct.calcsize(f"<{self.number_format(kind)}"))
        return LongArray(length)

    def skip_strings(self, count: int) -> None:
        # Nearly all of a header's reading time is this loop, hence the local names.
        unpack, buffer, position = struct.Struct("<Q").unpack_from, self.buffer, self.position
        last_safe = len(buffer) - 8
        for _ in range(count):
            if position > last_safe:
                self.fetch_to(position + 8)
                last_safe = len(buffer) - 8
            position += 8 + unpack(buffer, position)[0]
        self.take(position - self.position)


def read_tensor(cursor: Cursor) -> tuple[Tensor, int]:
    """Return a tensor and the offset of its data."""
    name = cursor.string(MAX_NAME_BYTES)
    shape = cursor.numbers(f"{cursor.count('dimensions in one tensor', MAX_DIMENSIONS, 'I')}Q")
    kind, offset = cursor.numbers("IQ")
    if kind not in TENSOR_TYPES:
        raise ModelError(
            f"{cursor.source} uses tensor type {kind}, which this engine does not have: it was made for "
            "another version or a fork of llama.cpp. Get a common quantization, such as Q4_K_M."
        )
    type_name, block_values, block_bytes = TENSOR_TYPES[kind]
    values = math.prod(shape)
    if values >= 2**48 or (shape or (1,))[0] % block_values:
        raise cursor.damaged(f"it claims a {type_name} tensor of shape {shape}")
    return Tensor(name, shape, type_name, values // block_values * block_bytes), offset
