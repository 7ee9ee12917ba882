"""Convert a small Llama (to Q8_0) or BERT (to F16) from safetensors to a GGUF.

Run as `python -m homeserve.models.convert FOLDER OUT TITLE`, so that numpy and the weights never enter the
daemon. Without `model.safetensors` in the folder, it writes a sparse file that has only the header.
"""

import json
import math
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

Config = dict[str, Any]
TensorType = gguf.GGMLQuantizationType


class Weight(NamedTuple):
    source_name: str
    shape: tuple[int, ...]
    matrix_type: TensorType = TensorType.Q8_0
    rotary_heads: int = 0

    @property
    def type(self) -> TensorType:
        return self.matrix_type if len(self.shape) > 1 else TensorType.F32

    @property
    def size_bytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.type))


def in_every_layer(config: Config, prefix: str, layer: dict[str, Weight]) -> dict[str, Weight]:
    return {
        f"blk.{index}.{name}": weight._replace(source_name=f"{prefix}.{index}.{weight.source_name}")
        for index in range(config["num_hidden_layers"])
        for name, weight in layer.items()
    }


def suffixed(suffix: str, weights: dict[str, Weight]) -> dict[str, Weight]:
    return {name + suffix: w._replace(source_name=w.source_name + suffix) for name, w in weights.items()}


def plan_llama(config: Config) -> dict[str, Weight]:
    """The tensors of a Llama with tied embeddings, by their GGUF names."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    kv_width = width // heads * kv_heads
    ends = {
        "token_embd": Weight("model.embed_tokens", (config["vocab_size"], width)),
        "output_norm": Weight("model.norm", (width,)),
    }
    layer = {
        "attn_norm": Weight("input_layernorm", (width,)),
        "attn_q": Weight("self_attn.q_proj", (width, width), rotary_heads=heads),
        "attn_k": Weight("self_attn.k_proj", (kv_width, width), rotary_heads=kv_heads),
        "attn_v": Weight("self_attn.v_proj", (kv_width, width)),
        "attn_output": Weight("self_attn.o_proj", (width, width)),
        "ffn_norm": Weight("post_attention_layernorm", (width,)),
        "ffn_gate": Weight("mlp.gate_proj", (inner, width)),
        "ffn_up": Weight("mlp.up_proj", (inner, width)),
        "ffn_down": Weight("mlp.down_proj", (width, inner)),
    }
    return suffixed(".weight", ends | in_every_layer(config, "model.layers", layer))


def plan_bert(config: Config) -> dict[str, Weight]:
    """The tensors of a BERT, by their GGUF names. A reranker also needs its pooler and classifier."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    half, full = TensorType.F16, TensorType.F32
    body = "bert." if is_reranker(config) else ""

    def table(name: str, rows: str, matrix_type: TensorType) -> Weight:
        return Weight(f"{body}embeddings.{name}_embeddings", (config[rows], width), matrix_type)

    tables = {
        "token_embd": table("word", "vocab_size", half),
        "token_types": table("token_type", "type_vocab_size", full),
        "position_embd": table("position", "max_position_embeddings", full),
    }
    layer = {
        "attn_q": Weight("attention.self.query", (width, width), half),
        "attn_k": Weight("attention.self.key", (width, width), half),
        "attn_v": Weight("attention.self.value", (width, width), half),
        "attn_output": Weight("attention.output.dense", (width, width), half),
        "attn_output_norm": Weight("attention.output.LayerNorm", (width,)),
        "ffn_up": Weight("intermediate.dense", (inner, width), half),
        "ffn_down": Weight("output.dense", (width, inner), half),
        "layer_output_norm": Weight("output.LayerNorm", (width,)),
    }
    biased = {"token_embd_norm": Weight(f"{body}embeddings.LayerNorm", (width,))}
    biased |= in_every_layer(config, f"{body}encoder.layer", layer)
    if is_reranker(config):
        biased["cls"] = Weight("bert.pooler.dense", (width, width), full)
        biased["cls.output"] = Weight("classifier", (1, width), full)
    biases = {name: weight._replace(shape=weight.shape[:1]) for name, weight in biased.items()}
    return suffixed(".weight", tables | biased) | suffixed(".bias", biases)


def is_reranker(config: Config) -> bool:
    return "BertForSequenceClassification" in config["architectures"]


def describe_llama(writer: gguf.GGUFWriter, config: Config, folder: Path) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    tokens = read_tokens(folder)
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    special = gguf.SpecialVocab(folder, load_merges=True)
    special.add_special_token["bos"] = False  # The template opens every turn with it.
    special.add_to_gguf(writer, quiet=True)


def describe_bert(writer: gguf.GGUFWriter, config: Config, folder: Path) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.RANK if is_reranker(config) else gguf.PoolingType.MEAN)
    writer.add_token_type_count(config["type_vocab_size"])
    writer.add_tokenizer_model("bert")  # llama.cpp's default ids for [CLS] and [SEP] are BERT's.
    tokens = read_tokens(folder)
    # WordPiece marks the pieces that continue a word; llama.cpp, those that start one.
    writer.add_token_list(
        [
            token if kind == gguf.TokenType.CONTROL else f"\u2581{token}".removeprefix("\u2581##")
            for token, kind in tokens.items()
        ]
    )
    writer.add_token_types(list(tokens.values()))


FAMILIES = {"llama": (plan_llama, describe_llama), "bert": (plan_bert, describe_bert)}


def read_tokens(folder: Path) -> dict[str, gguf.TokenType]:
    """Read each token and its type from `tokenizer.json`, in order of id."""
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    control = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    return {
        token: gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL
        for token in sorted(ids, key=ids.get)
    }


def add_shape(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_vocab_size(config["vocab_size"])


def read_values(source: LocalTensor) -> NDArray[np.float32]:
    raw = np.asarray(source.mmap_bytes())
    if source.dtype == "BF16":  # the top half of a float32
        raw = raw.view(np.uint16).astype(np.uint32) << 16
    return raw.view(np.float32).reshape(source.shape)


def convert_weight(weight: Weight, source: LocalTensor) -> NDArray[Any]:
    if source.dtype not in ("BF16", "F32") or source.shape != weight.shape:
        raise ValueError(f"{weight.source_name} is {source.dtype} {source.shape}, not floats {weight.shape}")
    values = read_values(source)
    if weight.rotary_heads:
        # Transformers rotates the two halves of a head against each other; llama.cpp, neighbouring pairs.
        halved = values.reshape(weight.rotary_heads, 2, -1, weight.shape[1])
        values = halved.swapaxes(1, 2).reshape(weight.shape)
    return gguf.quants.quantize(values, weight.type)


def convert(folder: Path, out: Path, title: str) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    plan, _ = FAMILIES[config["model_type"]]
    write(config, plan(config), folder, out, title)


def write(config: Config, weights: dict[str, Weight], folder: Path, out: Path, title: str) -> None:
    _, describe = FAMILIES[config["model_type"]]
    writer = gguf.GGUFWriter(out, config["model_type"])
    writer.add_name(title)
    writer.add_license("apache-2.0")
    add_shape(writer, config)
    describe(writer, config, folder)
    for name, weight in weights.items():
        writer.add_tensor_info(name, weight.shape, np.dtype(np.float32), weight.size_bytes, weight.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    if (safetensors := folder / "model.safetensors").exists():
        sources = SafetensorsLocal(safetensors).tensors
        for weight in weights.values():
            writer.write_tensor_data(convert_weight(weight, sources[weight.source_name]))
    else:
        sizes = [out.stat().st_size, *(weight.size_bytes for weight in weights.values())]
        os.truncate(out, sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes))
    writer.close()


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
