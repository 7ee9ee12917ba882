"""Write a GGUF that has a real model's shape but not its weights.

    write_shape("gemma-3-12b", path)                  a sparse file with no vocabulary, for sizing
    write_shape("tiny-dense", path, Vocabulary())     random weights, one token a byte: it runs
    write_shape("llama-3.2-1b", path, starter_path)   random weights with another GGUF's tokenizer
    write_shape(SHAPES["tiny-window"] | {"block_count": 12}, path)
    write_shape(eagle_for(SHAPES["tiny-gpt-oss"]), path, Vocabulary())     a drafter for that shape

From a shell: python -m tests.support.shaped SHAPE OUT.gguf [--runnable | --like OTHER.gguf] [--layers N]
"""

import argparse
import functools
import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

SHAPES = json.loads(Path(__file__).with_name("shapes.json").read_text())
Q8, F32 = gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.F32
WIDE_ROW = 512
"""No tiny shape has rows this long. Drawing every value of a shape that does would take minutes."""
TILE_BLOCKS = 32_749  # a prime, so that rows begin at different places in the tile

CONTROL_TOKENS = ("<unk>", "<s>", "<|end|>", "<|turn|>")
BOS_TOKEN, END_TOKEN, TURN_TOKEN = 1, 2, 3
FIRST_BYTE_TOKEN = len(CONTROL_TOKENS)
SPACE_TOKEN = FIRST_BYTE_TOKEN + 256
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)


@dataclass(frozen=True)
class Vocabulary:
    """The control tokens, a token for each byte, one for a space, then `control` and `added` in order."""

    template: str | None = TEMPLATE
    add_bos: bool = True
    control: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    """User-defined tokens, as `<think>` is in Qwen: matched in any text, and always printed."""
    size: int = 0
    """Filled up to this many with words that no text is split into, so that logits cost what real ones do."""

    def add_to(self, writer: gguf.GGUFWriter) -> int:
        """Return the number of tokens."""
        types = dict.fromkeys(CONTROL_TOKENS, gguf.TokenType.CONTROL)
        types |= {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
        types["\u2581"] = gguf.TokenType.NORMAL
        types |= dict.fromkeys(self.control, gguf.TokenType.CONTROL)
        types |= dict.fromkeys(self.added, gguf.TokenType.USER_DEFINED)
        types |= {f"\u2581w{n}": gguf.TokenType.NORMAL for n in range(len(types), self.size)}
        writer.add_tokenizer_model("llama")
        writer.add_token_list(list(types))
        writer.add_token_scores([0.0] * len(types))
        writer.add_token_types(list(types.values()))
        writer.add_bos_token_id(BOS_TOKEN)
        writer.add_eos_token_id(END_TOKEN)
        writer.add_add_bos_token(self.add_bos)
        writer.add_add_space_prefix(False)
        if self.template is not None:
            writer.add_chat_template(self.template)
        return len(types)


def with_head(shape: dict) -> dict:
    """A Qwen3.5 shape whose file also holds a multi-token prediction head."""
    return shape | {"block_count": shape["block_count"] + 1, "nextn_predict_layers": 1}


def gemma_head_for(shape: dict) -> dict:
    """The shape of Gemma 4's separate head. Its two layers attend to the caches of the model's last two."""
    last_two = {key: value[-2:] for key, value in shape.items() if isinstance(value, list)}
    width = shape["embedding_length"]
    own = {"embedding_length": width // 2, "embedding_length_out": width, "nextn_predict_layers": 2}
    return shape | last_two | own | {"architecture": "gemma4-assistant", "block_count": 2}


def eagle_for(shape: dict) -> dict:
    """The shape of an EAGLE-3 drafter, which reads the inputs of three of the model's layers."""
    copied = ("context_length", "embedding_length", "feed_forward_length", "vocab_size", "attention.")
    layers = shape["block_count"]
    return {key: value for key, value in shape.items() if key.startswith(copied) and "window" not in key} | {
        "architecture": "eagle3",
        "block_count": 1,
        "target_layers": [1, layers // 2, layers - 1],
        "target_hidden_size": shape["embedding_length"],
    }


def layer_tensors(arch: str, m: dict, i: int) -> dict[str, tuple[int, ...]]:
    """Tensor shapes of layer `i`, innermost dimension first, as llama.cpp expects them."""
    e, heads, ff = m["embedding_length"], m["attention.head_count"], m["feed_forward_length"]
    kv = m["attention.head_count_kv"]
    kv = kv[i] if isinstance(kv, list) else kv
    d = m.get("attention.key_length", e // heads)
    windowed = arch.startswith("gemma4") and m["attention.sliding_window_pattern"][i]
    d = m["attention.key_length_swa"] if windowed else d
    attention = {
        "attn_q": (e, heads * d),
        "attn_k": (e, kv * d),
        "attn_v": (e, kv * d),
        "attn_output": (heads * d, e),
    }
    qk_norm = {"attn_q_norm": (d,), "attn_k_norm": (d,)}
    dense = {"ffn_norm": (e,), "ffn_gate": (e, ff), "ffn_up": (e, ff), "ffn_down": (ff, e)}
    n, xf = m.get("expert_count", 0), m.get("expert_feed_forward_length", 0)
    experts = {
        "ffn_gate_inp": (e, n),
        "ffn_gate_exps": (e, xf, n),
        "ffn_up_exps": (e, xf, n),
        "ffn_down_exps": (xf, e, n),
    }
    post = {"post_attention_norm": (e,)}

    def shared_expert(width: int) -> dict[str, tuple[int, ...]]:
        return {"ffn_gate_shexp": (e, width), "ffn_up_shexp": (e, width), "ffn_down_shexp": (width, e)}

    if arch in ("llama", "qwen2", "mistral3"):
        return attention | dense
    if arch == "phi3":
        return attention | {"ffn_norm": (e,), "ffn_up": (e, 2 * ff), "ffn_down": (ff, e)}
    if arch == "qwen3":
        return attention | qk_norm | dense
    if arch == "qwen3moe":
        return attention | qk_norm | experts | {"ffn_norm": (e,)}
    if arch in ("gemma2", "gemma3", "gemma4"):
        return attention | dense | post | {"post_ffw_norm": (e,)} | ({} if arch == "gemma2" else qk_norm)
    if arch == "gemma4-assistant":
        queries = {name: attention[name] for name in ("attn_q", "attn_output")} | {"attn_q_norm": (d,)}
        return queries | dense | post | {"post_ffw_norm": (e,), "layer_output_scale": (1,)}
    if arch == "eagle3":
        paired = {name: (2 * e, attention[name][1]) for name in ("attn_q", "attn_k", "attn_v")}
        return attention | paired | dense | {"attn_norm_2": (e,)}
    if arch == "gpt-oss":
        biases = {"attn_output.bias": (e,), "ffn_gate_inp.bias": (n,), "ffn_down_exps.bias": (e, n)}
        biases |= {"ffn_gate_exps.bias": (xf, n), "ffn_up_exps.bias": (xf, n)}
        return attention | post | experts | biases | {"attn_sinks": (heads,)}
    if arch == "lfm2":
        conv = {
            "shortconv.conv": (m["shortconv.l_cache"], e),
            "shortconv.in_proj": (e, 3 * e),
            "shortconv.out_proj": (e, e),
        }
        return dense | (attention | qk_norm if kv else conv)
    if arch == "deepseek2":
        rank, rope = m["attention.kv_lora_rank"], m["rope.dimension_count"]
        k, v = m["attention.key_length_mla"], m["attention.value_length_mla"]
        latent = {"attn_q": (e, heads * k), "attn_kv_a_norm": (rank,), "attn_kv_a_mqa": (e, rank + rope)}
        latent |= {
            "attn_k_b": (k - rope, rank, heads),
            "attn_v_b": (rank, v, heads),
            "attn_output": (heads * v, e),
        }
        moe = experts | {"ffn_norm": (e,)} | shared_expert(xf * m["expert_shared_count"])
        return latent | (dense if i < m["leading_dense_block_count"] else moe)
    if arch in ("qwen35", "qwen35moe"):
        del dense["ffn_norm"]
        if n:
            shared = shared_expert(m["expert_shared_feed_forward_length"])
            dense = experts | shared | {"ffn_gate_inp_shexp": (e,)}
        attending = attention | qk_norm | dense | post | {"attn_q": (e, 2 * heads * d)}
        if i >= m["block_count"] - m.get("nextn_predict_layers", 0):
            return attending | {"nextn.enorm": (e,), "nextn.hnorm": (e,), "nextn.eh_proj": (2 * e, e)}
        if (i + 1) % m["full_attention_interval"] == 0:
            return attending
        state, v_heads = m["ssm.state_size"], m["ssm.time_step_rank"]
        values = state * v_heads
        mixed = 2 * state * m["ssm.group_count"] + values
        delta = {
            "attn_qkv": (e, mixed),
            "attn_gate": (e, values),
            "ssm_conv1d": (m["ssm.conv_kernel"], mixed),
        }
        delta |= {
            "ssm_dt.bias": (v_heads,),
            "ssm_a": (v_heads,),
            "ssm_alpha": (e, v_heads),
            "ssm_beta": (e, v_heads),
        }
        return delta | dense | post | {"ssm_norm": (state,), "ssm_out": (values, e)}
    raise ValueError(f"no tensor list for architecture {arch}")


def tensors(arch: str, m: dict) -> dict[str, tuple[int, ...]]:
    e, vocab = m["embedding_length"], m["vocab_size"]
    found = {"token_embd": (e, vocab), "token_embd_norm" if arch == "lfm2" else "output_norm": (e,)}
    if not arch.startswith("gemma"):
        found["output"] = (e, vocab)
    if arch.startswith("gemma4"):
        found["rope_freqs"] = (m["attention.key_length"] // 2,)
    if arch == "gemma4-assistant":
        outer = m["embedding_length_out"]
        found |= {"nextn.pre_projection": (2 * outer, e), "nextn.post_projection": (e, outer)}
    if arch == "eagle3":  # like real ones, it borrows the model's embeddings and drafts only some tokens
        del found["token_embd"]
        drafted = vocab * 3 // 4
        found |= {"fc": (3 * m["target_hidden_size"], e), "output": (e, drafted), "d2t": (drafted,)}
    for i in range(m["block_count"]):
        found |= {
            f"blk.{i}.{name}": shape
            for name, shape in ({"attn_norm": (e,)} | layer_tensors(arch, m, i)).items()
        }
    return {
        name if name.endswith((".bias", "ssm_a", "d2t")) else f"{name}.weight": shape
        for name, shape in found.items()
    }


def kind(name: str, shape: tuple[int, ...]) -> gguf.GGMLQuantizationType:
    if name == "d2t":
        return gguf.GGMLQuantizationType.I64
    small = len(shape) == 1 or shape[0] % 32 or name.endswith(".bias") or "gate_inp" in name
    return F32 if small else Q8


def random_data(name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    if "norm" in name or "rope_freqs" in name or "output_scale" in name:
        return np.ones(shape, np.float32)
    if name == "d2t":
        return np.arange(shape[0], dtype=np.int64)
    if name.endswith("ssm_a"):
        return np.full(shape, -0.05, np.float32)
    if kind(name, shape) == Q8 and shape[0] >= WIDE_ROW:
        tile = np.roll(random_tile(shape[0]), rng.integers(TILE_BLOCKS), axis=0)
        return np.resize(tile, gguf.quant_shape_to_byte_shape(shape[::-1], Q8))
    data = rng.standard_normal(shape[::-1], np.float32) / math.sqrt(shape[0])
    return gguf.quants.quantize(data, kind(name, shape))


@functools.cache
def random_tile(row_length: int) -> np.ndarray:
    """Q8_0 blocks, scaled for rows of this length."""
    data = np.random.default_rng(row_length).standard_normal((TILE_BLOCKS, 32), np.float32)
    return gguf.quants.quantize(data / math.sqrt(row_length), Q8)


def tensor_bytes(name: str, shape: tuple[int, ...]) -> int:
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind(name, shape)]
    return math.prod(shape) // block * block_bytes


def copy_vocabulary(source: Path, writer: gguf.GGUFWriter) -> int:
    """Return the number of tokens."""
    fields = gguf.GGUFReader(source).fields
    for key, field in fields.items():
        if key.startswith("tokenizer."):
            item_type = field.types[-1] if len(field.types) > 1 else None
            writer.add_key_value(key, field.contents(), field.types[0], item_type)
    return len(fields["tokenizer.ggml.tokens"].data)


def add_value(writer: gguf.GGUFWriter, key: str, value) -> None:
    adders = {
        list: writer.add_array,
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
    }
    adders[type(value)](key, value)


def write_shape(
    shape: str | dict,
    out: Path,
    vocabulary: Vocabulary | Path | None = None,
    *,
    metadata: dict | None = None,
    shard_tensors: int = 0,
    weights: Callable[[str, tuple[int, ...]], np.ndarray | None] = lambda name, shape: None,
) -> Path:
    """Return the file to load. `metadata` has whole keys; `shard_tensors` is the most that a file holds.

    `weights` is given each tensor's name and numpy shape, and returns its values, or None for random ones.
    """
    meta = dict(SHAPES[shape] if isinstance(shape, str) else shape)
    arch = meta.pop("architecture")
    writer = gguf.GGUFWriter(out, arch, split_max_tensors=shard_tensors)
    if vocabulary is None:
        writer.add_tokenizer_model("none")
    elif isinstance(vocabulary, Path):
        meta["vocab_size"] = copy_vocabulary(vocabulary, writer)
    else:
        meta["vocab_size"] = vocabulary.add_to(writer)
    writer.add_layer_norm_rms_eps(1e-5)
    for key, value in ({f"{arch}.{key}": value for key, value in meta.items()} | (metadata or {})).items():
        add_value(writer, key, value)

    plan = tensors(arch, meta)
    for name, dimensions in plan.items():
        size_bytes, tensor_type = tensor_bytes(name, dimensions), kind(name, dimensions)
        writer.add_tensor_info(name, dimensions[::-1], np.dtype(np.float32), size_bytes, tensor_type)
    files = writer.format_shard_names(out)
    data_bytes = [sum(aligned(tensor.nbytes) for tensor in shard.values()) for shard in writer.tensors]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    if vocabulary is not None:
        rng = np.random.default_rng(0)
        for name, dimensions in plan.items():
            if (values := weights(name, dimensions[::-1])) is None:
                writer.write_tensor_data(random_data(name, dimensions, rng))
            else:
                writer.write_tensor_data(gguf.quants.quantize(values, kind(name, dimensions)))
    writer.close()
    if vocabulary is None:
        for file, size_bytes in zip(files, data_bytes, strict=True):
            os.truncate(file, aligned(file.stat().st_size) + size_bytes)
    return files[0]


def aligned(size_bytes: int) -> int:
    return size_bytes + -size_bytes % gguf.GGUF_DEFAULT_ALIGNMENT


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description="Write a GGUF with a real model's shape but not its weights."
    )
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--runnable", action="store_true", help="random weights, one token a byte")
    parser.add_argument("--like", type=Path, help="random weights, with this GGUF's tokenizer and template")
    parser.add_argument("--layers", type=int, help="keep only this many")
    args = parser.parse_args()
    chosen = SHAPES[args.shape] | ({"block_count": args.layers} if args.layers else {})
    own = Vocabulary(size=chosen["vocab_size"]) if args.runnable else None
    write_shape(chosen, args.out, args.like or own)
