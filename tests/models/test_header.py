import ctypes
import functools
import os
import struct
from dataclasses import dataclass

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from homeserve.models import parser
from homeserve.models.errors import ModelError
from homeserve.models.header import Header, read_header, read_shards
from homeserve.models.locate import inspect_model
from homeserve.models.parser import TENSOR_TYPES, LongArray
from tests.support.shaped import SHAPES, Vocabulary, write_shape


@dataclass(eq=False, repr=False)
class Memory:
    data: bytes

    @property
    def size_bytes(self):
        return len(self.data)

    def __str__(self):
        return "memory.gguf"

    def read(self, offset, count):
        assert offset + count <= len(self.data), "read past the end"
        return self.data[offset : offset + count]


def read_bytes(data):
    return read_shards("memory.gguf", lambda name: Memory(bytes(data)), keep_bytes=True)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A model of a few tensors with every kind of value, so that random damage lands everywhere."""
    shape = SHAPES["tiny-dense"] | {"block_count": 1, "vocab_size": 32, "attention.head_count_kv": [2]}
    extra = {"names": ["a", "bc"], "flag": True, "many": list(range(parser.MAX_KEPT_ITEMS + 1))}
    path = write_shape(shape, tmp_path_factory.mktemp("whole") / "m.gguf", metadata=extra)
    return Memory(path.read_bytes())


@functools.cache
def offsets(whole):
    """Every offset in the header, but for the inside of the long array."""
    header = read_bytes(whole.data).shards["memory.gguf"].header
    items = header.index(b"many") + len("many") + 16
    return st.sampled_from([*range(items), *range(items + 4 * (parser.MAX_KEPT_ITEMS + 1), len(header))])


def test_agrees_with_the_reference_reader(tiny_model):
    header, reference = read_header(tiny_model), gguf.GGUFReader(tiny_model)

    assert header.metadata == {
        k: f.contents() for k, f in reference.fields.items() if not k.startswith("GGUF.")
    }
    assert [(t.name, t.shape, t.type, t.size_bytes) for t in header.tensors] == [
        (t.name, tuple(t.shape), t.tensor_type.name, t.n_bytes) for t in reference.tensors
    ]
    assert (header.trained_tokens, header.vocabulary_size, header.main_tensor_type) == (8192, 261, "Q8_0")


def test_tensor_types_are_the_engines():
    import llama_cpp

    library = llama_cpp.llama_cpp._lib
    library.ggml_type_name.restype = ctypes.c_char_p
    for kind, known in TENSOR_TYPES.items():
        name = library.ggml_type_name(kind).decode().upper()
        assert (name, library.ggml_blck_size(kind), library.ggml_type_size(kind)) == known


@pytest.mark.parametrize("first_read_bytes", [8, 1001, 65536])
def test_a_vocabulary_is_counted_not_kept_however_the_reads_fall(tmp_path, monkeypatch, first_read_bytes):
    monkeypatch.setattr(parser, "FIRST_READ_BYTES", first_read_bytes)
    extra = {"tokenizer.ggml.tokens": [f"wörd{n}" for n in range(6000)], "after": "still in step"}

    header = read_header(write_shape("tiny-dense", tmp_path / "m.gguf", metadata=extra))

    assert header.metadata["tokenizer.ggml.tokens"] == LongArray(6000)
    assert (header.vocabulary_size, header.metadata["after"]) == (6000, "still in step")


@given(data=st.data())
def test_a_file_cut_anywhere_is_reported_as_cut(whole, data):
    length = data.draw(offsets(whole).filter(lambda n: n >= 4) | st.integers(4, whole.size_bytes - 1))

    with pytest.raises(ModelError, match="is cut short"):
        read_bytes(whole.data[:length])


NONSENSE = st.binary(min_size=1, max_size=8) | st.sampled_from(
    [struct.pack("<Q", n) for n in (2**64 - 1, 2**63, 2**32, 2**22, 0)]
    + [struct.pack("<I", n) for n in range(14)]
)


@settings(max_examples=600)
@given(data=st.data())
def test_damage_gives_a_sane_header_or_one_short_message(whole, data):
    damaged = bytearray(whole.data)
    places = st.tuples(offsets(whole), NONSENSE)
    for offset, nonsense in data.draw(st.lists(places, min_size=1, max_size=3)):
        damaged[offset : offset + len(nonsense)] = nonsense

    try:
        header = read_bytes(damaged)
    except ModelError as error:
        assert str(error).startswith("memory.gguf ") and len(str(error)) < 300 and "\n" not in str(error)
    else:
        assert 0 < header.get("block_count") <= 4096 and header.trained_tokens > 0
        assert all(tensor.size_bytes <= len(damaged) for tensor in header.tensors)


@given(st.integers(0, 3), st.integers(0, 3), st.binary(max_size=200))
def test_noise_after_a_good_start_is_refused(tensors, keys, noise):
    with pytest.raises(ModelError):
        read_bytes(b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + noise)


def start(tensors, keys):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


KEY = struct.pack("<Q", 1) + b"k"
STRANGERS = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 123\n",
    "an HTML page": b"\xef\xbb\xbf\n<!DOCTYPE html><title>Sign in</title>",
    "safetensors": struct.pack("<Q", 60) + b'{"__metadata__":{}}',  # its length is the letter <
    "old GGML format": b"tjgg\x03\0\0\0",
    "not a GGUF file": b"a shopping list",
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 1, 1),
    "GGUF version 1": b"GGUF" + struct.pack("<III", 1, 1, 1),
    "claims 1,099,511,627,776 tensors": start(2**40, 0),
    "claims 1,099,511,627,776 metadata keys": start(0, 2**40),
    "bytes in one string": start(0, 1) + struct.pack("<Q", 2**60),
    "items in one array": start(0, 1) + KEY + struct.pack("<IIQ", 9, 8, 2**40),
    "bytes long": start(0, 1) + KEY + struct.pack("<IIQQ", 9, 8, 5000, 2**40),
    "dimensions in one tensor": start(1, 0) + KEY + struct.pack("<I", 2**31),
    "tensor type 200": start(1, 0) + KEY + struct.pack("<IQIQ", 1, 32, 200, 0),
    "without weights": start(0, 0),
}


@pytest.mark.parametrize("message", STRANGERS)
def test_each_kind_of_wrong_file_has_its_own_message(tmp_path, message):
    (path := tmp_path / "m.gguf").write_bytes(STRANGERS[message])

    with pytest.raises(ModelError, match=message) as raised:
        read_header(path)
    assert str(path) in str(raised.value)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "clip"}, "projector"),
        ({"general.type": "mmproj"}, "projector"),
        ({"general.type": "adapter"}, "LoRA adapter"),
        ({"llama.pooling_type": 3}, "embedding"),
        ({"llama.attention.causal": False}, "embedding"),
        ({"general.architecture": "flux"}, "not a language model"),
        ({"llama.block_count": 4_000_000_000}, "block_count is 4000000000"),
        ({"llama.context_length": 0}, "context_length is 0"),
        ({"llama.attention.head_count": "four"}, "head_count is four"),
        ({"llama.attention.head_count_kv": [2, -1]}, "head_count_kv"),
    ],
)
def test_a_gguf_that_cannot_chat_says_what_it_is(tmp_path, metadata, message):
    with pytest.raises(ModelError, match=message):
        inspect_model(str(write_shape("tiny-dense", tmp_path / "m.gguf", metadata=metadata)))


@pytest.mark.parametrize(
    ("metadata", "tensor", "kind"),
    [
        ({}, "output.weight", "chat"),
        ({"qwen3.pooling_type": 0}, "output.weight", "chat"),
        ({"qwen3.pooling_type": 3}, "output.weight", "embedding"),
        ({"general.architecture": "nomic-bert"}, "token_embd.weight", "embedding"),
        ({"qwen3.pooling_type": 4}, "output.weight", "reranking"),
        ({"general.architecture": "bert"}, "cls.output.weight", "reranking"),
        ({"general.architecture": "bert", "bert.pooling_type": 2}, "cls.weight", "reranking"),
        ({"general.architecture": "clip"}, "v.patch_embd.weight", "projector"),
    ],
)
def test_a_header_says_what_its_file_is(metadata, tensor, kind):
    tensors = (parser.Tensor(tensor, (1,), "F32", 4),)

    assert Header({"general.architecture": "qwen3"} | metadata, tensors, {}).kind == kind


def test_a_caller_gets_only_the_kinds_that_it_asks_for(tmp_path, tiny_dense):
    projector = write_shape("tiny-dense", tmp_path / "p.gguf", metadata={"general.architecture": "clip"})

    assert inspect_model(str(projector), ["projector"]).path == projector
    with pytest.raises(ModelError, match=r"is a chat model\. Choose an embedding model or a reranking model"):
        inspect_model(str(tiny_dense), ["embedding", "reranking"])


def test_what_is_not_a_file_is_refused_without_being_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe.gguf")
    (tmp_path / "loop.gguf").symlink_to("loop.gguf")

    for name, message in ((".", "a folder"), ("pipe.gguf", "pipe"), ("loop.gguf", "cannot be read")):
        with pytest.raises(ModelError, match=message):
            inspect_model(str(tmp_path / name))


def test_any_shard_leads_to_the_first_and_every_shard_counts(shards, tiny_dense):
    model = inspect_model(str(shards[1]))

    assert (model.name, model.path, len(shards)) == ("tiny", shards[0], 3)
    assert model.file_bytes == sum(shard.stat().st_size for shard in shards)
    assert model.header.tensors == read_header(tiny_dense).tensors


def test_a_missing_shard_is_named(shards):
    shards[2].unlink()

    with pytest.raises(ModelError, match=r"tiny-00003-of-00003\.gguf is missing"):
        read_header(shards[1])


def test_a_cut_shard_is_named(shards):
    os.truncate(shards[2], shards[2].stat().st_size - 1)

    with pytest.raises(ModelError, match=r"tiny-00003-of-00003\.gguf is cut short"):
        read_header(shards[0])


def test_renamed_and_mixed_up_shards_are_refused(shards):
    shards[1].write_bytes(shards[2].read_bytes())
    with pytest.raises(ModelError, match="out of order"):
        read_header(shards[0])

    with pytest.raises(ModelError, match="one of 3 shards"):
        read_header(shards[0].rename(shards[0].with_name("tiny.gguf")))


def test_a_merged_model_may_keep_a_shards_name(tmp_path):
    path = write_shape(
        "tiny-dense", tmp_path / "m-00001-of-00002.gguf", Vocabulary(), metadata={"split.count": 0}
    )

    assert list(read_header(path).shards) == [path.name]
