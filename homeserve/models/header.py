"""Read and check a model's GGUF header: the metadata and tensor list of all its shards, local or remote."""

import re
import stat
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from homeserve.models.errors import MissingFileError, ModelError
from homeserve.models.parser import LongArray, Shard, Source, Tensor, parse_shard
from homeserve.values.jobs import RequestKind

SHARD_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
MAX_LAYERS = 4096
MAX_COUNT = 2**31 - 1
ENCODERS = re.compile(r"bert|embed|t5encoder")
REQUIRED_COUNTS = ("block_count", "context_length", "embedding_length")
MEAN_POOLING, FIRST_TOKEN_POOLING, LAST_TOKEN_POOLING, RANK_POOLING = 1, 2, 3, 4
DRAFTERS = ("eagle3", "gemma4-assistant", "dflash")
SCORING_TENSORS = ("cls.weight", "cls.output.weight")

Kind = Literal[RequestKind, "projector", "drafter"]
KIND_NAMES: dict[Kind, str] = {
    "chat": "a chat model",
    "embedding": "an embedding model",
    "reranking": "a reranking model",
    "projector": "a vision or audio projector (mmproj)",
    "drafter": "a drafter, which only guesses ahead for another model",
}
CHAT: tuple[Kind, ...] = ("chat",)
DRAFTING: tuple[Kind, ...] = ("chat", "drafter")
SERVABLE: tuple[Kind, ...] = get_args(RequestKind)


@dataclass(frozen=True)
class Header:
    metadata: Mapping[str, Any]
    """Keyed by full name, like `llama.block_count`. An array is a list, or a `LongArray` if very long."""
    tensors: tuple[Tensor, ...]
    shards: Mapping[str, Shard]
    """The model's files by name, in order."""

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def get(self, key: str, default: Any = None) -> Any:
        """A value under the architecture's prefix: `get("block_count")` reads `llama.block_count`."""
        return self.metadata.get(f"{self.architecture}.{key}", default)

    @property
    def kind(self) -> Kind:
        """What the model is for, judged by its architecture, pooling type and tensors."""
        if self.metadata.get("general.type") == "mmproj" or self.architecture == "clip":
            return "projector"
        if self.architecture in DRAFTERS:
            return "drafter"
        pooling = self.get("pooling_type")
        # Many rerankers declare no pooling, or that of the embedder they were trained from.
        if pooling == RANK_POOLING or any(tensor.name in SCORING_TENSORS for tensor in self.tensors):
            return "reranking"
        pools = pooling in (MEAN_POOLING, FIRST_TOKEN_POOLING, LAST_TOKEN_POOLING)
        if pools or ENCODERS.search(self.architecture) or self.get("attention.causal") is False:
            return "embedding"
        return "chat"

    @property
    def trained_tokens(self) -> int:
        return int(self.get("context_length"))

    @property
    def vocabulary_size(self) -> int:
        tokens = self.metadata.get("tokenizer.ggml.tokens")
        return len(tokens) if isinstance(tokens, list | LongArray) else int(self.get("vocab_size", 0))

    @property
    def weights_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.tensors)

    @property
    def file_bytes(self) -> int:
        return sum(shard.file_bytes for shard in self.shards.values())

    @property
    def main_tensor_type(self) -> str:
        """The type that holds the most bytes, such as `Q4_K`."""
        sizes: Counter[str] = Counter()
        for tensor in self.tensors:
            sizes[tensor.type] += tensor.size_bytes
        return sizes.most_common(1)[0][0]


class LocalFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            status = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            raise MissingFileError(f"There is no model at {path}.") from None
        except (OSError, ValueError) as error:
            raise self.unreadable(error) from None
        if not stat.S_ISREG(status.st_mode):
            what = "a folder" if stat.S_ISDIR(status.st_mode) else "a device, pipe or socket"
            raise ModelError(f"{path} is {what}, not a model. Name a .gguf file.")
        self.size_bytes = status.st_size

    def __str__(self) -> str:
        return str(self.path)

    def read(self, offset: int, count: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                return file.read(count)
        except OSError as error:
            raise self.unreadable(error) from None

    def unreadable(self, error: OSError | ValueError) -> ModelError:
        reason = error.strerror if isinstance(error, OSError) else error
        return ModelError(
            f"{self.path} cannot be read: {reason}. Check the path, and that this user may read the file "
            "and enter every folder above it."
        )


def read_header(path: Path, keep_bytes: bool = False) -> Header:
    """Read the header of the model at `path`, which may be any shard. Raises ModelError if unusable."""
    # Do not resolve symlinks: in the Hugging Face cache only a link's name leads to the other shards.
    return read_shards(path.name, lambda name: LocalFile(path.parent / name), keep_bytes)


def read_shards(name: str, open_sibling: Callable[[str], Source], keep_bytes: bool) -> Header:
    def read_sibling(sibling: str) -> Shard:
        try:
            return parse_shard(open_sibling(sibling), keep_bytes)
        except MissingFileError:
            raise ModelError(
                f"{source} is part of a split model, and the shard {sibling} is missing. "
                "Every shard must be in the same folder."
            ) from None

    source = open_sibling(name)
    shards = {name: parse_shard(source, keep_bytes)}
    count = shards[name].metadata.get("split.count", 1)
    if count not in (0, 1):
        names = shard_names(name)
        if len(names) != count or name not in names:
            raise ModelError(
                f"{source} is one of {count} shards, and the engine finds the others by name. "
                "Give them back their names, which end like -00001-of-00003.gguf."
            )
        shards = {n: shards.get(n) or read_sibling(n) for n in names}
        check_shards_belong_together(source, shards)
    tensors = tuple(tensor for shard in shards.values() for tensor in shard.tensors)
    header = Header(next(iter(shards.values())).metadata, tensors, shards)
    check_is_a_model(source, header)
    if header.kind != "projector":
        check_counts(source, header)
    return header


def shard_names(name: str) -> list[str]:
    """Every file of the model that `name` belongs to, going by the name alone."""
    match = SHARD_SUFFIX.search(name)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        return [name]
    return [f"{name[: match.start()]}-{n:05}-of-{match[2]}.gguf" for n in range(1, int(match[2]) + 1)]


def model_name(file_name: str) -> str:
    return SHARD_SUFFIX.sub("", file_name).removesuffix(".gguf")


def check_shards_belong_together(source: Source, shards: Mapping[str, Shard]) -> None:
    tensor_count = sum(len(shard.tensors) for shard in shards.values())
    for index, shard in enumerate(shards.values()):
        if (shard.metadata.get("split.no"), shard.metadata.get("split.tensors.count")) != (
            index,
            tensor_count,
        ):
            raise ModelError(
                f"The shards beside {source} are out of order or come from different builds of the model. "
                "Download them all again."
            )


def check_is_a_model(source: Source, header: Header) -> None:
    declared = header.metadata.get("general.type")
    if declared == "adapter":
        what = "a LoRA adapter"
    elif declared == "imatrix":
        what = "an importance matrix"
    elif not header.tensors:
        what = "a GGUF without weights"
    elif header.kind != "projector" and any(header.get(key) is None for key in REQUIRED_COUNTS):
        what = f"not a language model (architecture {header.architecture[:40]!r})"
    else:
        return
    raise ModelError(f"{source} is {what}, so it cannot write answers. Choose a model's main GGUF file.")


def check_kind(name: object, header: Header, kinds: Collection[Kind]) -> None:
    if header.kind in kinds:
        return
    what = f"{name} is {KIND_NAMES[header.kind]}"
    if "chat" in kinds:
        raise ModelError(f"{what}, so it cannot write answers. Choose a chat model's main GGUF file.")
    raise ModelError(f"{what}. Choose {' or '.join(KIND_NAMES[kind] for kind in kinds)}.")


def check_counts(source: Source, header: Header) -> None:
    """Refuse a header whose layer, head or size counts are absurd: callers loop over and divide by them."""

    def check(key: str, low: int, high: int, per_layer: bool = False) -> None:
        value = header.get(key, low)
        items = value if per_layer and isinstance(value, list) and value else [value]
        if not all(type(item) is int and low <= item <= high for item in items):
            raise ModelError(
                f"{source} has a damaged header: it claims that {key} is {str(value)[:40]}. "
                "Download the model again."
            )

    check("block_count", 1, MAX_LAYERS)
    for key in ("context_length", "embedding_length"):
        check(key, 1, MAX_COUNT)
    for key in ("vocab_size", "expert_count", "attention.key_length", "attention.value_length"):
        check(key, 0, MAX_COUNT)
    for key in ("attention.head_count", "attention.head_count_kv", "feed_forward_length"):
        check(key, 0, MAX_COUNT, per_layer=True)
