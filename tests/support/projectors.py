"""Tiny projectors with random weights, one for each way in which a model reads a picture, and pictures."""

import base64
import io
import math

import gguf
import numpy as np
from PIL import Image

KINDS = {"tiny-dense": "idefics3", "tiny-window": "gemma3", "tiny-hybrid": "qwen3vl_merger"}
"""Tiles with tokens between them; one block that attends both ways; and a grid of positions."""
TINY = {"embedding_length": 32, "feed_forward_length": 64, "block_count": 1, "attention.head_count": 2}
TINY |= {"image_size": 96, "patch_size": 8, "projector.scale_factor": 2, "preproc_image_size": 192}
TILE_TOKENS = ("\n\n", "<fake_token_around_image>", "<global-img>")
TILE_TOKENS += tuple(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2))


def write_projector(path, kind, facts, tensors):
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_string("clip.projector_type", kind)
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for key in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{key}", [0.5] * 3)
    for key, value in facts.items():
        writer.add_uint32(f"clip.vision.{key}", value)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_random_projector(path, kind, model_width=128, facts=TINY):
    width, inner, patch = facts["embedding_length"], facts["feed_forward_length"], facts["patch_size"]
    grid = kind == "qwen3vl_merger"
    attention = {"attn_qkv": (3 * width, width)} if grid else {f"attn_{n}": (width, width) for n in "qkv"}
    layer = attention | {"attn_out": (width, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    layer |= {"ln1": (width,), "ln2": (width,)}
    biased = {f"v.blk.{n}.{name}": size for n in range(facts["block_count"]) for name, size in layer.items()}
    biased |= {"v.patch_embd": (width, 3, patch, patch), "v.post_ln": (width,)}
    biased |= {"mm.0": (4 * width, 4 * width), "mm.2": (model_width, 4 * width)} if grid else {}
    sizes = {f"{name}.weight": size for name, size in biased.items()}
    sizes |= {f"{name}.bias": size[:1] for name, size in biased.items()}
    sizes["v.position_embd.weight"] = (facts["image_size"] // patch) ** 2, width
    sizes |= {
        "idefics3": {"mm.model.fc.weight": (model_width, 4 * width)},
        "gemma3": {"mm.input_projection.weight": (width, model_width), "mm.soft_emb_norm.weight": (width,)},
        "qwen3vl_merger": {"v.patch_embd.weight.1": (width, 3, patch, patch)},
    }[kind]
    rng = np.random.default_rng(0)

    def values(name, size):
        if len(size) == 1:
            return np.full(size, name.endswith("weight"), np.float32)
        drawn = rng.standard_normal(size, np.float32) / math.sqrt(math.prod(size[1:]))
        return drawn.astype(np.float16) if ".blk." in name else drawn

    tensors = {name: values(name, size) for name, size in sizes.items()}
    return write_projector(path, kind, facts | {"projection_dim": model_width}, tensors)


def noise(seed, size=(160, 96)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def saved(picture, form="PNG", **options):
    picture.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def asking_about(text, *files):
    urls = (f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in files)
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}
